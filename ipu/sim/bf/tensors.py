"""TTensor, its constant kinds, and the ops that are its methods. An op on constants alone is computed by NumPy."""

from __future__ import annotations

import functools
import math
import operator
import string
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ipu.engine.errors import require
from ipu.sim.bf._globals import get_all_tensors_info, get_builder, safe_mode

_NAMES = "float32 float16 int8 int16 int32 int64 uint8 uint16 uint32 bool".split()
_LOWER = {"float": np.float32, **{name: np.dtype(name).type for name in _NAMES}}
mappin_gc2npy: dict[str, Any] = {**_LOWER, **{name.upper(): kind for name, kind in _LOWER.items()}}
mappin_type2bits = {
    name.upper().replace("FLOAT32", "FLOAT"): 8 * np.dtype(name).itemsize for name in (*_NAMES, "uint64")
}
TYPE_SEQUENCE = {"BOOL": 0, "UINT": 1, "INT": 2, "FLOAT": 3}


def _type_name(name: str) -> str:
    return name.upper().replace("FLOAT32", "FLOAT")


def _operator(method: str, reflected: bool = False) -> Callable[[Any, Any], TTensor]:
    return lambda self, other: getattr(self, method)(align_tensor([other, self] if reflected else [self, other]))


class TTensor:
    """A tensor of the builder, by its id. `Session.run` leaves its value in `data`."""

    data: Any

    def __init__(self, name: str, nodata: bool = False) -> None:
        require(isinstance(name, str), f"TTensor takes the id of a tensor, not {name!r}")
        self._id = name
        if safe_mode() and not nodata:
            get_all_tensors_info().append(repr(self))

    def copy_from_tensor(self, tensor: TTensor) -> None:
        require(type(tensor) is type(self), f"copy_from_tensor: {tensor!r} is not a {type(self).__name__}")
        vars(self).update(vars(tensor))

    def getIpuIndex(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self.getIpuIndex()

    @property
    def pureShape(self) -> Sequence[int]:
        return get_builder().getTensorShape(self._id)

    @property
    def shape(self) -> ShapeTensor:
        return ShapeTensor(None, np.array(self.pureShape, np.uint32))

    def get_shape(self) -> ShapeTensor:
        return self.shape

    @property
    def dtype(self) -> str:
        return _type_name(get_builder().getTensorDtypeString(self._id))

    def numel(self) -> int:
        return math.prod(self.pureShape)

    def __len__(self) -> int:
        return self.pureShape[0]

    def __iter__(self) -> Iterator[TTensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {self._id or 'constant'}, shape: {self.pureShape}, dtype: {self.dtype}"

    def __format__(self, code: str) -> str:
        return repr(self)

    def unsqueeze(self, dims: Any) -> TTensor:
        return unsqueeze(self, dims)

    def squeeze(self, dims: Any) -> TTensor:
        return squeeze(self, dims)

    def cast(self, type_str: str) -> TTensor:
        return cast(self, type_str)

    def detach(self) -> TTensor:
        return detach(self)

    def flatten(self) -> TTensor:
        return flatten(self)

    def transpose(self, dim_order: Sequence[int]) -> TTensor:
        return transpose(self, dim_order)

    def reshape(self, target_shape: Any) -> TTensor:
        return reshape(self, target_shape)

    # Each takes both operands, and does not look at `self`.
    def add(self, tensors: Sequence[TTensor]) -> TTensor:
        return add(checkTensorsTypeSame(tensors))

    def sub(self, tensors: Sequence[TTensor]) -> TTensor:
        return sub(checkTensorsTypeSame(tensors))

    def mul(self, tensors: Sequence[TTensor]) -> TTensor:
        return mul(checkTensorsTypeSame(tensors))

    def truediv(self, tensors: Sequence[TTensor]) -> TTensor:
        return div(checkTensorsTypeSame(tensors))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)

    def __neg__(self) -> TTensor:
        return 0 - self

    def __getitem__(self, index: Any) -> TTensor:
        """An int takes its axis away, and a constant tensor leaves it with one element."""
        keys, bounds = index if isinstance(index, tuple) else (index,), []
        require(len(keys) <= len(self.pureShape), f"{len(keys)} indices are too many for {self!r}")
        for key, size in zip(keys, self.pureShape):
            if not isinstance(key, slice):
                start = range(size)[scalarTensor2int(key)]
                bounds.append((start, start + 1))
            elif key.step is None:
                bounds.append(_plain(key).indices(size)[:2])
            else:
                raise NotImplementedError("A slice of a TTensor cannot have a step")
        starts, ends = np.transpose(bounds)
        part = gc_slice(self, constant(np.arange(len(keys))), constant(starts), constant(ends))
        dropped = [axis for axis, key in enumerate(keys) if isinstance(key, (int, np.integer))]
        return squeeze(part, dropped) if dropped else part


class ConstantTensor(TTensor):
    """An array, which enters the graph when an op first needs it. A scalar then gains an axis."""

    def __init__(self, name: str | None, data: np.ndarray) -> None:
        require(isinstance(data, np.ndarray), f"A constant takes a NumPy array or a scalar, not {type(data).__name__}")
        self.data, self._id = data.astype(np.float32) if data.dtype == np.float64 else data, name or ""

    @property
    def initialized(self) -> bool:
        return bool(self._id)

    def real_init(self) -> None:
        self.data = np.array(self.data, order="C", ndmin=1)
        super().__init__(get_builder().aiOnnx.constant(self.data))

    def getIpuIndex(self) -> str:
        if not self.initialized:
            self.real_init()
        return self._id

    @property
    def pureShape(self) -> Sequence[int]:
        return self.data.shape

    @property
    def dtype(self) -> str:
        return _type_name(self.data.dtype.name)

    def as_list(self) -> Any:
        return self.data.tolist()

    def __getitem__(self, index: Any) -> TTensor:
        keys = index if isinstance(index, tuple) else (index,)
        return constant(self.data[tuple(_plain(k) if isinstance(k, slice) else scalarTensor2int(k) for k in keys)])


class ShapeTensor(ConstantTensor):
    def __init__(self, name: str | None, data: np.ndarray) -> None:
        require(data.ndim == 1, f"A shape is a vector, unlike {data!r}")
        super().__init__(name, data)

    @property
    def ndims(self) -> int:
        return self.numel()


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: bool(compare(scalar2num(self), scalar2num(other)))


class ConstantScalar(ConstantTensor):
    """A float32, an int64 or a bool, whatever type it was given in."""

    def __init__(self, name: str | None, data: Any) -> None:
        super().__init__(name, np.array(np.asarray(data).item()))

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__


def scalar2num(tensor: Any) -> Any:
    return tensor.data if isinstance(tensor, ConstantScalar) else tensor


def scalarTensor2int(t: Any) -> int:
    return int(t.data.item()) if isinstance(t, ConstantTensor) else operator.index(t)


def _plain(key: slice) -> slice:
    return slice(*(None if end is None else scalarTensor2int(end) for end in (key.start, key.stop, key.step)))


def constant(x: Any, debugContext: str = "") -> ConstantTensor:
    return ConstantScalar(None, x) if np.isscalar(x) else ConstantTensor(None, x)


def check_all_constant(tensors: Sequence[Any]) -> bool:
    return all(isinstance(tensor, ConstantTensor) for tensor in tensors)


def checkTensorsTypeSame(tensors_list: Sequence[TTensor]) -> Sequence[TTensor]:
    require(len({tensor.dtype for tensor in tensors_list}) == 1, f"The dtypes differ: {tensors_list}")
    return tensors_list


def np64to32_or_16(np_arr: np.ndarray) -> np.ndarray:
    narrower = {"int64": "int32", "uint64": "uint32", "float64": "float16"}
    return np_arr.astype(narrower.get(np_arr.dtype.name, np_arr.dtype), copy=False)


def to_tensor(x: Any, dtype: str | None = None) -> TTensor:
    """A Python float is rounded to float16 first, whatever `dtype` is. A tensor is not converted."""
    if isinstance(x, TTensor):
        return x
    if not (np.isscalar(x) or isinstance(x, (list, np.ndarray))):
        raise TypeError(f"to_tensor takes a tensor, an array, a list or a number, not {type(x).__name__}")
    array = x if isinstance(x, np.ndarray) else np64to32_or_16(np.array(x))
    return constant(array if dtype is None else array.astype(mappin_gc2npy[dtype]))


def align_tensor(tensors: Sequence[Any]) -> list[TTensor]:
    """All in the widest float among them, or else in the highest kind with the most bits."""
    given = [to_tensor(x) for x in tensors]
    types = [x.dtype for x in given]
    kind = max((name.rstrip(string.digits) for name in types), key=TYPE_SEQUENCE.__getitem__)
    bits = max(mappin_type2bits[name] for name in types if kind != "FLOAT" or name.startswith(kind))
    aligned = [cast(x, kind if kind == "BOOL" else f"{kind}{bits}") for x in given]
    return aligned if check_all_constant(aligned) else [TTensor(x.getIpuIndex()) for x in aligned]


def ids(*tensors: TTensor) -> list[str]:
    return [tensor.getIpuIndex() for tensor in tensors]


def apply(
    op: str, tensors: Sequence[TTensor], debugContext: str = "", fold: Callable[..., Any] | None = None, **attrs: Any
) -> TTensor:
    """A method of `aiOnnx`, or else `fold` of the arrays if all are constants."""
    if fold and check_all_constant(tensors):
        return constant(fold(*(tensor.data for tensor in tensors)))
    return TTensor(getattr(get_builder().aiOnnx, op)(ids(*tensors), debugContext=debugContext, **attrs))


def add(tensors: Sequence[TTensor], debugContext: str = "") -> TTensor:
    return apply("add", tensors, debugContext, lambda *arrays: functools.reduce(operator.add, arrays))


def sub(tensors: Sequence[TTensor], debugContext: str = "") -> TTensor:
    return apply("sub", tensors, debugContext, operator.sub)


def mul(tensors: Sequence[TTensor], debugContext: str = "") -> TTensor:
    return apply("mul", tensors, debugContext, lambda *arrays: functools.reduce(operator.mul, arrays))


def div(tensors: Sequence[TTensor], debugContext: str = "") -> TTensor:
    """Integers are divided with truncation, but two constants give a float."""
    return apply("div", tensors, debugContext, operator.truediv)


def cast(x: TTensor, target_type: str = "FLOAT", debugContext: str = "") -> TTensor:
    to = _type_name(target_type)
    return apply("cast", [x], debugContext, lambda array: array.astype(mappin_gc2npy[to]), to=to)


def detach(x: TTensor) -> TTensor:
    return TTensor(get_builder().aiGraphcore.detach(ids(x)))


def listed(dims: Any) -> Any:
    return [dims] if isinstance(dims, int) else dims


def unsqueeze(x: TTensor, dims: Any, debugContext: str = "") -> TTensor:
    return apply("unsqueeze", [x], debugContext, lambda array: np.expand_dims(array, dims), axes=listed(dims))


def squeeze(x: TTensor, dims: Any, debugContext: str = "") -> TTensor:
    return apply("squeeze", [x], debugContext, lambda array: array.squeeze(tuple(listed(dims))), axes=listed(dims))


def transpose(x: TTensor, dim_order: Sequence[int], debugContext: str = "") -> TTensor:
    return apply("transpose", [x], debugContext, lambda array: array.transpose(dim_order), perm=dim_order)


def reshape(source: TTensor, target_shape: Any, debugContext: str = "") -> TTensor:
    sizes = target_shape.data if isinstance(target_shape, TTensor) else target_shape
    shape = constant(np.array([scalarTensor2int(size) for size in sizes], np.int64))
    return apply("reshape", [source, shape], debugContext, np.reshape)


def flatten(x: TTensor) -> TTensor:
    return reshape(x, [-1])


def gc_slice(x: TTensor, axes: TTensor, starts: TTensor, ends: TTensor, debugContext: str = "") -> TTensor:
    def fold(array: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
        cuts = {axis % array.ndim: slice(start, end) for start, end, axis in zip(*bounds)}
        return array[tuple(cuts.get(axis, slice(None)) for axis in range(array.ndim))]

    return apply("slice", [x, starts, ends, axes], debugContext, fold)
