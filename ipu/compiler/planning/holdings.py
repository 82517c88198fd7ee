"""Things that a stage holds once, however many of its nodes use them."""

from __future__ import annotations

from typing import Any, Hashable, Iterable, Sequence

import numpy as np


class Holdings:
    """Built from the things that each node uses. `keys` has each thing once, in the order that sizes follow."""

    def __init__(self, used: Iterable[Iterable[Hashable]]) -> None:
        numbers: dict[Hashable, int] = {}
        latest: dict[int, int] = {}
        uses = []
        for index, things in enumerate(used):
            for thing in things:
                number = numbers.setdefault(thing, len(numbers))
                uses.append((number, index, latest.get(number, -1)))
                latest[number] = index
        self.keys: list[Any] = list(numbers)
        self._things, self._at, self._before = np.array(uses, int).reshape(-1, 3).T

    def between(self, cuts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """[a, b] is the size of what the nodes from cuts[a] to cuts[b] use.

        A use counts for the stages that hold its node and not the use before it.
        """
        count, size = len(cuts) + 1, sizes[self._things]
        block, earlier = (np.searchsorted(cuts, places, "right") for places in (self._at, self._before))
        steps = np.bincount(earlier * count + block, size, count**2) - np.bincount(block * (count + 1), size, count**2)
        return steps.reshape(count, count).cumsum(0).cumsum(1)[:-1, :-1]

    def within(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """Whether each thing is used in any of these stages."""
        used = np.zeros(len(self.keys), bool)
        for start, stop in spans:
            used[self._things[slice(*np.searchsorted(self._at, [start, stop]))]] = True
        return used
