"""The NMS op, simulated tile by tile through Session.run, against ONNX Runtime on one core.

python benchmarks/recorded_boxes.py boxes.npz
python benchmarks/nms.py [--recorded boxes.npz] [--rounds 7]

Any detector's boxes will do: `scores` [images, N] and `boxes` [images, N, 4], with N of at least 100,000.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence, Tuple

import numpy as np
from timing import ratio, spread

import ipu
from ipu import builder as bF
from ipu.cli.output import print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.nms import GRID, greedy, metrics_iou, onnxruntime_nms, random_boxes, rotated_boxes

Input = Tuple[np.ndarray, np.ndarray]
Draw = Callable[[np.random.Generator, int], Input]


class Result(NamedTuple):
    """The seconds of a call in each round, and the op's profile for each input."""

    ours: list[float]
    peer: list[float]
    profiles: list[dict[str, int]]

    def figures(self, key: str) -> list[int]:
        return [profile[key] for profile in self.profiles]

    def cells(self) -> list[str]:
        sets, cycles = self.figures("compute_sets"), statistics.median(self.figures("cycles"))
        times = [f"{1000 * statistics.median(self.ours):.3f}", ratio(self.peer, self.ours)]
        return [*times, spread(sets, 0), f"{self.figures('peak_tile_bytes')[0] / 1024:.0f}", f"{cycles / 1e6:.2f}"]


def distinct(rng: np.random.Generator, count: int) -> np.ndarray:
    return (rng.permutation(count).astype(np.float32) + 1) / np.float32(count)


def synthetic(boxes: Callable[..., np.ndarray], **options: Any) -> Draw:
    return lambda rng, count: (distinct(rng, count), boxes(rng, count, **options))


def recorded(path: str) -> Draw:
    """A random choice from the boxes of a random image."""
    with np.load(path) as file:
        scores, boxes = file["scores"].astype(np.float32), file["boxes"].astype(np.float32)

    def draw(rng: np.random.Generator, count: int) -> Input:
        image, rows = rng.integers(len(scores)), np.sort(rng.choice(scores.shape[1], count, replace=False))
        return scores[image, rows], boxes[image, rows]

    return draw


def timed(run: Callable[..., Any], inputs: Sequence[Any]) -> tuple[float, list[Any]]:
    """The median seconds of a call, and the results."""
    times, results = [], []
    for item in inputs:
        start = time.perf_counter()
        results.append(run(item))
        times.append(time.perf_counter() - start)
    return statistics.median(times), results


def measure(draw: Draw, peer: Callable[[Input], Any], count: int, rounds: int, **options: Any) -> Result:
    """In each round the two sides take turns on the same new inputs, and must keep the same boxes."""
    rng, result = np.random.default_rng(count), Result([], [], [])
    with bF.Graph() as graph:
        scores, boxes = (bF.placeholder(x.dtype, [1, *x.shape], name) for x, name in zip(draw(rng, count), "sb"))
        found = bF.batched_nms(scores, boxes, **options)
    with ipu.Session(graph, found._asdict(), device="sim") as session:
        for _ in range(rounds):
            inputs = [draw(rng, count) for _ in range(max(3, min(30, 60_000 // count)))]
            feeds = [{"s": scores[None], "b": boxes[None]} for scores, boxes in inputs]
            (ours, outputs), (theirs, expected) = timed(session.run, feeds), timed(peer, inputs)
            result.ours.append(ours)
            result.peer.append(theirs)
            for feed, output, wanted in zip(feeds, outputs, expected):
                np.testing.assert_array_equal(output["indices"][0, : output["count"][0]], wanted)
                session.run(feed)
                result.profiles.extend(session.profile()["custom_ops"])
    return result


def against_onnxruntime(draw: Draw, count: int, kept: int, threshold: float, rounds: int, **options: Any) -> Result:
    run = onnxruntime_nms(threshold=threshold, limit=kept, **options)

    def peer(item: Input) -> np.ndarray:
        rows = run(*item)
        if item[0].ndim == 2:  # Its limit is for each class, and ours for all together.
            rows = rows[np.lexsort((rows[:, 1], rows[:, 0], -item[0][rows[:, 0], rows[:, 1]]))][:kept]
        return rows[:, 0]

    return measure(draw, peer, count, rounds, threshold=threshold, max_detections=kept, **options)


def report(title: str, peer: str, results: dict[str, Result]) -> None:
    header = [title, "ms", f"x {peer}", "compute sets", "KiB a tile", "million cycles"]
    print_table(header, [[name, *result.cells()] for name, result in results.items()])


def grid(kinds: dict[str, Draw], rounds: int) -> None:
    usual: list[float] = []
    for kind, draw in kinds.items():
        results = {f"{n:,} / {k:,} / {t}": against_onnxruntime(draw, n, k, t, rounds) for n, k, t in GRID}
        report(kind, "ONNX Runtime", results)
        speeds = np.array([np.divide(result.peer, result.ours) for result in results.values()])
        usual = usual or [statistics.median(result.figures("compute_sets")) for result in results.values()]
        most = max(max(result.figures("compute_sets")) / sets for result, sets in zip(results.values(), usual))
        print(
            f"{kind}: geometric mean {spread(np.exp(np.log(speeds).mean(axis=0)))}, worst size "
            f"{min(np.median(speeds, axis=1)):.2f}; at most {most:.2f} times the compute sets of uniform boxes\n"
        )


def many_classes(rounds: int) -> None:
    def draw(rng: np.random.Generator, count: int) -> Input:
        return rng.random((count, 80), np.float32), random_boxes(rng, count)

    floors = {"every score": None, "scores over 0.99": 0.99}
    results = {name: against_onnxruntime(draw, 8400, 300, 0.7, rounds, score_threshold=x) for name, x in floors.items()}
    report("8,400 x 80 classes / 300 / 0.7", "ONNX Runtime", results)


def rotated(rounds: int) -> None:
    """ONNX Runtime has no such op. The peer is a greedy loop over the IoU matrix of `ipu.metrics`."""

    def peer(item: Input) -> list[int]:
        return greedy(item[0], metrics_iou(item[1]).__getitem__, 0.1, 500)

    run = functools.partial(measure, threshold=0.1, max_detections=500, rotated=True)
    kinds = {"uniform": synthetic(rotated_boxes), "50 clusters": synthetic(rotated_boxes, clusters=50)}
    report("rotated, 4,096 / 500 / 0.1", "NumPy", {kind: run(draw, peer, 4096, rounds) for kind, draw in kinds.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recorded")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ.update(IPU_SIM_THREADS="1", IPU_CHECK_OPS="0")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    drawn = {"uniform": synthetic(random_boxes), "50 clusters": synthetic(random_boxes, clusters=50)}
    grid({**drawn, "recorded": recorded(arguments.recorded)} if arguments.recorded else drawn, arguments.rounds)
    many_classes(3)
    rotated(3)
