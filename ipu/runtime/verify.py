"""Comparing a compiled model with its original."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from ipu.compiler import compile
from ipu.compiler.importer.inputs import Shapes, constant_inputs, fed_inputs
from ipu.compiler.importer.model import Lowered, bounds_of, lower
from ipu.compiler.importer.pytorch import call_of, is_torch, lower_torch
from ipu.compiler.importer.reading import Source, read_model
from ipu.compiler.importer.values import plain_dtype
from ipu.errors import DataError, Error
from ipu.ir import graph as ir
from ipu.ir.dtypes import convert
from ipu.ir.record import record_of
from ipu.runtime.comparison import Comparison, Verification, compare
from ipu.runtime.reference import Arrays, Reference, onnx_reference, torch_reference

__all__ = ["Comparison", "Verification", "verify"]


def verify(
    source: Any,
    feeds: Any = None,
    *,
    shapes: Shapes | None = None,
    device: str = "auto",
    tolerance: float | None = None,
    seed: int = 0,
    constants: Mapping[str, Any] | None = None,
    check: bool = True,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
    **options: Any,
) -> Verification:
    """Run an ONNX or a torch model as it is and as compiled. `options`, such as `precision`, go to `compile`.

    The arrays in `feeds` fix their inputs' shapes, and the other inputs are random. For a torch module, `feeds` may
    be any example inputs. `tolerance` is a share of each tensor's largest value: by default 1e-3, or 2e-2 if anything
    is computed in float16. With `calibration`, the conversion aims at the same tolerance.
    """
    rng, bounds = np.random.default_rng(seed), bounds_of(bounded, bounds)
    if is_torch(source):
        lowered, inputs, reference = _from_torch(source, feeds, shapes or {}, constants, check, bounds, rng)
    else:
        lowered, inputs, reference = _from_onnx(source, feeds or {}, shapes or {}, constants or {}, bounds, rng)
    if options.get("calibration") is not None:
        options["tolerance"] = tolerance
    bundle = compile(lowered.graph, **options)
    if any(record_of(node).random for node in bundle.subgraph().source.graph.walk()):
        raise Error(f"{lowered.source} draws random numbers, so two runs of it cannot be compared.")
    return compare(lowered.graph, bundle, inputs, reference, device, tolerance)


def _from_onnx(
    source: Source,
    feeds: Mapping[str, Any],
    shapes: Shapes,
    constants: Mapping[str, Any],
    bounds: Mapping[str, int] | None,
    rng: np.random.Generator,
) -> tuple[Lowered, Arrays, Reference]:
    original, given = read_model(source), {name: np.asarray(value) for name, value in feeds.items()}
    lowered = lower(original, {**{name: x.shape for name, x in given.items()}, **shapes}, constants, bounds=bounds)
    fed, graph = lowered.require().subgraphs["default"][1], original.proto.graph
    dtypes = {x.name: plain_dtype(x.type.tensor_type.elem_type) for x in fed_inputs(graph) if x.name in fed}
    inputs = _complete(dtypes, lowered, given, rng)
    fixed = {name: np.array(array) for name, array in constant_inputs(graph, constants).items()}
    return lowered, inputs, onnx_reference(original, lowered, {**inputs, **fixed})


def _from_torch(
    source: Any,
    feeds: Any,
    shapes: Shapes,
    constants: Mapping[str, Any] | None,
    check: bool,
    bounds: Mapping[str, int] | None,
    rng: np.random.Generator,
) -> tuple[Lowered, Arrays, Reference]:
    """An example that came with the source is used, unless it is one value throughout."""
    by_name = feeds is None or (isinstance(feeds, Mapping) and all(isinstance(x, np.ndarray) for x in feeds.values()))
    call = call_of(source, None if by_name else feeds, constants, {**shapes, **((by_name and feeds) or {})}, bounds)
    lowered = lower_torch(call, check=check)
    lowered.require()
    examples = call.arrays()
    chosen = (feeds or {}) if by_name else examples
    given = {name: x for name, x in examples.items() if name in chosen or np.unique(x).size > 1}
    inputs = _complete({name: x.dtype for name, x in examples.items()}, lowered, given, rng)
    return lowered, inputs, torch_reference(call, inputs)


def _complete(dtypes: Mapping[str, np.dtype], lowered: Lowered, given: Arrays, rng: np.random.Generator) -> Arrays:
    """Every input, in the original's dtype."""
    inputs, placeholders = {}, lowered.graph.subgraphs["default"][1]
    for name, dtype in dtypes.items():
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
