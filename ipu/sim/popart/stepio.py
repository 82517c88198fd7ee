"""Host buffers: how the arrays of one `run` are checked, read and written."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable, Mapping

import numpy as np

from ipu.engine.errors import popart_exception, require
from ipu.ir.dtypes import Info


def host_array(array: Any, what: str) -> np.ndarray:
    """PopART takes only C-contiguous arrays, and never float64."""
    require(isinstance(array, np.ndarray), f"{what} must be a NumPy array, not {type(array).__name__}")
    require(array.dtype != np.float64, f"{what} is float64, which PopART refuses. Convert it to float32.")
    require(array.flags.c_contiguous, f"{what} is not C-contiguous. Use numpy.ascontiguousarray.")
    return array


def _host_arrays(arrays: Mapping[str, Any], kind: str) -> dict[str, np.ndarray]:
    for name, array in arrays.items():
        if not (isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype.char != "d"):
            host_array(array, f"The {kind} {name!r}")
    return dict(arrays)


def _check_dtype(name: str, array: np.ndarray, info: Info) -> None:
    if array.dtype == np.int64 and info.dtype == np.int32:
        warnings.warn(f"The int64 input {name!r} is truncated to int32", stacklevel=2)
    elif array.dtype != info.dtype:
        raise popart_exception(f"The input {name!r} is {array.dtype}, but the tensor is {info.dtype}")


def _copy_bytes(name: str, value: np.ndarray, buffer: np.ndarray, index: int) -> None:
    """As in PopART, the buffer's dtype is not looked at."""
    target = buffer.reshape(-1).view(np.uint8)[index * value.nbytes : (index + 1) * value.nbytes]
    require(target.size == value.nbytes, f"The buffer for {name!r} is too small. Take it from initAnchorArrays().")
    target[:] = np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def check_count(kind: str, name: str, array: np.ndarray, info: Info, factors: Mapping[str, int]) -> None:
    """Only the number of elements is checked, so a wrong order of axes passes here as it does on a pod."""
    rows, each = info.shape[0] if info.shape else 1, math.prod(info.shape[1:])
    transfers = math.prod(factors.values())
    if array.size != transfers * info.size:
        counts = {"micro-batch": rows, **factors}
        raise popart_exception(
            f"The {kind} {name!r} has {array.size} elements ({array.size / max(each, 1):g} samples), but a step takes "
            f"{transfers * info.size}: {' x '.join(counts)} = {' x '.join(map(str, counts.values()))} = "
            f"{rows * transfers} samples of shape {list(info.shape[1:])}",
        )


class PyStepIO:
    """Whole arrays for one step. Transfer i of a tensor is the i-th run of its size in the buffer."""

    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self.inputs = _host_arrays(inputs, "input")
        self.outputs = _host_arrays(outputs, "output")
        self.asserts = True

    def enableRuntimeAsserts(self, enabled: bool) -> None:
        self.asserts = enabled

    def read(self, name: str, info: Info, index: int) -> np.ndarray:
        array = self.inputs.get(name)
        if array is None:
            raise popart_exception(f"No array was given for the input {name!r}")
        if array.shape == info.shape and array.dtype == info.dtype:
            return array
        flat = array.reshape(-1)
        _check_dtype(name, flat, info)
        # With the size check off, PopART starts again at the front of a short buffer.
        start = index * info.size % max(flat.size, 1)
        if start + info.size > flat.size:
            raise popart_exception(f"The input {name!r} does not hold a whole {info}")
        return flat[start : start + info.size].reshape(info.shape).astype(info.dtype, copy=False)

    def write(self, name: str, value: np.ndarray, index: int) -> None:
        buffer = self.outputs.get(name)
        if buffer is None:
            raise popart_exception(f"No array was given for the anchor {name!r}")
        if not index and buffer.shape == value.shape and buffer.dtype == value.dtype:
            buffer[...] = value
        else:
            _copy_bytes(name, value, buffer, index)


class PyStepIOCallback:
    """Callbacks that hand over one transfer at a time, replica by replica."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], Any],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], Any],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def read(self, name: str, info: Info, index: int) -> np.ndarray:
        array = self._input(name, False)
        require(np.ndim(array), f"The input callback gave no data for {name!r} (a 0-d array counts as none)")
        flat = host_array(array, f"The input callback's array for {name!r}").reshape(-1)
        _check_dtype(name, flat, info)
        require(flat.size >= info.size, f"The input callback gave {flat.size} elements for {name!r}, a {info}")
        value = flat[: info.size].reshape(info.shape).astype(info.dtype)
        self._input_complete(name)
        return value

    def write(self, name: str, value: np.ndarray, index: int) -> None:
        _copy_bytes(name, value, host_array(self._output(name), f"The output callback's array for {name!r}"), 0)
        self._output_complete(name)


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = _host_arrays(weights, "weight")
