"""Overlap of boxes. Most pairs in a frame are far apart, so only those that come close are ever listed."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ipu.metrics.arrays import numbers, ratio

_BATCH = 1 << 15  # candidate pairs at a time, which bounds memory and keeps the work in cache
_MIN_SIDE, _MAX_SIDE, _MIN_AREA = 1e-3, 1e6, 1e-8  # Lingvo's limits


class Pairs(NamedTuple):
    """The nonzero entries of an IoU matrix."""

    truth: np.ndarray
    prediction: np.ndarray
    iou: np.ndarray

    def take(self, selection: np.ndarray) -> Pairs:
        return Pairs(self.truth[selection], self.prediction[selection], self.iou[selection])

    def rounded(self) -> Pairs:
        """With the IoU in float32, as Lingvo and Waymo compare it."""
        return self._replace(iou=self.iou.astype(np.float32))


def pairwise_iou3d(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """The float32 [N, M] IoU matrix of upright boxes, each (x, y, z, length, width, height, heading).

    x, y and z are the centre. The heading turns the length axis counter-clockwise from +x, in radians.
    A box with no height, or a length or width outside (1e-3, 1e6), overlaps nothing.
    """
    first = numbers("pairwise_iou3d: a", a, (None, 7), np.float64)
    second = numbers("pairwise_iou3d: b", b, (None, 7), np.float64)
    pairs = rotated_pairs(first, np.zeros(len(first), int), second, np.zeros(len(second), int))
    matrix = np.zeros((len(first), len(second)), np.float32)
    matrix[pairs.truth, pairs.prediction] = pairs.iou
    return matrix


def footprints(boxes: np.ndarray) -> np.ndarray:
    """Boxes of one height on one floor, whose 3D IoU is that of the originals seen from above."""
    flat = boxes.copy()
    flat[:, 2], flat[:, 5] = 0, 1
    return flat


def rotated_pairs(a: np.ndarray, a_group: np.ndarray, b: np.ndarray, b_group: np.ndarray) -> Pairs:
    """The IoU of every overlapping pair of [., 7] boxes within a group, such as a frame."""
    first, second = _columns(a), _columns(b)
    return _joined(
        Pairs(i, j, _iou3d(first.take(i, axis=1), second.take(j, axis=1)))
        for i, j in _near(_bounds(first), a_group, _bounds(second), b_group)
    )


def aligned_pairs(
    a: np.ndarray, a_group: np.ndarray, b: np.ndarray, b_group: np.ndarray, *, share_of_b: bool = False
) -> Pairs:
    """The same for (x1, y1, x2, y2) boxes. `share_of_b` divides by the area of `b` instead of the union."""
    a_area, b_area = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (a, b))

    def overlap(i: np.ndarray, j: np.ndarray) -> Pairs:
        sides = np.minimum(a[i, 2:], b[j, 2:]) - np.maximum(a[i, :2], b[j, :2])
        shared = sides.clip(min=0).prod(axis=1)
        return Pairs(i, j, ratio(shared, b_area[j] if share_of_b else a_area[i] + b_area[j] - shared))

    return _joined(overlap(i, j) for i, j in _near(a.T, a_group, b.T, b_group))


def _joined(batches: Iterator[Pairs]) -> Pairs:
    nothing = Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    return Pairs(*map(np.concatenate, zip(nothing, *(pairs.take(pairs.iou > 0) for pairs in batches))))


def _near(
    a: np.ndarray, a_group: np.ndarray, b: np.ndarray, b_group: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of index pairs whose [4, .] bounds (x1, y1, x2, y2) overlap within a group: a sweep along x."""
    rows, row_keys = _by_group_and_left(a, a_group)
    columns, column_keys = _by_group_and_left(b, b_group)
    a, b = a.take(rows, axis=1), b.take(columns, axis=1)
    # Complex numbers compare by real part first, so one search finds a place within a group. Boxes before
    # `start` all end left of the row's box, and those from `stop` on begin right of it.
    reach = np.maximum.accumulate(column_keys.real + 1j * b[2])
    start = np.searchsorted(reach, row_keys, side="right")
    stop = np.searchsorted(column_keys, row_keys.real + 1j * a[2])
    counts = np.maximum(stop - start, 0)
    batch_starts = np.flatnonzero(np.diff(np.cumsum(counts) // _BATCH)) + 1
    for batch in np.split(np.arange(len(rows)), batch_starts):
        count = counts[batch]
        i = np.repeat(batch, count)
        j = np.arange(len(i)) + np.repeat(start[batch] - (np.cumsum(count) - count), count)
        close = np.flatnonzero((a[1][i] < b[3][j]) & (b[1][j] < a[3][i]) & (a[0][i] < b[2][j]))
        yield rows[i[close]], columns[j[close]]


def _by_group_and_left(bounds: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that have an area, by group and then left edge, with that key as a complex number."""
    order = np.flatnonzero((bounds[0] < bounds[2]) & (bounds[1] < bounds[3]))
    order = order[np.argsort(bounds[0][order])]
    narrow = group.astype(np.min_scalar_type(group.max(initial=0)))  # up to 16 bits get a radix sort
    order = order[np.argsort(narrow[order], kind="stable")]
    return order, group[order] + 1j * bounds[0][order]


def _columns(boxes: np.ndarray) -> np.ndarray:
    """[8, N]: centre, half sizes, and the heading's cosine and sine. Degenerate boxes get no size."""
    x, y, z, length, width, height, heading = boxes.T.astype(np.float64, order="C")
    shorter, longer = np.minimum(length, width), np.maximum(length, width)
    half = 0.5 * ((shorter > _MIN_SIDE) & (longer < _MAX_SIDE) & (height > 0))
    return np.stack([x, y, z, length * half, width * half, height * half, np.cos(heading), np.sin(heading)])


def _bounds(columns: np.ndarray) -> np.ndarray:
    x, y, _, length, width, _, cos, sin = columns
    dx, dy = length * abs(cos) + width * abs(sin), length * abs(sin) + width * abs(cos)
    return np.stack([x - dx, y - dy, x + dx, y + dy])


def _iou3d(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    area = _shared_area(a, b)
    height = np.minimum(a[2] + a[5], b[2] + b[5]) - np.maximum(a[2] - a[5], b[2] - b[5])
    shared = np.where(area > _MIN_AREA, area, 0) * np.maximum(height, 0)
    return np.minimum(shared / (8 * (a[3] * a[4] * a[5] + b[3] * b[4] * b[5]) - shared), 1)


def _shared_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that two footprints share, by Green's theorem.

    In the frame of `a`, clamping the outline of `b` to `a` leaves a path around their intersection. Unlike
    clipping polygons, this is continuous in every input, so parallel and touching edges need no special case.
    """
    dx, dy = b[0] - a[0], b[1] - a[1]
    x, y = dx * a[6] + dy * a[7], dy * a[6] - dx * a[7]
    cos, sin = b[6] * a[6] + b[7] * a[7], b[7] * a[6] - b[6] * a[7]
    ux, uy, vx, vy = b[3] * cos, b[3] * sin, -b[4] * sin, b[4] * cos
    clockwise = [(x + ux + vx, y + uy + vy), (x + ux - vx, y + uy - vy), (x - ux - vx, y - uy - vy)]
    clockwise.append((x - ux + vx, y - uy + vy))
    area = np.zeros(len(x))
    for (x0, y0), (x1, y1) in zip(clockwise, clockwise[1:] + clockwise[:1]):
        enter, leave = _clamp(x0, a[3]), _clamp(x1, a[3])
        slope = (y1 - y0) / np.where(enter == leave, 1, x1 - x0)
        area += (leave - enter) * _mean_clamped(y0 + slope * (enter - x0), y0 + slope * (leave - x0), a[4])
    return area


def _mean_clamped(y0: np.ndarray, y1: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The mean of y clamped to [-limit, limit], as y runs evenly from y0 to y1."""
    low, high = np.minimum(y0, y1), np.maximum(y0, y1)
    span = np.maximum(high - low, 1e-100)
    below = np.minimum(np.maximum(-limit - low, 0) / span, 1)
    above = np.minimum(np.maximum(high - limit, 0) / span, 1)
    return (above - below) * limit + (1 - above - below) * (_clamp(low, limit) + _clamp(high, limit)) / 2


def _clamp(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)
