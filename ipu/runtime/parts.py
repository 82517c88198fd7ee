"""Users know a weight whole, though the device holds it in the parts that the compiler split it into."""

from __future__ import annotations

from typing import Mapping, NamedTuple

import numpy as np

from ipu.ir.graph import Value
from ipu.ir.weights import Part


class Piece(NamedTuple):
    whole: str  # the key of the array that it is a piece of
    part: Part

    def of(self, array: np.ndarray) -> np.ndarray:
        """A scalar, such as a count of steps, is the same for every part."""
        span = self.part.span
        return np.asarray(array.take(span, self.part.axis) if array.ndim else array, order="C")


def pieces(variables: list[Value], key: str = "{}") -> dict[str, Piece]:
    """For each variable that is a part, by `key` with its name filled in."""
    parts = ((value, value.origin) for value in variables if value.is_part and isinstance(value.weight, Part))
    return {key.format(x.name): Piece(key.format(whole.name), x.weight) for x, whole in parts if whole}


def joined(arrays: Mapping[str, np.ndarray], known: Mapping[str, Piece]) -> dict[str, np.ndarray]:
    """The arrays, with those that are pieces made whole."""
    groups: dict[str, list[str]] = {}
    for key in sorted(known.keys() & arrays.keys(), key=lambda key: known[key].part.span.start):
        groups.setdefault(known[key].whole, []).append(key)
    found = {key: array for key, array in arrays.items() if key not in known}
    for whole, keys in groups.items():
        first, axis = arrays[keys[0]], known[keys[0]].part.axis
        found[whole] = np.concatenate([arrays[key] for key in keys], axis) if first.ndim else first
    return found
