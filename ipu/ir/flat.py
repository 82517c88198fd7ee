"""`graph.model` and `subgraph.model`: a module seen by name, as a flat list of nodes."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx

from ipu.ir.dtypes import Info
from ipu.ir.graph import UNKNOWN, Module, Value
from ipu.ir.serde import to_onnx


class FlatNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]
    domain: str
    name: str


class _Arrays(Mapping[str, np.ndarray]):
    """Reads a weight only when it is asked for."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._weights = {value.name: value.weight for value in values}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._weights[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


class Model:
    """For looking. Each property is worked out from `module` when it is read."""

    def __init__(self, module: Module) -> None:
        self.module, self.opset = module, module.opset

    @property
    def nodes(self) -> list[FlatNode]:
        nodes = self.module.graph.nodes
        return [FlatNode(n.op, _names(n.inputs), _names(n.outputs), n.attrs, n.domain, n.name) for n in nodes]

    @property
    def inputs(self) -> list[str]:
        return _names(self.module.graph.inputs)

    @property
    def outputs(self) -> list[str]:
        return _names(self.module.graph.outputs)

    @property
    def variables(self) -> Mapping[str, np.ndarray]:
        return _Arrays(self.module.variables)

    @property
    def constants(self) -> Mapping[str, np.ndarray]:
        return _Arrays(self.module.graph.own_constants())

    @property
    def info(self) -> dict[str, Info]:
        values = (*self.module.variables, *self.module.graph.values())
        return {value.name: value.info for value in values if value.info is not UNKNOWN}

    def to_onnx(self) -> onnx.ModelProto:
        return to_onnx(self.module)
