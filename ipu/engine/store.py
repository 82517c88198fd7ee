"""One copy of each large weight, for all the programs of this process.

PopART's API takes bytes, so a weight is known again by its contents. Sharing is safe, since none is ever written.
"""

from __future__ import annotations

from typing import Callable, Hashable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from cityhash import CityHash128

from ipu.ir.dtypes import Info
from ipu.ir.weights import InFile, Weight

_ALIGNMENT = 64  # bytes
_arrays: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
_read: WeakKeyDictionary[Weight, Hashable] = WeakKeyDictionary()  # the keys of weights that came from a file


def keep(weight: Weight, layout: Callable[[np.ndarray], np.ndarray] | None = None) -> np.ndarray:
    """The weight as an array, arranged by `layout`. It lasts as long as any program holds it."""
    if isinstance(weight, InFile) and not layout:
        return _from_file(weight)
    array = weight.read()
    order = np.argsort(array.strides, kind="stable")[::-1]  # a transposed weight is hashed as it lies
    content = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
    key = (CityHash128(content), weight.info, tuple(order), layout)
    kept = _arrays.get(key)
    if kept is None:
        array = layout(array) if layout else array
        kept = _aligned(Info.of(array))
        kept[...] = array
        _arrays[key] = kept
    return kept


def _from_file(weight: InFile) -> np.ndarray:
    """It is read once, and straight into its place."""
    kept = _arrays.get(_read.get(weight))
    if kept is None:
        array = _aligned(weight.info)
        content = array.reshape(-1).view(np.uint8)
        weight.file.read_into(content.data, weight.offset)
        _read[weight] = (CityHash128(content), weight.info, tuple(range(weight.ndim)), None)
        kept = _arrays.setdefault(_read[weight], array)
    return kept


def _aligned(info: Info) -> np.ndarray:
    room = np.empty(info.nbytes + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][: info.nbytes].view(info.dtype).reshape(info.shape)
