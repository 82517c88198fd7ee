"""One copy of each large weight, for all the programs of this process.

PopART's API takes bytes, so a weight is known again by its contents. Sharing is safe, since none is ever written.
"""

from __future__ import annotations

from typing import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np
from cityhash import CityHash128

from ipu.ir.weights import Weight

_ALIGNMENT = 64  # bytes
_arrays: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


def keep(weight: Weight, layout: Callable[[np.ndarray], np.ndarray] | None = None) -> np.ndarray:
    """The weight as an array, arranged by `layout`. It lasts as long as any program holds it."""
    array = weight.read()
    order = np.argsort(array.strides, kind="stable")[::-1]  # a transposed weight is hashed as it lies
    content = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
    key = (CityHash128(content), weight.info, tuple(order), layout)
    kept = _arrays.get(key)
    if kept is None:
        array = layout(array) if layout else array
        room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        kept = room[-room.ctypes.data % _ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
        kept[...] = array
        _arrays[key] = kept
    return kept
