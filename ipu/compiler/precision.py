"""Converting a float32 model to float16. Its inputs and outputs keep their names and dtypes."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import AbstractSet, Sequence

import numpy as np

from ipu.builder.ir import IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.compiler.placement import fresh_name
from ipu.compiler.ranges import float32_nodes, float_inputs
from ipu.compiler.stages import stage_of
from ipu.compiler.training import Training
from ipu.compiler.workload import tied_variables
from ipu.errors import CompileError
from ipu.ir.dtypes import FLOAT16, FLOAT32, onnx_code


def to_float16(models: Sequence[Model], keep: Sequence[str], training: Training | None) -> list[Model]:
    """Convert the subgraphs of one model, which go on sharing their weights."""
    forced: set[Node] = set()
    for pattern in [keep] if isinstance(keep, str) else keep:
        found = {node for model in models for node in model.nodes if _matches(node, pattern)}
        if not found:
            raise CompileError(f"keep_float32: no node is named {pattern!r} or lies in a scope of that name.")
        forced |= found
    halves: dict[int, np.ndarray] = {}
    converted = []
    for model in models:
        updating = {node for node in model.nodes if node.op == "BatchNormalization" and len(node.outputs) > 1}
        results = {*model.outputs, *([training.loss] if training else [])}
        kept = float32_nodes(model, forced | updating)
        # Small updates would be lost in a float16 weight, so one that changes is kept and cast as it is read.
        rewriter = _Rewriter(_without_scalars(model, kept), results, tied_variables(model, training), halves)
        converted.append(rewriter.convert(kept))
    return converted


def _matches(node: Node, pattern: str) -> bool:
    scope = pattern.strip("/")  # the importer drops the slash that exporters begin a name with
    globs = (scope, f"{scope}[./]*")
    return pattern in (node.name, *node.outputs) or any(fnmatchcase(node.name, glob) for glob in globs)


def _without_scalars(model: Model, kept: set[Node]) -> Model:
    """PopART reads Clip's limits and Pad's value as float32, while ONNX wants them in the type of the data.

    So in float16 a Clip becomes Max and Min, and a Pad loses a value of 0. Any other Pad is added to `kept`.
    """
    model = replace(model, info=dict(model.info))
    nodes = []
    for node in model.nodes:
        if (
            node in kept
            or node.domain
            or node.op not in ("Clip", "Pad")
            or not any(node.inputs[1 + (node.op == "Pad") :])
        ):
            nodes.append(node)
        elif node.op == "Clip":
            x, (y,) = node.inputs[0], node.outputs
            steps = [(op, limit) for op, limit in zip(("Max", "Min"), node.inputs[1:]) if limit]
            for op, limit in steps:
                result, name = (
                    (y, node.name) if op == steps[-1][0] else (fresh_name(f"{y}/Max", model.info), f"{node.name}:Max")
                )
                model.info[result] = model.info[y]
                nodes.append(Node(op, [x, limit], [result], node.settings, name=name))
                x = result
        elif np.any(model.constants.get(node.inputs[2], True)):
            nodes.append(node)
            kept.add(node)
        else:
            nodes.append(replace(node, inputs=node.inputs[:2]))
    return replace(model, nodes=nodes).prune(model.outputs, (name for node in nodes for name in node.outputs if name))


class _Rewriter:
    def __init__(
        self, source: Model, results: AbstractSet[str], changing: AbstractSet[str], halves: dict[int, np.ndarray]
    ) -> None:
        self.source, self.results, self.changing, self.halves = source, results, changing, halves
        self.model = replace(
            source, nodes=[], variables=dict(source.variables), constants=dict(source.constants), info=dict(source.info)
        )
        self.made: dict[str, str] = {}  # a result, to the float16 tensor that it is cast from
        self.casts: dict[tuple[str, int | None], str] = {}

    def convert(self, kept: AbstractSet[Node]) -> Model:
        source, model = self.source, self.model
        needed = set(self.changing)  # in float32
        for node in source.nodes:
            needed.update(node.inputs if node in kept else set(node.inputs) - set(float_inputs(node, source)))
        for table in (model.variables, model.constants):
            for name, array in table.items():
                if array.dtype == FLOAT32 and name not in needed:
                    table[name] = self._halve(array)
                    model.info[name] = model.info[name]._replace(dtype=FLOAT16)
        for node in source.nodes:
            self._add(node, FLOAT32 if node in kept else FLOAT16)
        return model

    def _halve(self, array: np.ndarray) -> np.ndarray:
        if id(array) not in self.halves:
            self.halves[id(array)] = array.astype(FLOAT16)
        return self.halves[id(array)]

    def _add(self, node: Node, dtype: np.dtype) -> None:
        info = self.source.info
        typed = {name for name in float_inputs(node, self.source) if info[name].dtype == FLOAT32}
        inputs = [self._read(name, dtype, node) if name in typed else name for name in node.inputs]
        attrs = dict(node.attrs)
        halved = [name for name in node.outputs if name and dtype == FLOAT16 and info[name].dtype == FLOAT32]
        for name in halved:
            if name in self.results:
                self.made[name] = self._declare(name, FLOAT16)
            else:
                self.model.info[name] = info[name]._replace(dtype=FLOAT16)
        if halved and node.op == "Cast":
            attrs["to"] = onnx_code(FLOAT16)
        outputs = [self.made.get(name, name) for name in node.outputs]
        self.model.nodes.append(replace(node, inputs=inputs, outputs=outputs, attrs=attrs))
        for name in filter(self.made.__contains__, halved):
            self._cast(self.made[name], name, node)

    def _read(self, name: str, dtype: np.dtype, reader: Node) -> str:
        if self.model.info[name].dtype == dtype:
            return name
        if name in self.made:
            return self.made[name]
        key = (name, stage_of(reader))
        if key not in self.casts:
            self.casts[key] = self._declare(name, dtype)
            if name in self.source.constants:
                self.model.constants[self.casts[key]] = self._halve(self.source.constants[name])
            else:
                self._cast(name, self.casts[key], reader)
        return self.casts[key]

    def _declare(self, name: str, dtype: np.dtype) -> str:
        twin = fresh_name(f"{name}/{dtype}", self.model.info)
        self.model.info[twin] = self.model.info[name]._replace(dtype=dtype)
        return twin

    def _cast(self, source: str, target: str, beside: Node) -> None:
        attrs = {key: beside.attrs[key] for key in (IPU_NUMBER, PIPELINE_STAGE) if key in beside.attrs}
        attrs["to"] = onnx_code(self.model.info[target].dtype)
        name = f"{beside.name}:Cast{len(self.model.nodes)}"  # unique, and in the same layer
        self.model.nodes.append(Node("Cast", [source], [target], attrs, name=name))
