"""Models too large for memory, long loops, and the cost of a call. It needs 8 GB of disk and 12 GB of memory.

python benchmarks/core.py [large_onnx] [llama] [long_loop] [small_call] [shared_weights]
"""

from __future__ import annotations

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from timing import in_turns, ratio, spread

import ipu
from ipu import builder as bF
from ipu.compiler import PlanError

WIDTH, LAYERS = 4096, 40  # 2.5 GiB of float32
ROUNDS = 3


def _mib(field: str) -> float:
    """Resident memory, with mapped pages: VmRSS now, VmHWM at the peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measured(function: Callable[..., Any], *arguments: Any) -> tuple[float, float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, _mib("VmHWM"), result


def alone(function: Callable[..., Any], *arguments: Any) -> tuple[float, float, Any]:
    """The seconds, the peak resident MiB and the result of a call in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def _write_model(folder: Path) -> np.ndarray:
    """A chain of dense layers, stored as torch stores them. Returns its result for ones, by NumPy."""
    rng, x = np.random.default_rng(0), np.ones((1, WIDTH), np.float32)
    nodes, weights = [], []
    with (folder / "model.data").open("wb") as file:
        for index in range(LAYERS):
            array = rng.standard_normal((WIDTH, WIDTH), np.float32) * np.float32((2 / WIDTH) ** 0.5)
            weight = onnx.TensorProto(name=f"w{index}", dims=array.shape, data_type=1, data_location=1)
            for key, value in {"location": "model.data", "offset": file.tell(), "length": array.nbytes}.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(array.data)
            weights.append(weight)
            nodes.append(helper.make_node("Gemm", [f"x{index}", weight.name], [f"h{index}"], transB=1))
            nodes.append(helper.make_node("Relu", [f"h{index}"], [f"x{index + 1}"]))
            x = np.maximum(x @ array.T, 0)
    ends = ([helper.make_tensor_value_info(f"x{index}", 1, x.shape)] for index in (0, LAYERS))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    return x


def _compile(folder: Path, precision: str) -> None:
    ipu.compile(folder / "model.onnx", ipus="auto", precision=precision).save(folder / "bundle")


def _copy_with_onnx(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as copy:
        onnx.save(onnx.load(folder / "model.onnx"), Path(copy, "model.onnx"), save_as_external_data=True)


def _run_bundle(folder: Path) -> np.ndarray:
    with ipu.Session(ipu.load(folder / "bundle"), device="sim") as session:
        return session.run({"x0": np.ones((1, WIDTH), np.float32)})[f"x{LAYERS}"]


def large_onnx() -> None:
    """The peer is onnx's own load and save of the same files."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = _write_model(folder)
        for precision in ("float16", "float32"):
            rounds = [(alone(_compile, folder, precision), alone(_copy_with_onnx, folder)) for _ in range(ROUNDS)]
            (seconds, peaks, _), (peer_seconds, peer_peaks, _) = (zip(*side) for side in zip(*rounds))
            print(f"2.5 GiB of ONNX, compiled to {precision} and saved:")
            print(f"  {spread(peaks, 0)} MiB at the peak, {ratio(peaks, peer_peaks)} times onnx's load and save")
            print(f"  {spread(seconds, 1)} s, {ratio(seconds, peer_seconds)} times", flush=True)
        _, peak, result = alone(_run_bundle, folder)
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"  the bundle runs in {peak:.0f} MiB, within {error:.0e} of NumPy")


def _llama_70b(length: int = 2048) -> tuple[bF.Graph, bF.Tensor]:
    width, hidden, heads, shared_heads, head, vocabulary = 8192, 28672, 64, 8, 128, 32000

    def weight(*shape: int) -> bF.Tensor:
        return bF.variable(shape=shape, dtype="float16")

    def project(x: bF.Tensor, count: int, rotate: bool = True) -> bF.Tensor:
        x = (x @ weight(width, count * head)).reshape(1, length, count, head).transpose(0, 2, 1, 3)
        if rotate:
            x = x * cos + bF.concat([-x[..., head // 2 :], x[..., : head // 2]], -1) * sin
        return bF.broadcast_to(x[:, :, None], (1, count, heads // count, length, head)).reshape(1, heads, length, head)

    with bF.Graph() as graph:
        cos, sin = weight(length, head), weight(length, head)
        x = bF.embedding(weight(vocabulary, width), bF.placeholder("int32", [1, length]))
        for index in range(80):
            with bF.layer(f"layers.{index}"):
                h = bF.rms_norm(x, weight(width))
                h = bF.attention(project(h, heads), project(h, shared_heads), project(h, shared_heads, False))
                x = x + h.transpose(0, 2, 1, 3).reshape(1, length, width) @ weight(width, width)
                h = bF.rms_norm(x, weight(width))
                x = x + (bF.silu(h @ weight(width, hidden)) * (h @ weight(width, hidden))) @ weight(hidden, width)
        return graph, bF.rms_norm(x, weight(width)) @ weight(width, vocabulary)


def _plan_llama() -> str:
    try:
        return str(ipu.compile(*_llama_70b(), ipus="auto").plan)
    except PlanError as error:
        return str(error)


def llama() -> None:
    seconds, peaks, answers = zip(*(alone(_plan_llama) for _ in range(ROUNDS)))
    print(f"A 70B Llama's shapes, built and planned: {spread(seconds)} s, {spread(peaks, 0)} MiB\n  {answers[0]}")


def long_loop() -> None:
    with bF.Graph() as graph:
        start = {"count": bF.placeholder("int32", [], "start"), "x": bF.ones([4])}
        end = bF.while_loop(
            lambda state: state["count"] < 100_000,
            lambda state: {"count": state["count"] + 1, "x": bF.cos(state["x"])},
            start,
            max_iterations=100_000,
        )
    with ipu.Session(graph, end, device="sim") as session:
        assert session.run({"start": 0})["count"] == 100_000
        print(f"A loop of 100,000 iterations: {session.onnx.ByteSize():,} bytes of ONNX")


def small_call(calls: int = 5000) -> None:
    """The peer is ONNX Runtime's `run`, on the same ONNX."""
    with bF.Graph() as graph:
        y = bF.relu(bF.placeholder("float32", [1, 8], "x") @ bF.variable(np.eye(8, 4)) + 1)
    feeds = {"x": np.ones((1, 8), np.float32)}
    with ipu.Session(graph, {"y": y}, device="sim") as session:
        model = session.onnx
        model.ir_version = 7
        del model.graph.input[1:]  # so that it may treat the weight as a constant
        peer = onnxruntime.InferenceSession(model.SerializeToString())
        runs = {
            "ours": lambda: [session.run(feeds) for _ in range(calls)],
            "peer": lambda: [peer.run(None, feeds) for _ in range(calls)],
        }
        times = in_turns(runs, 15)
    each = spread([seconds / calls * 1e6 for seconds in times["ours"]], 1)
    print(f"Session.run on three nodes: {each} µs, {ratio(times['ours'], times['peer'])} times ONNX Runtime's")


def _run_lengths(lengths: list[int]) -> float:
    rng = np.random.default_rng(0)
    with bF.Graph() as graph:
        weights = [bF.variable(rng.random((2048, 2048), np.float32)) for _ in range(32)]
        for length in lengths:
            h = bF.placeholder("float32", [length, 2048], f"x{length}")
            for weight in weights:
                h = bF.tanh(h @ weight)
            graph.add_subgraph(str(length), h)
    with ipu.Session(graph, subgraph=list(map(str, lengths)), device="sim") as session:
        for length in lengths:
            session.run({f"x{length}": np.ones((length, 2048))}, subgraph=str(length))
        return _mib("VmRSS")


def shared_weights() -> None:
    rounds = [[alone(_run_lengths, lengths)[2] for lengths in ([1, 2, 4, 8, 16, 32], [32])] for _ in range(ROUNDS)]
    six, one = zip(*rounds)
    print(f"Six entry points over 512 MiB of weights hold {spread(six, 0)} MiB, {ratio(six, one)} times what one does")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (large_onnx, llama, long_loop, small_call, shared_weights)}
    for chosen in sys.argv[1:] or benchmarks:
        benchmarks[chosen]()
