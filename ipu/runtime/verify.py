"""Comparing a compiled model with the ONNX original, and finding the first tensor where they part."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
import onnxruntime

from ipu.builder.graph import Graph
from ipu.compiler import compile
from ipu.compiler.importer.inputs import Shapes, fed_inputs
from ipu.compiler.importer.model import Lowered, lower
from ipu.compiler.importer.reading import Original, Source, all_nodes, read_model
from ipu.compiler.importer.values import plain_dtype
from ipu.errors import DataError, Error
from ipu.ir import graph as ir
from ipu.ir.dtypes import FLOAT16, convert
from ipu.ir.record import record_of
from ipu.runtime.device import Device
from ipu.runtime.session import Session

__all__ = ["Comparison", "Verification", "verify"]

Arrays = Dict[str, np.ndarray]
TOLERANCES = {"float32": 1e-3, "float16": 2e-2}
_TRACED_BYTES = 2**29  # of tensors fetched by one run
_MASK_FILL = 1e30  # values this large stand for infinity, and say nothing of a tensor's scale
_SMALLEST_SCALE = 1e-6


class Comparison(NamedTuple):
    """One tensor of the original, against the compiled model's.

    `error` is `difference` as a share of the tensor's largest value. It is infinite if integers differ, or if one
    side is finite where the other is not. `overflow` is the value that float16 could not hold, if any.
    """

    tensor: str
    node: str
    op: str
    difference: float
    error: float
    overflow: float | None = None


@dataclass
class Verification:
    """`first` is the first tensor that overflows float16 or exceeds the tolerance, if the model fails."""

    outputs: list[Comparison]
    first: Comparison | None
    tolerance: float
    reference: str

    @property
    def ok(self) -> bool:
        return self.first is None


def verify(
    source: Source,
    feeds: Mapping[str, Any] | None = None,
    *,
    shapes: Shapes | None = None,
    device: str = "auto",
    tolerance: float | None = None,
    seed: int = 0,
    **options: Any,
) -> Verification:
    """Run an ONNX file or ModelProto as it is and as compiled. `options`, such as `precision`, go to `compile`.

    The arrays in `feeds` fix their inputs' shapes, and the other inputs are random. `tolerance` is a share of each
    tensor's largest value: by default 1e-3, or 2e-2 if anything is computed in float16.
    """
    original, given = read_model(source), {name: np.asarray(value) for name, value in (feeds or {}).items()}
    lowered = lower(original, {**{name: x.shape for name, x in given.items()}, **(shapes or {})})
    bundle = compile(lowered.require(), **options)
    model = bundle.subgraph().source
    if any(record_of(node).random for node in model.graph.walk()):
        raise Error(f"{lowered.source} draws random numbers, so two runs of it cannot be compared.")
    halved = any(value.info.dtype == FLOAT16 for value in model.graph.values())
    limit = TOLERANCES["float16" if halved else "float32"] if tolerance is None else tolerance
    inputs = _complete(original.proto, lowered, given, np.random.default_rng(seed))
    reference, run_original = _reference(original, lowered, inputs)

    def compare(expected: Arrays, actual: Arrays) -> Iterator[Comparison]:
        return (_compare(name, lowered, expected[name], actual[name]) for name in expected)

    def traced() -> Iterator[Comparison]:
        for names in _portions(lowered):
            yield from compare(run_original(list(names)), _run(model, names, inputs, chosen))

    with Device(device) as chosen:
        with Session(bundle, device=chosen) as session:
            outputs = list(compare(run_original(list(bundle.subgraph().fetches)), session.run(inputs)))
        failed = next((output for output in outputs if output.error > limit), None)
        # An overflow may leave the outputs right here, but not on an IPU, which can be set to saturate or give NaN.
        suspects = traced() if failed or halved else iter(())
        first = next((c for c in suspects if c.overflow is not None or (failed and c.error > limit)), failed)
    return Verification(outputs, first, limit, reference)


def _complete(original: onnx.ModelProto, lowered: Lowered, given: Arrays, rng: np.random.Generator) -> Arrays:
    """Every input, in the original's dtype."""
    inputs, placeholders = {}, lowered.graph.subgraphs["default"][1]
    for value in fed_inputs(original.graph):
        name, dtype = value.name, plain_dtype(value.type.tensor_type.elem_type)
        shape = placeholders[name].shape
        if name in given:
            if given[name].shape != shape:
                raise DataError(f"The input {name!r} has shape {list(given[name].shape)}, not the {list(shape)} given.")
            array = convert(given[name], dtype, f"The input {name!r}")
        elif "mask" in name.lower():
            array = np.ones(shape)
        elif dtype.kind == "f":
            array = rng.standard_normal(shape, np.float32)
        else:
            default = np.iinfo(dtype).max + 1 if dtype.itemsize == 1 and dtype.kind != "b" else 2
            array = rng.integers(0, min(_table_sizes(placeholders[name].ir), default=default), shape)
        inputs[name] = np.asarray(array).astype(dtype)
    return inputs


def _table_sizes(indices: ir.Value) -> Iterator[int]:
    """The lengths of the tables in which an integer input picks rows, such as a vocabulary."""
    derived = [indices]
    for value in derived:
        for node in value.uses:
            if (node.domain, node.op) == ("", "Gather") and node.inputs[1] is value:
                yield node.inputs[0].info.shape[node.attrs.get("axis", 0)]
            elif record_of(node).exact or record_of(node).result_type:
                derived += (x for x in node.outputs if x.info.dtype.kind in "iu" and x not in derived)


def _portions(lowered: Lowered) -> Iterator[dict[str, str]]:
    """The original's tensors in running order, each to its name in the import, as many at a time as memory allows."""
    portion, total = {}, 0
    for name, (tensor, _) in lowered.tensors.items():
        portion[name] = tensor.name
        total += tensor.info.nbytes
        if total > _TRACED_BYTES:
            yield portion
            portion, total = {}, 0
    if portion:
        yield portion


def _run(model: ir.Module, names: Mapping[str, str], inputs: Arrays, device: str | Device) -> Arrays:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of large streams, which only the trace has
        session = Session(Graph(model.copy()), dict(names), device=device)
    with session:
        return session.run({value.name: inputs[value.name] for value in model.graph.inputs})


def _reference(original: Original, lowered: Lowered, inputs: Arrays) -> tuple[str, Callable[[Sequence[str]], Arrays]]:
    """What stands for the original, and a function from tensors' names to their values in it."""
    standard = {"", "ai.onnx", *(function.domain for function in original.proto.functions)}
    if all(node.domain in standard for node in all_nodes(original.proto)):
        return "ONNX Runtime", functools.partial(_run_in_onnxruntime, original, inputs)
    tensors = {**{name: pair[0] for name, pair in lowered.tensors.items()}, **lowered.graph.subgraphs["default"][0]}

    def run(names: Sequence[str]) -> Arrays:
        return _run(lowered.graph.module, {name: tensors[name].name for name in names}, inputs, "sim")

    return "the simulator's run of the unconverted model, since ONNX Runtime lacks its custom ops", run


def _run_in_onnxruntime(source: Original, inputs: Arrays, names: Sequence[str]) -> Arrays:
    original, weights = source.proto, {name: weight.read() for name, weight in source.weights.items()}
    # Serialised messages merge when they are joined, which adds outputs without changing the caller's model.
    more = onnx.ModelProto(ir_version=min(original.ir_version, 10))
    present = {value.name for value in original.graph.output}
    more.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    if values:
        settings.add_external_initializers(list(weights), values)
    try:
        content = original.SerializeToString() + more.SerializeToString()
        session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(list(names), inputs)))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise Error(
            f"ONNX Runtime {onnxruntime.__version__} cannot run the original on this input: {error}\n"
            "If random input does not suit the model, give real input with --input."
        ) from None


def _compare(name: str, lowered: Lowered, expected: np.ndarray, actual: np.ndarray) -> Comparison:
    node = lowered.tensors[name][1] if name in lowered.tensors else None
    where = (name, node.name, node.op) if node else (name, "", "")
    if lowered.notes and actual.ndim == expected.ndim:  # leave out the rows that pad NonMaxSuppression's result
        padded_rightly = where[2] != "NonMaxSuppression" or (actual[len(expected) :] == -1).all()
        actual = actual[tuple(map(slice, expected.shape))] if padded_rightly else actual
    if actual.shape != expected.shape:
        return Comparison(*where, np.inf, np.inf)
    working: Any = np.float32 if expected.dtype.kind == "f" else np.float64
    wanted, got = np.ravel(expected).astype(working, copy=False), np.ravel(actual).astype(working, copy=False)
    sizes = np.abs(wanted)
    ordinary = sizes < _MASK_FILL
    with np.errstate(invalid="ignore", over="ignore"):
        alike = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        alike |= (sizes >= _MASK_FILL) & (got * np.sign(wanted) >= np.finfo(FLOAT16).max)
        gaps = np.where(alike, 0, np.abs(wanted - got))
    difference = float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))
    if expected.dtype.kind != "f":
        return Comparison(*where, difference, np.inf if difference else 0.0)
    error = difference / float(sizes.max(initial=_SMALLEST_SCALE, where=ordinary))
    lost = wanted[ordinary & np.isinf(got) & (sizes > np.finfo(FLOAT16).max)]
    return Comparison(*where, difference, error, float(lost[np.abs(lost).argmax()]) if lost.size else None)
