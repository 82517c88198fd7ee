"""Reading ONNX of opset 11 or lower the way PopART does: fold the constants, then work out every shape."""

from __future__ import annotations

import ctypes
import functools
from contextlib import suppress
from typing import Mapping, Sequence

import numpy as np
import onnx

from ipu.builder.records.arithmetic import DividedByZero
from ipu.errors import DataError, ShapeError
from ipu.ir import serde
from ipu.ir.dtypes import FLOAT16, Info
from ipu.ir.graph import OPSET, UNKNOWN, Graph, Module, Node, Value
from ipu.ir.inference import evaluate, give_parameter_types, give_types
from ipu.ir.record import record_of
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import Absent, Box, Derived, InMemory, Weight, as_weight, spill

_DROPPED = ("broadcast", "consumed_inputs", "is_test", "output_sequence")  # attributes of older opsets
_MOVABLE_BYTES = 2**16


class Movable(Derived):
    """A weight whose memory can be given back, however many views of it there are."""

    def part(self, box: Box) -> np.ndarray:
        return self.source.part(box)


def read_model(source: onnx.ModelProto | bytes | str, shapes: Mapping[str, Info] | None = None) -> Module:
    """As in PopART, external data needs its length, and a relative location starts at the working directory."""
    open_file = functools.lru_cache(maxsize=None)(WeightsFile)

    def opener(tensor: onnx.TensorProto, location: str) -> WeightsFile:
        if not any(entry.key == "length" and int(entry.value) for entry in tensor.external_data):
            raise DataError(f"The externally stored tensor {tensor.name!r} needs a 'length' above 0")
        return open_file(location)

    module = serde.from_onnx(serde.parse(source), opener)
    for value in module.graph.inputs:
        value.info = (shapes or {}).get(value.name, value.info)
    for value in module.weights():
        if isinstance(value.weight, InMemory) and value.info.nbytes >= _MOVABLE_BYTES:
            value.weight = Movable(value.weight, value.info)
    return module


def release(weights: Sequence[Weight], *, needed_later: bool) -> None:
    """Free the memory of weights from `read_model`. Those that may be needed again go to a temporary file."""
    movable = [weight for weight in weights if isinstance(weight, Movable) and isinstance(weight.source, InMemory)]
    places = spill(movable) if needed_later and movable else [Absent(weight.info, "released") for weight in movable]
    for weight, place in zip(movable, places):
        weight.source = place
    if movable:
        with suppress(AttributeError):  # glibc would keep the freed copies, several times the weights
            ctypes.CDLL(None).malloc_trim(0)


def resolve(module: Module) -> Module:
    """Bring the module to opset 11, fold what PopART folds, and give every value its type, in place."""
    for value in module.graph.inputs:
        if value.info is UNKNOWN:
            raise ShapeError(f"The input {value.name!r} has no fixed shape. Give one with InputShapeInfo or --shape.")
    _resolve(module.graph, module.opset < OPSET)
    module.opset = OPSET
    return module


def _resolve(graph: Graph, is_old: bool) -> None:
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        try:
            kept = _resolve_node(node, is_old)
        except ShapeError as error:
            raise type(error)(error.problem, op=str(node), got=error.got) if error.op else error from None
        if kept:
            graph.nodes.append(node)
        else:
            graph.constants += node.outputs


def _resolve_node(node: Node, is_old: bool) -> bool:
    """False if it became a constant."""
    upgrade = record_of(node).upgrade
    if is_old and not node.domain:
        node.attrs = {key: value for key, value in node.attrs.items() if key not in _DROPPED}
    if upgrade and (is_old or node.domain):
        upgrade(node)
    result = _harmless_result(node) if record_of(node).folded else None
    if result is not None:
        node.discard()
        node.outputs[0].producer = None
        node.outputs[0].hold(result)
        return False
    fixed = record_of(node).constant_inputs
    wide = [x for index, x in enumerate(node.inputs) if index not in fixed and x and x.info.dtype.itemsize > 4]
    for value in wide if all(value.weight is not None for value in wide) else ():
        narrow(value)
    give_parameter_types(node)
    for body in node.bodies.values():
        _resolve(body, is_old)
        for value in (value for value in body.outputs if value.is_constant):
            narrow(value)
    give_types(node)
    return True


def _harmless_result(node: Node) -> Weight | None:
    """What may have overflowed float16, or divides by zero, is left for the engine, which says so when it runs."""
    try:
        result = evaluate(node)
    except DividedByZero:
        return None
    if result is None or result.dtype != FLOAT16 or record_of(node).exact:
        return result
    with np.errstate(over="ignore"):
        return None if any(np.isinf(part).any() for part in result.samples()) else result


def narrow(value: Value) -> None:
    """A 64-bit constant that is computed with becomes 32-bit. One that only sets a shape stays."""
    if value.info.dtype.itemsize > 4:
        value.hold(as_weight(value.weight.read(), what=f"the constant {value.name!r}"))
