"""DETR on the simulator against transformers, on the same cores and input size, and over 4 simulated IPUs.

python benchmarks/detr.py [--images 2] [--rounds 7]
"""

from __future__ import annotations

import argparse
import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
from PIL import Image
from timing import in_turns, ratio, spread

import ipu
from ipu import builder as bF
from ipu.jobs.detector import DEFAULT_MODEL, Detector, load_architecture

HEIGHT, WIDTH = 800, 1088
# Prints when the device is first given a photograph, and stops there.
FIRST_IMAGE = """
import os, sys, time
from ipu.cli import main
from ipu.runtime.executable import Executable
Executable.run = Executable.run_one = lambda *_: (print(time.time(), flush=True), os._exit(0))
main(sys.argv[1:])
"""


def seconds_each(runs: dict[str, Callable[[list[Any]], Any]], items: list[Any], rounds: int) -> dict[str, list[float]]:
    """The time for an item, round by round, after one item to warm up."""
    for run in runs.values():
        run(items[:1])
    times = in_turns({name: functools.partial(run, items) for name, run in runs.items()}, rounds)
    return {name: [seconds / len(items) for seconds in values] for name, values in times.items()}


def command_line(photos: list[np.ndarray]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for index, size in enumerate([(800, 800), (1088, 800), (800, 1088), (1344, 800), (800, 1344)]):
            Image.fromarray(photos[0]).resize(size).save(Path(folder, f"{index}.jpg"))
        arguments = ["detect", folder, "--out", f"{folder}/out", "--device", "sim"]
        subprocess.run([sys.executable, "-m", "ipu", *arguments], check=True, capture_output=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        start = time.time()
        first = subprocess.run([sys.executable, "-c", FIRST_IMAGE, *arguments], check=True, capture_output=True)
    print(f"ipu detect: first image after {float(first.stdout) - start:.1f} s; {peak:.2f} GB with all five canvases")


def against_transformers(photos: list[np.ndarray], rounds: int) -> None:
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    processor = transformers.DetrImageProcessor()
    peer = transformers.DetrForObjectDetection.from_pretrained(DEFAULT_MODEL).eval()

    @torch.inference_mode()
    def theirs(batch: list[np.ndarray]) -> None:
        for photo in batch:
            processor.post_process_object_detection(peer(**processor(photo, return_tensors="pt")), threshold=0)

    with Detector(device="sim") as detector:
        times = seconds_each(
            {"ours": lambda batch: list(detector.stream(enumerate(batch))), "peer": theirs}, photos, rounds
        )
    ours, others = (spread([1 / seconds for seconds in times[name]]) for name in ("ours", "peer"))
    print(f"images/s: simulator {ours}, transformers {others}: {ratio(times['peer'], times['ours'])} times as many")


def pipelined(photos: list[np.ndarray], rounds: int) -> None:
    """The peer is the same graph, without its NMS node, on one IPU: a single ONNX Runtime session."""
    with bF.Graph() as graph:
        pixels, filled = (
            bF.placeholder("uint8", (1, HEIGHT, WIDTH, 3), "pixels"),
            bF.placeholder("int32", (1, 2), "filled"),
        )
        found = load_architecture(DEFAULT_MODEL).detect(pixels, filled)
    before_nms = next(node.inputs for node in graph.model.module.graph.nodes if node.op == "Nms")
    plain = ipu.Session(graph, [bF.Tensor(value, graph) for value in before_nms], device="sim")
    feeds = [{"pixels": photo[None], "filled": np.array([[HEIGHT, WIDTH]], np.int32)} for photo in photos]
    with plain, ipu.Session(graph, found, device="sim", ipus=4) as session:
        runs: dict[str, Callable[[list[Any]], Any]] = {
            "ours": lambda batch: list(session.stream(batch)),
            "peer": lambda batch: [plain.run(item) for item in batch],
        }
        times = seconds_each(runs, feeds, rounds)
    print(f"4 simulated IPUs take {ratio(times['ours'], times['peer'])} times one ONNX Runtime session's time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    samples = list(np.random.default_rng(0).integers(0, 256, (arguments.images, HEIGHT, WIDTH, 3), np.uint8))
    command_line(samples)
    against_transformers(samples, arguments.rounds)
    pipelined(samples, arguments.rounds)
