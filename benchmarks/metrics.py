"""Time Waymo's and Lingvo's metrics beside the upstream TensorFlow ops, and check that the results agree.

    python benchmarks/metrics.py PEER_PYTHON [--only kitti] [--frames 200]

PEER_PYTHON belongs to an environment of its own, made with Python 3.10:

    pip install tensorflow-cpu==2.13.1
    pip install --no-deps lingvo==0.13.1 waymo-open-dataset-tf-2-12-0==1.6.7

It runs this same file, which is why the imports of `ipu` and TensorFlow are inside functions.
"""

from __future__ import annotations

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any, Callable

import numpy as np
from timing import ratio, spread

ROUNDS = 3
BOXES = 100  # of ground truth in each frame, and as many predictions
WAYMO_CONFIG = {
    "breakdown_generator_ids": ["ONE_SHARD", "OBJECT_TYPE", "RANGE", "VELOCITY"],
    "difficulties": [{"levels": ["LEVEL_1", "LEVEL_2"]}] * 4,
    "matcher_type": "TYPE_HUNGARIAN",
    "box_type": "TYPE_3D",
    "iou_thresholds": [0.7, 0.7, 0.5, 0.5, 0.5],
    "score_cutoffs": [step / 100 for step in range(101)],
}
CASES: dict[str, dict[str, Any]] = {
    "kitti-41": {"algorithm": "KITTI", "num_recall_points": 41},
    "kitti-101": {"algorithm": "KITTI", "num_recall_points": 101},
    "voc-101": {"algorithm": "VOC", "num_recall_points": 101},
    "waymo": {"config": WAYMO_CONFIG},
}


def arguments(case: str, frames: int) -> dict[str, Any]:
    """Vehicles within 75 m. Four in five predictions are near a box of their frame, some near the same one."""
    rng, count = np.random.RandomState(7), frames * BOXES
    low, high = [-75, -75, 0.5, 3.5, 1.6, 1.4, -np.pi], [75, 75, 1.5, 5.5, 2.2, 2, np.pi]
    truths, strays = rng.uniform(low, high, (2, count, 7))
    frame = np.repeat(np.arange(frames), BOXES)
    near = truths[frame * BOXES + rng.randint(BOXES, size=count)] + rng.normal(0, 0.08, (count, 7))
    found = np.where(rng.rand(count, 1) < 0.8, near, strays).astype(np.float32)
    score = (rng.permutation(count) / count).astype(np.float32)  # VOC leaves the order of ties open
    common = {"prediction_bbox": found, "prediction_score": score, **CASES[case]}
    if case == "waymo":
        return {
            **common,
            "prediction_type": np.ones(count, np.uint8),
            "prediction_frame_id": frame,
            "prediction_overlap_nlz": rng.rand(count) < 0.05,
            "ground_truth_bbox": truths.astype(np.float32),
            "ground_truth_type": np.ones(count, np.uint8),
            "ground_truth_frame_id": frame,
            "ground_truth_difficulty": rng.randint(3, size=count).astype(np.uint8),
            "ground_truth_speed": (rng.normal(size=(count, 2)) ** 3).astype(np.float32),
        }
    return {
        **common,
        "iou_threshold": 0.7,
        "prediction_imageid": frame.astype(np.int32),
        "prediction_ignore": (rng.rand(count) < 0.05).astype(np.int32),
        "groundtruth_bbox": truths.astype(np.float32),
        "groundtruth_imageid": frame.astype(np.int32),
        "groundtruth_ignore": rng.choice(3, count, p=[0.9, 0.05, 0.05]).astype(np.int32),
    }


def timed(run: Callable[[], Any], *, warm_up: bool = True) -> tuple[float, Any]:
    if warm_up:
        run()
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def flat(outputs: Any) -> np.ndarray:
    return np.concatenate([np.ravel(output) for output in outputs])


def run_upstream(case: str, frames: str, output: str) -> None:
    import tensorflow as tf
    from google.protobuf.json_format import ParseDict
    from waymo_open_dataset.metrics.ops import py_metrics_ops
    from waymo_open_dataset.protos.metrics_pb2 import Config

    inputs = arguments(case, int(frames))
    if case == "waymo":
        inputs["config"] = ParseDict(WAYMO_CONFIG, Config()).SerializeToString()
        seconds, (ap, aph, _, pr, prh, *_) = timed(partial(py_metrics_ops.detection_metrics, **inputs), warm_up=False)
        outputs = [ap, aph, pr[..., :2], prh]
    else:
        # Loading the op directly spares Lingvo's other dependencies.
        library = Path(importlib.util.find_spec("lingvo").origin).parent / "tasks/car/ops/car_ops.so"
        seconds, outputs = timed(partial(tf.load_op_library(str(library)).average_precision3d, **inputs))
    np.savez(output, seconds=seconds, values=flat(outputs))


def run_ours(case: str, frames: int) -> tuple[float, float, np.ndarray]:
    """Seconds, peak MiB beyond the inputs, and the results."""
    from ipu import metrics

    function = metrics.detection_metrics if case == "waymo" else metrics.average_precision3d
    run = partial(function, **arguments(case, frames))
    seconds, result = timed(run)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return seconds, peak, flat([result.ap, result.aph, result.pr, result.prh] if case == "waymo" else result)


def ask_upstream(case: str, frames: int, peer_python: str) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        output = str(Path(folder, "upstream.npz"))
        subprocess.run([peer_python, __file__, "--upstream", case, str(frames), output], check=True)
        with np.load(output) as upstream:
            return float(upstream["seconds"]), upstream["values"]


def compare(case: str, frames: int, peer_python: str) -> None:
    times = []
    for _ in range(ROUNDS):
        their_seconds, expected = ask_upstream(case, frames, peer_python)
        seconds, peak, values = run_ours(case, frames)
        tenfold_seconds, higher, _ = run_ours(case, 10 * frames)
        times.append((their_seconds, seconds, tenfold_seconds))
    theirs, ours, longer = zip(*times)
    print(
        f"{case}: upstream {spread(theirs, 3)} s, ours {spread(ours, 3)} s and {peak:.0f} MiB, "
        f"{ratio(theirs, ours, 1)} times as fast; results differ by {abs(values - expected).max():.0e}; "
        f"10 times the frames take {ratio(longer, ours, 1)} times the time and {higher / peak:.1f} times the memory"
    )
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--only", nargs="+", choices=["kitti", "voc", "waymo"], default=["kitti", "voc", "waymo"])
    parser.add_argument("--frames", type=int, default=200)
    options = parser.parse_args()
    for case in CASES:
        if case.startswith(tuple(options.only)):
            compare(case, options.frames, options.peer_python)


if __name__ == "__main__":
    run_upstream(*sys.argv[2:]) if sys.argv[1:2] == ["--upstream"] else main()
