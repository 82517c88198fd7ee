"""The figures of docs/importing.md: ONNX's node tests, published models, and the cost of importing BERT-base.

python benchmarks/importer.py nodes
python benchmarks/importer.py models FOLDER [NAME...]    # exports are kept in FOLDER and used again
python benchmarks/importer.py bert FOLDER
"""

from __future__ import annotations

import collections
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
import onnx
import onnxruntime

import ipu
from ipu.cli.output import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import exports, onnx_cases, onnx_models

BERT = "google-bert/bert-base-uncased"


def nodes() -> None:
    counts: dict[tuple[str, str], collections.Counter] = collections.defaultdict(collections.Counter)
    for case in onnx_cases.all_cases():
        dtypes = "float32, float16, int32, int64, bool" if case.dtypes <= onnx_cases.MAIN_DTYPES else "other"
        outcome = "pass"
        try:
            case.check()
        except ipu.Error:
            outcome = "refused"
        except AssertionError:
            outcome = "wrong"
        counts[dtypes, "function body" if "_expanded" in case.name else "op"][outcome] += 1
    rows = [[*key, n["pass"], n["refused"], n["wrong"]] for key, n in sorted(counts.items())]
    print_table(["dtypes", "written as", "pass", "refused", "wrong"], rows, f"onnx {onnx.__version__}")


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_ratio(path: Path, feeds: dict[str, np.ndarray], shapes: dict[str, Any]) -> float:
    """The simulator's best time over ONNX Runtime's, with the same threads, taking turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin into the other's turn
    peer, times = onnxruntime.InferenceSession(str(path), options), []
    with ipu.Session(ipu.compile(path, shapes=shapes), device="sim") as session:
        for turn in range(8):
            fresh = {name: np.roll(array, turn, -1) for name, array in feeds.items()}
            times.append((seconds(session.run, fresh), seconds(peer.run, None, fresh)))
    ours, theirs = np.min(times, 0)
    return ours / theirs


def models(folder: str, *names: str) -> None:
    rows = []
    for name in names or [*(name for name in exports.MODELS if name != BERT), exports.MINILM]:
        feeds = exports.feeds_of(name)
        shapes = {key: array.shape for key, array in feeds.items()}
        for exporter in ["published file"] if name == exports.MINILM else exports.EXPORTERS:
            path = exports.export(name, exporter, folder)
            expected = onnx_models.run_original(path, feeds) if name == exports.MINILM else exports.run_in_torch(name)
            results = (onnx_models.run_imported(path, feeds, shapes=shapes, ipus=ipus) for ipus in (None, 4))
            gaps = [max(np.abs(result[key] - expected[key]).max() for key in expected) for result in results]
            rows.append([name, exporter, *(f"{gap:.1e}" for gap in gaps), f"{time_ratio(path, feeds, shapes):.2f}"])
    print_table(["model", "exporter", "difference alone", "over 4 IPUs", "time / ONNX Runtime's"], rows)


def _peak_bytes() -> int:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        * 1024
    )


def _measure(task: str, path: Path) -> tuple[float, int]:
    """Runs in a process of its own, so that the peak is this task's."""
    start = time.perf_counter()
    if task == "import and plan":
        assert ipu.compile(path, ipus=4).plan.fits
    else:
        onnxruntime.InferenceSession(str(path))
    return time.perf_counter() - start, _peak_bytes()


def bert(folder: str) -> None:
    path, rows = exports.export(BERT, "torchscript", folder), []
    for task in ("import and plan", "ONNX Runtime's load"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            taken, peak = pool.apply(_measure, (task, path))
        rows.append([task, f"{taken:.1f} s", f"{peak / 2**20:,.0f} MiB", f"{peak / path.stat().st_size:.2f}"])
    print_table(["BERT-base", "time", "the process's peak memory", "times the weights"], rows)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or sys.exit(__doc__)
    {"nodes": nodes, "models": models, "bert": bert}[command](*arguments)  # type: ignore[operator]
