"""Fitting sequences of any length into rows of a few fixed lengths."""

from __future__ import annotations

import bisect
from typing import Iterable, Iterator, NamedTuple, Sequence


class Window(NamedTuple):
    """The items from `start` to `stop` of one sequence. Those before `scored` are only context."""

    sequence: int
    start: int
    scored: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def windows(lengths: Iterable[int], context: int) -> Iterator[Window]:
    """Score each item once. In a sequence longer than `context`, windows start every half context."""
    for sequence, length in enumerate(lengths):
        start = scored = 0
        while scored < length:
            stop = min(start + context, length)
            yield Window(sequence, start, scored, stop)
            start, scored = start + (context + 1) // 2, stop


def pack(pieces: Iterable[Window], lengths: Sequence[int]) -> dict[int, list[list[Window]]]:
    """Rows of windows, by the row's length. Best fit decreasing: a new row has the least length that will do."""
    rows: dict[int, list[list[Window]]] = {}
    rooms: list[int] = []  # sorted: each amount of room that some row has left
    having: dict[int, list[list[Window]]] = {}
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        best = bisect.bisect_left(rooms, piece.size)
        if best < len(rooms):
            room = rooms[best]
            row = having[room].pop()
            if not having[room]:
                del rooms[best], having[room]
        else:
            room, row = min(length for length in lengths if length >= piece.size), []
            rows.setdefault(room, []).append(row)
        row.append(piece)
        room -= piece.size
        if room not in having:
            bisect.insort(rooms, room)
        having.setdefault(room, []).append(row)
    return rows
