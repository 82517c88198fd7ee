"""Where each value of a bounded import came from, for the rules that look back."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ipu import builder as bF
from ipu.compiler.importer.reading import SourceNode

_VIEWS = ("Unsqueeze", "Squeeze", "Reshape", "Flatten")


class Origin(NamedTuple):
    node: SourceNode
    inputs: Sequence[Any]


class Origins:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self.notes: dict[tuple[str, Any], Any] = {}  # that one rule leaves for another, by topic and value
        self._origins: dict[int, Origin] = {}
        self._made: dict[Any, Any] = {}

    def record(self, value: Any, node: SourceNode, inputs: Sequence[Any]) -> None:
        if id(value) not in self._origins:
            self._origins[id(value)] = Origin(node, inputs)
            self.values.append(value)

    def of(self, value: Any) -> Origin | None:
        return self._origins.get(id(value))

    def source(self, value: Any) -> Any:
        """The first value that had these elements in this order."""
        while (origin := self.of(value)) and _is_view(origin):
            value = origin.inputs[0]
        return value

    def made_by(self, value: Any, *ops: str) -> Origin | None:
        origin = self.of(self.source(value))
        return origin if origin and origin.node.op in ops else None

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """In each graph, since a branch cannot read another's tensors."""
        key = (bF.get_builder().graph, key)
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _is_view(origin: Origin) -> bool:
    if origin.node.op == "Transpose":
        return sum(dim != 1 for dim in origin.inputs[0].shape) < 2
    return origin.node.op in _VIEWS
