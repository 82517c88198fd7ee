"""Matching predictions to ground truth, for all frames and all score cutoffs together."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

import numpy as np

from ipu.metrics.arrays import run_starts
from ipu.metrics.overlap import Pairs

_FRAMES_AT_ONCE = 256  # few enough to stay in cache, so that time grows no faster than the dataset


def match_greedily(
    pairs: Pairs, frame: np.ndarray, eligible: np.ndarray, reusable: np.ndarray | None = None
) -> np.ndarray:
    """Take each pair in turn if both its boxes are still free.

    `pairs` are sorted by `frame` (one entry a pair) and then by priority. Each column of `eligible`
    [pairs, runs] is a separate run, and the result has that shape. A `reusable` pair leaves its truth free.
    """
    taken = np.zeros_like(eligible)
    truth_free = np.ones((pairs.truth.max(initial=0) + 1, eligible.shape[1]), bool)
    prediction_free = np.ones((pairs.prediction.max(initial=0) + 1, eligible.shape[1]), bool)
    for turn in _turns(frame):
        truth, prediction = pairs.truth[turn], pairs.prediction[turn]
        taken[turn] = take = eligible[turn] & truth_free[truth] & prediction_free[prediction]
        prediction_free[prediction] &= ~take
        truth_free[truth] &= ~take if reusable is None else ~take | reusable[turn, None]
    return taken


def _turns(frame: np.ndarray) -> Iterator[np.ndarray]:
    """Frames share no box, so the k-th pairs of many frames can take their turn at once."""
    starts = np.flatnonzero(run_starts(frame))
    stops = np.append(starts[1:], len(frame))
    for first in range(0, len(starts), _FRAMES_AT_ONCE):
        turn, stop = starts[first : first + _FRAMES_AT_ONCE], stops[first : first + _FRAMES_AT_ONCE]
        while len(turn):
            yield turn
            more = turn + 1 < stop
            turn, stop = turn[more] + 1, stop[more]


def by_priority(pairs: Pairs, frame: np.ndarray, *keys: np.ndarray) -> Pairs:
    """Sort by `frame`, and within a frame by `keys`, the first of which counts most."""
    order = np.argsort(frame, kind="stable")  # quick, as pairs are found frame by frame
    blocks = np.split(order, np.flatnonzero(run_starts(frame[order]))[_FRAMES_AT_ONCE::_FRAMES_AT_ONCE])
    ordered = [block[np.lexsort([key[block] for key in (*keys[::-1], frame)])] for block in blocks]
    return pairs.take(np.concatenate(ordered))


def kitti_first_pass(pairs: Pairs, truth_frame: np.ndarray, score: np.ndarray) -> Pairs:
    """The matches made when each truth, in order, takes its highest-scoring free candidate."""
    pairs = by_priority(pairs, truth_frame[pairs.truth], pairs.truth, -score[pairs.prediction], pairs.prediction)
    return pairs.take(match_greedily(pairs, truth_frame[pairs.truth], np.ones((len(pairs.iou), 1), bool))[:, 0])


def kitti_cutoffs(scores: np.ndarray, truths: int, recalls: np.ndarray) -> np.ndarray:
    """For each of `recalls` in turn, the unused score of a match that comes nearest. Works in their dtype."""
    scores = np.sort(scores)[::-1]
    reached = np.arange(1, len(scores) + 2, dtype=recalls.dtype) / recalls.dtype.type(max(truths, 1))
    chosen = [-1]
    for recall in recalls:
        if chosen[-1] == len(scores) - 1:
            break
        near = int(np.searchsorted(reached, recall))  # the answer is this score or the one before it
        near -= near > 0 and near < len(reached) and reached[near] - recall >= recall - reached[near - 1]
        chosen.append(min(max(near, chosen[-1] + 1), len(scores) - 1))
    return scores[chosen[1:]]


def kitti_second_pass(
    pairs: Pairs, truth_frame: np.ndarray, score: np.ndarray, flagged: np.ndarray, cutoffs: np.ndarray
) -> tuple[Pairs, np.ndarray]:
    """Match afresh at each cutoff: a truth takes its unflagged candidate of largest IoU, or else the first.

    Returns the pairs whose prediction is not flagged, and [pairs, cutoffs], true where they are matched.
    """
    # A flagged prediction is a last resort and counts for nothing, so taking one changes no count.
    pairs = pairs.take(~flagged[pairs.prediction])
    pairs = by_priority(pairs, truth_frame[pairs.truth], pairs.truth, -pairs.iou, pairs.prediction)
    return pairs, match_greedily(pairs, truth_frame[pairs.truth], score[pairs.prediction, None] >= cutoffs)


def count_at_least(scores: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), cutoffs)


class Spans(NamedTuple):
    """Pair `pair` is matched at the cutoffs numbered from `start` up to, and not including, `stop`."""

    pair: np.ndarray
    start: np.ndarray
    stop: np.ndarray


def match_optimally(pairs: Pairs, passes: np.ndarray) -> Spans:
    """At each of some rising cutoffs, the one-to-one assignment with the largest total IoU.

    Prediction p takes part at the first `passes[p]` cutoffs. Clusters of overlapping boxes are independent,
    and nearly all are stars, with one box at the centre, which need no solver.
    """
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    weight = np.floor(pairs.iou * np.float32(1e6) + 0.5).astype(np.float64)
    stop = passes[pairs.prediction]
    offset = pairs.truth.max(initial=0) + 1
    graph = coo_matrix((weight + 1, (pairs.truth, offset + pairs.prediction)), shape=(offset + len(passes),) * 2)
    clusters, cluster_of_box = connected_components(graph, directed=False)
    cluster = cluster_of_box[pairs.truth].astype(np.int64)
    truths, predictions = (np.bincount(side, minlength=clusters) for side in np.split(cluster_of_box, [offset]))
    order = np.lexsort((-weight, cluster))
    is_star = (np.minimum(truths, predictions) == 1)[cluster[order]]
    stars, rest = order[is_star], order[~is_star]

    # In a star, a pair is matched once all better pairs have dropped out: a running maximum within clusters.
    base = cluster[stars] * (stop.max(initial=0) + 1)
    start = np.where(run_starts(base), 0, np.roll(np.maximum.accumulate(base + stop[stars]) - base, 1))
    found = [Spans(stars, np.minimum(start, stop[stars]), stop[stars])]
    for members in np.split(rest, np.flatnonzero(run_starts(cluster[rest])))[1:]:
        found.append(_join(_solve(members, pairs.take(members), weight[members], stop[members])))
    return _join(found)


def _solve(members: np.ndarray, pairs: Pairs, weight: np.ndarray, stop: np.ndarray) -> Iterator[Spans]:
    """One cluster's assignments. Each stays the best until one of its own predictions drops out."""
    from scipy.optimize import linear_sum_assignment

    row, column = (np.unique(boxes, return_inverse=True)[1] for boxes in pairs[:2])
    entry = np.zeros((row.max() + 1, column.max() + 1), int)
    entry[row, column] = np.arange(1, len(members) + 1)  # 0 stands for a pair that is not allowed
    weights, stops = np.append(0, weight)[entry], np.append(0, stop)
    start = 0
    while True:
        chosen = entry[linear_sum_assignment(weights * (stops[entry] > start), maximize=True)]
        chosen = chosen[stops[chosen] > start]
        if not len(chosen):
            yield Spans(chosen, chosen, chosen)
            return
        end = stops[chosen].min()
        yield Spans(members[chosen - 1], np.full(len(chosen), start), np.full(len(chosen), end))
        start = end


def _join(spans: Iterable[Spans]) -> Spans:
    return Spans(*map(np.concatenate, zip(*spans)))
