"""ONNX's node tests, published models, and the cost of importing BERT-base.

python benchmarks/importer.py nodes
python benchmarks/importer.py models FOLDER [NAME...]    # exports are kept in FOLDER and used again
python benchmarks/importer.py modules FOLDER [NAME...]   # imported from torch, without ONNX
python benchmarks/importer.py bert FOLDER
"""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from timing import in_turns, ratio, spread

import ipu
from ipu.cli.output import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import exports, onnx_cases, onnx_models

BERT = "google-bert/bert-base-uncased"
MODULES = ("distilbert/distilbert-base-uncased", "timm/resnet18.a1_in1k")
ROUNDS, WARM_UP = 21, 2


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


def time_ratio(bundle: ipu.Bundle, path: Path, feeds: dict[str, np.ndarray]) -> str:
    """The simulator's time over that of ONNX Runtime with all its optimisations, on the same threads."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin into the other's turn
    peer = onnxruntime.InferenceSession(str(path), options)
    # The simulator does not compute again what it has just been given.
    batches = [feeds, {name: np.roll(array, 1, -1) for name, array in feeds.items()}]
    with ipu.Session(bundle, device="sim") as session:
        names = bundle.subgraphs[bundle.main].model.inputs  # a module's are not those of its export
        ours = itertools.cycle([dict(zip(names, batch.values())) for batch in batches])
        theirs = itertools.cycle(batches)
        runs = {"ours": lambda: session.run(next(ours)), "theirs": lambda: peer.run(None, next(theirs))}
        in_turns(runs, WARM_UP)
        return ratio(*in_turns(runs, ROUNDS).values())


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
            taken = time_ratio(ipu.compile(path, shapes=shapes), path, feeds)
            rows.append([name, exporter, *(f"{gap:.1e}" for gap in gaps), taken])
    print_table(["model", "exporter", "difference alone", "over 4 IPUs", "time / ONNX Runtime's"], rows)


def modules(folder: str, *names: str) -> None:
    import torch

    rows = []
    for name in names or MODULES:
        feeds = exports.feeds_of(name)
        bundle = ipu.compile(exports.load_module(name), tuple(map(torch.from_numpy, feeds.values())))
        paths = [exports.export(name, exporter, folder) for exporter in exports.EXPORTERS]
        rows.append([name, *(time_ratio(bundle, path, feeds) for path in paths)])
    print_table(["module", *exports.EXPORTERS], rows, "Time / ONNX Runtime's on each exporter's file")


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
    measured: dict[str, list[tuple[float, int]]] = {"import and plan": [], "ONNX Runtime's load": []}
    for task in [*measured] * 3:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            measured[task].append(pool.apply(_measure, (task, path)))
    for task, rounds in measured.items():
        times, peaks = zip(*rounds)
        peak = np.median(peaks)
        rows.append([task, f"{spread(times, 1)} s", f"{peak / 2**20:,.0f} MiB", f"{peak / path.stat().st_size:.2f}"])
    print_table(["BERT-base", "time", "the process's peak memory", "times the weights"], rows)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or sys.exit(__doc__)
    {"nodes": nodes, "models": models, "modules": modules, "bert": bert}[command](*arguments)  # type: ignore[operator]
