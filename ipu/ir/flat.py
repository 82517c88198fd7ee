"""`graph.model` and `subgraph.model`: a module seen by name, as a flat list of nodes."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx

from ipu.ir.dtypes import Info
from ipu.ir.graph import UNKNOWN, Module, Node, Value
from ipu.ir.names import ByName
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
        self._weights = ByName((value.name, value.weight) for value in values)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._weights[name].stored.read()

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


class _Nodes(Sequence[FlatNode]):
    """Its length costs nothing, so a program may ask after each op."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(_Nodes(self._nodes[index]))
        node = self._nodes[index]
        return FlatNode(node.op, _names(node.inputs), _names(node.outputs), node.attrs, node.domain, node.name)

    def __len__(self) -> int:
        return len(self._nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


class Model:
    """For looking. Each property is worked out from `module` when it is read."""

    def __init__(self, module: Module) -> None:
        self.module, self.opset = module, module.opset

    @property
    def nodes(self) -> Sequence[FlatNode]:
        return _Nodes(self.module.graph.nodes)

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
        return ByName((value.name, value.info) for value in values if value.info is not UNKNOWN)

    def to_onnx(self) -> onnx.ModelProto:
        return to_onnx(self.module)
