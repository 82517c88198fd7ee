"""The NMS op, simulated tile by tile through Session.run, against ONNX Runtime and torchvision on one thread each.

python benchmarks/nms.py
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
import torchvision

import ipu
from ipu import builder as bF
from ipu.cli.output import print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.nms import onnxruntime_nms, random_boxes

THRESHOLD = 0.7
# torchvision cannot stop early, so its time is quadratic in the boxes.
TORCHVISION_LIMIT = 20_000


class Case(NamedTuple):
    name: str
    boxes: int
    kept: int
    clusters: int | None = None
    classes: int = 1
    score_threshold: float | None = None


CASES = [
    Case("18,000 / 2,000", 18_000, 2000),
    Case("1,000 / 100", 1000, 100),
    Case("6,000 / 300", 6000, 300),
    Case("180,000 / 2,000", 180_000, 2000),
    Case("18,000 in 50 clusters", 18_000, 2000, clusters=50),
    Case("180,000 in 50 clusters", 180_000, 2000, clusters=50),
    Case("8,400 x 80 classes / 300", 8400, 300, classes=80),
    Case("the same, scores over 0.99", 8400, 300, classes=80, score_threshold=0.99),
]


def milliseconds(runs: dict[str, Callable[[int], Any]], rounds: int = 5) -> dict[str, float]:
    """Medians over rounds in which the runs take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            deadline = time.perf_counter() + 0.05
            while (start := time.perf_counter()) < deadline:
                run(len(times[name]) % 2)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(taken) for name, taken in times.items()}


def torchvision_nms(case: Case, scores: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
    all_scores, all_boxes = torch.from_numpy(scores), torch.from_numpy(boxes)
    if case.classes == 1:
        return torchvision.ops.nms(all_boxes, all_scores[:, 0], THRESHOLD)[: case.kept]
    rows, labels = (all_scores > (case.score_threshold or -1)).nonzero(as_tuple=True)
    return rows[torchvision.ops.batched_nms(all_boxes[rows], all_scores[rows, labels], labels, THRESHOLD)[: case.kept]]


def measure(case: Case) -> list[Any]:
    # Two inputs in turn, so that no result can be reused.
    rng = np.random.default_rng(0)
    scores = rng.random((2, case.boxes, case.classes), np.float32)
    boxes = [random_boxes(rng, case.boxes, clusters=case.clusters) for _ in scores]
    with bF.Graph() as graph:
        found = bF.batched_nms(
            bF.placeholder("float32", shape=[1, case.boxes, case.classes], name="scores"),
            bF.placeholder("float32", shape=[1, case.boxes, 4], name="boxes"),
            threshold=THRESHOLD,
            max_detections=case.kept,
            score_threshold=case.score_threshold,
        )
    peer = onnxruntime_nms(threshold=THRESHOLD, limit=case.kept, score_threshold=case.score_threshold)
    with ipu.Session(graph, found._asdict(), device="sim") as session:
        runs: dict[str, Callable[[int], Any]] = {
            "ours": lambda i: session.run({"scores": scores[i][None], "boxes": boxes[i][None]}),
            "onnxruntime": lambda i: peer(scores[i], boxes[i]),
        }
        if (scores[0] > (case.score_threshold or -1)).sum() <= TORCHVISION_LIMIT:
            runs["torchvision"] = lambda i: torchvision_nms(case, scores[i], boxes[i])
        taken = milliseconds(runs)
        ours, theirs = runs["ours"](0), runs["onnxruntime"](0)
        profile = session.profile()["custom_ops"][0]
    theirs = theirs[np.lexsort((theirs[:, 1], theirs[:, 0], -scores[0][theirs[:, 0], theirs[:, 1]]))][: case.kept]
    np.testing.assert_array_equal(ours["indices"][0, : ours["count"][0]], theirs[:, 0])
    ratios = [f"{taken[name] / taken['ours']:.2f}" if name in taken else "" for name in ("onnxruntime", "torchvision")]
    figures = [profile["compute_sets"], f"{profile['peak_tile_bytes'] / 1024:.0f}", f"{profile['cycles'] / 1e6:.2f}"]
    return [case.name, f"{taken['ours']:.2f}", *ratios, *figures]


def main() -> None:
    os.environ.update(IPU_SIM_THREADS="1", IPU_CHECK_OPS="0")
    torch.set_num_threads(1)
    header = ["case", "ms", "x ONNX Runtime", "x torchvision", "compute sets", "KiB a tile", "million cycles"]
    print_table(header, [measure(case) for case in CASES])


if __name__ == "__main__":
    main()
