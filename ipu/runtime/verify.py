"""Comparing a compiled model with the ONNX original."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np
import onnx

from ipu.compiler import compile
from ipu.compiler.importer.inputs import Shapes, fed_inputs
from ipu.compiler.importer.model import Lowered, lower
from ipu.compiler.importer.reading import Source, read_model
from ipu.compiler.importer.values import plain_dtype
from ipu.errors import DataError, Error
from ipu.ir import graph as ir
from ipu.ir.dtypes import convert
from ipu.ir.record import record_of
from ipu.runtime.comparison import Comparison, Verification, compare
from ipu.runtime.reference import Arrays, onnx_reference

__all__ = ["Comparison", "Verification", "verify"]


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
    tensor's largest value: by default 1e-3, or 2e-2 if anything is computed in float16. With
    `calibration`, the conversion aims at the same tolerance.
    """
    original, given = read_model(source), {name: np.asarray(value) for name, value in (feeds or {}).items()}
    lowered = lower(original, {**{name: x.shape for name, x in given.items()}, **(shapes or {})})
    if options.get("calibration") is not None:
        options["tolerance"] = tolerance
    bundle = compile(lowered.require(), **options)
    if any(record_of(node).random for node in bundle.subgraph().source.graph.walk()):
        raise Error(f"{lowered.source} draws random numbers, so two runs of it cannot be compared.")
    inputs = _complete(original.proto, lowered, given, np.random.default_rng(seed))
    return compare(lowered.graph, bundle, inputs, onnx_reference(original, lowered, inputs), device, tolerance)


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
