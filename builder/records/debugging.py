"""Ops that print a tensor or stop the program. They run even if nothing reads their results."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import numpy as np

from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import DETACH, same_shape, saves_nothing
from ipu.builder.records.simulation import Machine
from ipu.builder.tensor import Tensor, emit
from ipu.ir.dtypes import BOOL, Info
from ipu.ir.graph import GRAPHCORE, Node, Value
from ipu.ir.inference import require
from ipu.ir.record import Lacking, Method, define

_FORMAT: dict[str, Any] = {
    "summariseThreshold": 1000,
    "edgeItems": 3,
    "maxLineWidth": 75,
    "digits": 8,
    "floatFormat": 0,
}
_MARKS: dict[str, Any] = {"separator": " ", "openBracket": "[", "closeBracket": "]"}
_FAMILY: dict[str, Any] = {"range": ranges.unknown, "simulate": Lacking("it acts on the host"), "acts": True}


class Aborted(Exception):
    """The program has run an Abort."""


def _title(node: Node) -> str:
    return node.attrs.get("title") or node.inputs[0].name


def _print(node: Node, machine: Machine) -> Any:
    """To standard error, as Poplar does, but laid out by NumPy."""
    given = {**_FORMAT, **node.attrs}
    separator, opening, closing = (chr(given.get(key, ord(mark))) for key, mark in _MARKS.items())
    style = {1: "f", 2: "e"}.get(given["floatFormat"])

    def run(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        text = np.array2string(
            inputs[0],
            max_line_width=given["maxLineWidth"] or sys.maxsize,
            precision=given["digits"],
            separator=separator,
            formatter={"float_kind": f"{{:.{given['digits']}{style}}}".format} if style else None,
            threshold=given["summariseThreshold"] or sys.maxsize,
            edgeitems=given["edgeItems"],
        )
        print(f"{_title(node)}: {text.translate(str.maketrans('[]', opening + closing))}", file=sys.stderr)
        return inputs

    return run


def _print_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    title = f"{_title(node)}_gradient" if node.attrs.get("title") else f"Gradient___{y.name}"
    attrs = {**node.own_attrs, "title": title}
    return emit("PrintTensor", dy, domain=GRAPHCORE, **attrs) if node.attrs.get("print_gradient", 1) else dy


def _number_the_marks(given: dict[str, Any]) -> None:
    given.update({key: ord(given[key]) for key in _MARKS})


define(
    GRAPHCORE,
    "PrintTensor",
    shape=same_shape,
    gradient=_print_gradient,
    cost=costs.exchanging(),
    host=_print,
    saves=saves_nothing,
    methods={
        "printtensor": method(
            arrange=_number_the_marks, print_gradient=1, debugContext="", title="", **_FORMAT, **_MARKS
        )
    },
    **_FAMILY,
)


def _abort_shape(node: Node, *condition: Info) -> list[Info]:
    require(all(info.size == 1 for info in condition), "the condition must be one value")
    return [Info((), BOOL)]


def _abort(node: Node, machine: Machine) -> Any:
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if all(inputs):
            raise Aborted(f"{node} stopped the program")
        return [np.array(False)]

    return run


def _give_result(node: Node) -> None:
    """PopART's has none, and every node here is known by one."""
    if not node.outputs:
        node.outputs = [Value(f"{node.name or 'Abort'}:0")]
        node.outputs[0].producer = node


define(
    GRAPHCORE,
    "Abort",
    shape=_abort_shape,
    gradient=DETACH,
    cost=costs.view,
    host=_abort,
    upgrade=_give_result,
    methods={"abort": Method({"args": ()})},
    **_FAMILY,
)
