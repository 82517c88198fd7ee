"""PopART's rules for the settings that trade speed for memory. None of them changes a result here."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from ipu.builder.attributes import (
    PARTIALS,
    PROPORTION,
    RECOMPUTE,
    SERIAL_FACTOR,
    SERIAL_MODE,
    SERIAL_MODES,
    SERIAL_PRECISION,
)
from ipu.engine.errors import require
from ipu.ir.graph import Graph, Node
from ipu.ir.record import record_of
from ipu.sim.popart.options import RecomputationType, RecomputeType, SessionOptions

_PARTIALS = ("half", "float")  # in any letter case


def _problems(node: Node) -> Iterator[str]:
    record, attrs = record_of(node), node.attrs
    shares = np.ravel(attrs.get(PROPORTION, 0.5))
    if record.has_proportion and not (shares.dtype.kind == "f" and (shares >= 0).all()):  # builder.cpp is stricter
        yield f"its {PROPORTION} must be a float that is not negative, not {attrs[PROPORTION]!r}"
    if record.has_partials and any(str(x).lower() not in _PARTIALS for x in np.ravel(attrs.get(PARTIALS, "float"))):
        yield f"its partials type is {attrs[PARTIALS]!r}. Possible values are 'float' and 'half'"
    if record.serial and attrs.get(SERIAL_MODE, "none") != "none":  # op/matmul.cpp, transforms/serializematmuls.cpp
        a, b = (value.info.shape for value in node.inputs)
        sizes = dict(zip(SERIAL_MODES, ((1, *a)[-2], a[-1], b[-1] if len(b) > 1 else 1)))
        mode, factor = attrs[SERIAL_MODE], attrs.get(SERIAL_FACTOR, 0)
        if mode not in sizes or not {SERIAL_FACTOR, SERIAL_PRECISION} <= attrs.keys():
            yield f"its serialisation needs one of the modes {SERIAL_MODES}, a factor and a precision"
        elif factor > 0 and sizes[mode] % factor:
            yield f"its {mode}, {sizes[mode]}, must be divisible by factor {factor}"


def check_attributes(graph: Graph, options: SessionOptions) -> None:
    tuned = (node for node in graph.walk() if node.attrs)
    problems = [f"{node}: {problem}" for node in tuned for problem in _problems(node)]
    require(not problems, "\n".join(problems))
    for name, given in (
        ("partialsTypeMatMuls", options.partialsTypeMatMuls),
        ("convolutionOptions", options.convolutionOptions.get("partialsType")),
    ):
        require(
            not given or str(given).lower() in _PARTIALS,
            f"{name} has the partials type {given!r}. Possible values are 'float' and 'half'",
        )


def check_recomputation(graph: Graph, options: SessionOptions) -> None:
    """In training (ir.cpp, recompute.cpp)."""
    kind = options.autoRecomputation
    by_hand = any(node.attrs.get(RECOMPUTE) == RecomputeType.Recompute.value for node in graph.nodes)
    require(
        kind == RecomputationType.NoRecompute or not by_hand,
        "A mixture of auto and manual recomputation is not supported",
    )
    require(
        kind != RecomputationType.Pipeline or options.enablePipelining,
        "RecomputationType.Pipeline needs enablePipelining",
    )
