"""Tensors with missing elements, as in the pose-format library. In a mask, true means present.

Any other bF function can be called from here, as in `masked.sqrt(x)` or `masked.sum(x)`. An elementwise one gives
a MaskedTensor that is present where all its arguments are. The rest ignore masks and give plain tensors.
"""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.graph import Graph, op
from ipu.builder.ops import elementwise
from ipu.builder.ops.shapes import Axes
from ipu.builder.tensor import Shape, Tensor, as_tensor
from ipu.errors import ShapeError
from ipu.ir.dtypes import DType
from ipu.nested import leaves, map_leaves

__all__ = ["concat", "stack", "zeros"]

_ACTIVATIONS = ("elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "softplus")


def _plain(x: Any) -> Any:
    return x.tensor if isinstance(x, MaskedTensor) else x


def _unmasked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*map_leaves(_plain, args), **map_leaves(_plain, kwargs))


def _pointwise(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    result = _unmasked(function, *args, **kwargs)
    masks = [x.mask for _, x in leaves((args, kwargs)) if isinstance(x, MaskedTensor)]
    return MaskedTensor(result, functools.reduce(operator.and_, masks)) if masks else result


def _keeps_mask(name: str, reflected: bool = False) -> Callable[..., MaskedTensor]:
    def method(*args: Any) -> MaskedTensor:
        return _pointwise(getattr(bF, name), *(args[::-1] if reflected else args))

    return method


def _compares(name: str) -> Callable[[MaskedTensor, Any], Tensor]:
    return lambda self, other: getattr(bF, name)(self.tensor, _plain(other))


def _moves(name: str) -> Callable[..., MaskedTensor]:
    """A method of Tensor that only rearranges elements, and so rearranges the mask alike."""
    return lambda self, *args, **kwargs: MaskedTensor(
        *(getattr(part, name)(*args, **kwargs) for part in (self.tensor, self.mask))
    )


@op
def attach_mask(tensor: Any, mask: Any) -> tuple[Tensor, Tensor]:
    tensor, mask = as_tensor(tensor), as_tensor(True if mask is None else mask)
    if mask.dtype != bool:
        raise ShapeError("the mask must be bool, true where an element is present", got=[mask.info])
    if mask.ndim > tensor.ndim or any(m not in (1, t) for m, t in zip(mask.shape[::-1], tensor.shape[::-1])):
        raise ShapeError("the mask must broadcast to the tensor's shape", got=[tensor.info, mask.info])
    return tensor, bF.broadcast_to(mask, tensor.shape)


class MaskedTensor:
    """A tensor and a bool `mask` of its shape. Arithmetic works on missing values too; `zero_filled` clears them.

    The mask is broadcast to the tensor's shape. The result of arithmetic is present where every masked operand is, and
    indexing and reshaping move the mask with the elements. `zero_filled()` and comparisons give plain tensors. A
    missing NaN stays out of gradients only if `zero_filled()` comes before the arithmetic.

    Unlike pose-format's, `zero_filled` clears a missing NaN, a product's mask has the product's shape, and `fix_nan`
    returns a new tensor.
    """

    __array_ufunc__ = None  # so that `array + masked` comes here

    def __init__(self, tensor: Any, mask: Any = None) -> None:
        self.tensor, self.mask = attach_mask(tensor, mask)

    @property
    def graph(self) -> Graph:
        return self.tensor.graph

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    def __repr__(self) -> str:
        return f"MaskedTensor({self.tensor.name!r}, {self.tensor.info})"

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[MaskedTensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.tensor)  # which refuses

    def __hash__(self) -> int:
        return id(self)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise ShapeError(f"{self!r} is not a plain tensor. Use bF.masked's functions, or its zero_filled().")

    def zero_filled(self) -> Tensor:
        """A plain tensor with 0 for every missing element, even one that is NaN."""
        return bF.where(self.mask, self.tensor, np.zeros((), self.tensor.info.dtype))

    def fix_nan(self) -> MaskedTensor:
        """NaN and infinity become 0, and the mask stays."""
        return MaskedTensor(bF.where(bF.isnan(self.tensor) | bF.isinf(self.tensor), 0, self.tensor), self.mask)

    def gather(self, indices: Any, axis: int = 0) -> MaskedTensor:
        return MaskedTensor(bF.gather(self.tensor, indices, axis), bF.gather(self.mask, indices, axis))

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list[MaskedTensor]:
        return list(map(MaskedTensor, bF.split(self.tensor, sizes, axis), bF.split(self.mask, sizes, axis)))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        """Present only where every term is. To skip missing terms, sum `zero_filled()`."""
        return MaskedTensor(self.tensor.sum(axis, keepdims), self.mask.all(axis, keepdims))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        """Of the present values; a missing 0 where there are none."""
        count = self.mask.sum(axis, keepdims)
        values = elementwise.as_float(self.zero_filled())
        total = values.cast("float32").sum(axis, keepdims)  # a float16 sum or count overflows long before its mean
        return MaskedTensor((total / bF.maximum(count, 1).cast("float32")).cast(values.dtype), count > 0)

    def variance(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        """The population variance of the present values."""
        mean = self.mean(axis, keepdims=True)
        centred = MaskedTensor(self.zero_filled().cast(mean.dtype) - mean.tensor, self.mask)
        return centred.square().mean(axis, keepdims)

    def std(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        return self.variance(axis, keepdims).sqrt()

    def max(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        """Of the present values; a missing 0 where there are none."""
        return self._extreme(bF.max, "min", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> MaskedTensor:
        return self._extreme(bF.min, "max", axis, keepdims)

    def _extreme(self, reduce: Callable[..., Tensor], worst: str, axis: Axes, keepdims: bool) -> MaskedTensor:
        dtype = self.tensor.info.dtype
        filler = getattr(np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype), worst)
        found = MaskedTensor(
            reduce(bF.where(self.mask, self.tensor, filler), axis, keepdims), self.mask.any(axis, keepdims)
        )
        return MaskedTensor(found.zero_filled(), found.mask)

    def matmul(self, other: Any) -> MaskedTensor:
        """Like `sum`, an element is present only where its whole row and its whole column are."""
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> MaskedTensor:
        return _matmul(other, self)

    __matmul__ = matmul
    __getitem__, reshape, transpose = _moves("__getitem__"), _moves("reshape"), _moves("transpose")
    squeeze, unsqueeze = _moves("squeeze"), _moves("unsqueeze")
    flatten, swapaxes = _moves("flatten"), _moves("swapaxes")

    __add__, __radd__ = _keeps_mask("add"), _keeps_mask("add", True)
    __sub__, __rsub__ = _keeps_mask("sub"), _keeps_mask("sub", True)
    __mul__, __rmul__ = _keeps_mask("mul"), _keeps_mask("mul", True)
    __truediv__, __rtruediv__ = _keeps_mask("div"), _keeps_mask("div", True)
    __floordiv__, __rfloordiv__ = _keeps_mask("floor_divide"), _keeps_mask("floor_divide", True)
    __mod__, __rmod__ = _keeps_mask("mod"), _keeps_mask("mod", True)
    __pow__, __rpow__ = _keeps_mask("pow"), _keeps_mask("pow", True)
    __neg__, __abs__ = _keeps_mask("neg"), _keeps_mask("abs")
    square, sqrt, cast, div = _keeps_mask("square"), _keeps_mask("sqrt"), _keeps_mask("cast"), __truediv__

    # Comparisons give plain tensors, ready to be used as masks.
    __lt__, __le__ = _compares("less"), _compares("less_equal")
    __gt__, __ge__ = _compares("greater"), _compares("greater_equal")
    __eq__: Any = _compares("equal")
    __ne__: Any = _compares("not_equal")


def _matmul(a: Any, b: Any) -> MaskedTensor:
    product = bF.matmul(_plain(a), _plain(b))
    # The axis that is summed over stays with size 1, unless the other side is a vector and so adds no axis.
    a_matrix, b_matrix = (x.ndim > 1 if hasattr(x, "ndim") else np.ndim(x) > 1 for x in (a, b))
    masks = []
    if isinstance(a, MaskedTensor):
        masks.append(a.mask.all(-1, keepdims=b_matrix))
    if isinstance(b, MaskedTensor):
        masks.append(b.mask.all(-2 if b_matrix else -1, keepdims=a_matrix and b_matrix))
    return MaskedTensor(product, functools.reduce(operator.and_, masks))


def _join(join: Callable[..., Tensor], tensors: Sequence[Any], axis: int) -> MaskedTensor:
    joined = join([_plain(x) for x in tensors], axis)
    with joined.graph:
        masks = [(x if isinstance(x, MaskedTensor) else MaskedTensor(x)).mask for x in tensors]
    return MaskedTensor(joined, join(masks, axis))


def concat(tensors: Sequence[Any], axis: int = 0) -> MaskedTensor:
    """Plain tensors count as present."""
    return _join(bF.concat, tensors, axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> MaskedTensor:
    """Plain tensors count as present."""
    return _join(bF.stack, tensors, axis)


def zeros(shape: Sequence[int], dtype: Any = "float32") -> MaskedTensor:
    """Zeros that are all missing."""
    return MaskedTensor(bF.zeros(shape, dtype), False)


def __getattr__(name: str) -> Callable[..., Any]:
    function = getattr(bF, name) if name in bF.__all__ else None
    if not inspect.isfunction(function):
        raise AttributeError(f"bF.masked has no {name!r}, and bF has no function of that name")
    if name in _ACTIVATIONS or hasattr(elementwise, name):
        return functools.partial(_pointwise, function)
    return functools.partial(_unmasked, function)
