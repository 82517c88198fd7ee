"""Values, nodes, graphs and modules.

A value knows its type, its producer and its uses. Names are for people and for ONNX: two values may share one
until a model is written.
"""

from __future__ import annotations

from typing import Any, Callable, Container, Dict, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu.ir.dtypes import Info
from ipu.ir.weights import InMemory, Weight

OPSET = 11
GRAPHCORE = "ai.graphcore"
# Node attributes that place an op (popart: willow/include/popart/names.hpp).
IPU_NUMBER = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
UNKNOWN = Info((), np.dtype(object))  # the type of a value whose shape has not been worked out


class Value:
    """A tensor: an input, a variable, a constant, or a node's result. One without a name is left out, and is false.

    Attributes:
        weight: the contents of a constant, or what a variable starts as.
        uses: the nodes that take it as an input, in whichever graph.
        role, origin: why the compiler added it, and the value that it belongs to.
    """

    __slots__ = ("info", "is_variable", "name", "origin", "producer", "role", "uses", "weight")

    def __init__(
        self, name: str, info: Info = UNKNOWN, weight: Any = None, is_variable: bool = False, role: str = ""
    ) -> None:
        self.name, self.info, self.weight, self.is_variable, self.role = name, info, weight, is_variable, role
        self.producer: Node | None = None
        self.origin: Value | None = None
        self.uses: dict[Node, None] = {}

    @classmethod
    def holding(cls, name: str, contents: Weight | np.ndarray, is_variable: bool = False) -> Value:
        """A constant or a variable."""
        weight = contents if isinstance(contents, Weight) else InMemory(contents)
        return cls(name, weight.info, weight, is_variable)

    def __bool__(self) -> bool:
        return bool(self.name)

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {'?' if self.info is UNKNOWN else self.info})"

    @property
    def is_constant(self) -> bool:
        return self.weight is not None and not self.is_variable

    @property
    def is_float(self) -> bool:
        return self.info.dtype.kind == "f"

    @property
    def is_part(self) -> bool:
        """Whether it is a slice of its origin, which the compiler has split."""
        return self.origin is not None and not self.role and self.origin.info != self.info

    def twin(self, suffix: str = "") -> Value:
        """A new value of the same type and contents, which nothing makes or uses yet."""
        return Value(self.name + suffix, self.info, self.weight, self.is_variable, self.role)

    def hold(self, weight: Weight) -> None:
        self.weight, self.info = weight, weight.info


class Node:
    """One op. `bodies` are its nested graphs, which may read the values of the graphs around them."""

    __slots__ = ("_inputs", "attrs", "bodies", "domain", "name", "op", "outputs")

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        attrs: Mapping[str, Any] | None = None,
        domain: str = "",
        name: str = "",
        bodies: Mapping[str, Graph] | None = None,
    ) -> None:
        self.op, self.domain, self.name = op, domain, name
        self.attrs, self.bodies = dict(attrs or ()), dict(bodies or ())
        self._inputs, self.outputs = tuple(inputs), list(outputs)
        for value in self._inputs:
            value.uses[self] = None
        for value in self.outputs:
            value.producer = self

    def __str__(self) -> str:
        return f"{self.op} node {self.label!r}"

    __repr__ = __str__

    @property
    def label(self) -> str:
        return self.name or self.outputs[0].name

    @property
    def inputs(self) -> Sequence[Value]:
        return self._inputs

    @inputs.setter
    def inputs(self, values: Sequence[Value]) -> None:
        for value in self._inputs:
            value.uses.pop(self, None)
        self._inputs = tuple(values)
        for value in self._inputs:
            value.uses[self] = None

    @property
    def reads(self) -> Sequence[Value]:
        """Its inputs, and then what its bodies take from outside."""
        if not self.bodies:
            return self._inputs
        return (*self._inputs, *dict.fromkeys(value for body in self.bodies.values() for value in body.captured()))

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes that tell PopART where and how to run the op, such as its IPU."""
        return {key: value for key, value in self.attrs.items() if key.startswith("__")}

    @property
    def own_attrs(self) -> dict[str, Any]:
        """The attributes that decide the op's result."""
        return {key: value for key, value in self.attrs.items() if not key.startswith("__")}

    @property
    def place(self) -> dict[str, int]:
        """The attributes that give its IPU and its stage."""
        return {key: self.attrs[key] for key in (IPU_NUMBER, PIPELINE_STAGE) if key in self.attrs}

    def walk(self) -> Iterator[Node]:
        """Itself, and every node nested in it."""
        yield self
        for body in self.bodies.values():
            yield from body.walk()

    def substitute(self, others: Mapping[Value, Value]) -> None:
        """Read other values in place of some, in its bodies too."""
        if not others.keys().isdisjoint(self._inputs):
            self.inputs = [others.get(value, value) for value in self._inputs]
        for body in self.bodies.values():
            body.substitute(others)

    def discard(self) -> None:
        """Stop using anything. Call it on a node that leaves its graph."""
        for node in self.walk():
            node.inputs = ()


class Graph:
    """Nodes in running order.

    Attributes:
        effects: results that must be computed though they are not outputs, such as a variable's update.
        constants: those to keep though nothing may use them. Any other belongs to the graphs that use it.
    """

    def __init__(
        self,
        name: str = "main",
        inputs: Iterable[Value] = (),
        nodes: Iterable[Node] = (),
        outputs: Iterable[Value] = (),
        effects: Iterable[Value] = (),
    ) -> None:
        self.name, self.inputs, self.nodes = name, list(inputs), list(nodes)
        self.outputs, self.effects = list(outputs), list(effects)
        self.constants: list[Value] = []

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones too."""
        for node in self.nodes:
            if node.bodies:
                yield from node.walk()
            else:
                yield node

    def graphs(self) -> Iterator[Graph]:
        """Itself and every graph nested in it, each after those that it holds."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.graphs()
        yield self

    def values(self) -> list[Value]:
        """Every value that it or a nested graph has or reads."""
        found = [value for graph in self.graphs() for value in (*graph.inputs, *graph.constants, *graph.outputs)]
        found += (value for node in self.walk() for value in (*node.inputs, *node.outputs))
        return [value for value in dict.fromkeys(found) if value.name]

    def find(self, name: str) -> Value | None:
        """The result that a user means by `name`."""
        return next((value for node in reversed(self.nodes) for value in node.outputs if value.name == name), None)

    def own_constants(self) -> list[Value]:
        """The constants that it lists, and those that its own nodes and outputs use."""
        used = (value for node in self.nodes for value in node.inputs)
        return [value for value in dict.fromkeys((*self.constants, *used, *self.outputs)) if value.is_constant]

    def captured(self) -> list[Value]:
        """What it reads from outside, constants aside."""
        inside = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = dict.fromkeys((*(value for node in self.nodes for value in node.reads), *self.outputs))
        return [value for value in read if value not in inside and value.name and not value.is_constant]

    def needed(self, results: Iterable[Value]) -> list[Node]:
        """The nodes that compute `results`, in order."""
        wanted, nodes = set(results), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.reads)
        return nodes[::-1]

    def prune(self) -> None:
        """Drop the nodes that neither the outputs nor the effects need."""
        needed = self.needed((*self.outputs, *self.effects))
        for node in set(self.nodes).difference(needed):
            node.discard()
        self.nodes, self.constants = needed, []
        for node in needed:
            for body in node.bodies.values():
                body.prune()

    def substitute(self, others: Mapping[Value, Value]) -> None:
        for node in self.nodes:
            node.substitute(others)
        self.outputs = [others.get(value, value) for value in self.outputs]

    def own_outputs(self, settings: Mapping[str, Any]) -> None:
        """Make each output the result of a node here, and no two the same, as PopART needs of a nested graph."""
        unused = {value for node in self.nodes for value in node.outputs}
        for index, value in enumerate(self.outputs):
            if value not in unused:
                self.outputs[index] = result = Value(f"{self.name}/output{index}", value.info)
                self.nodes.append(Node("Identity", [value], [result], settings, name=result.name))
            unused.discard(value)

    def copy(self, twins: Twins) -> Graph:
        inputs = twins.renew(self.inputs)
        nodes = [twins.node(node) for node in self.nodes]
        graph = Graph(self.name, inputs, nodes, map(twins.__getitem__, self.outputs))
        graph.effects, graph.constants = ([twins[value] for value in part] for part in (self.effects, self.constants))
        return graph


class Twins(Dict[Value, Value]):
    """For each value of what is being copied, the one that stands for it. `outside` gives that of any other."""

    def __init__(self, outside: Callable[[Value], Value] = Value.twin) -> None:
        super().__init__()
        self._outside = outside

    def __missing__(self, value: Value) -> Value:
        self[value] = twin = self._outside(value)
        return twin

    def renew(self, values: Sequence[Value]) -> list[Value]:
        twins = [value.twin() for value in values]
        self.update(zip(values, twins))
        return twins

    def node(self, node: Node) -> Node:
        bodies = {key: body.copy(self) for key, body in node.bodies.items()} if node.bodies else None
        inputs = [self[value] for value in node.inputs]
        return Node(node.op, inputs, self.renew(node.outputs), node.attrs, node.domain, node.name, bodies)


class Module:
    """Named entry points over one set of variables."""

    def __init__(
        self, entries: Mapping[str, Graph] | None = None, variables: Iterable[Value] = (), opset: int = OPSET
    ) -> None:
        self.entries = {"default": Graph()} if entries is None else dict(entries)
        self.variables, self.opset = list(variables), opset
        self.metadata: dict[str, str] = {}  # ONNX's, in which PopART finds the settings of inputs and variables

    @property
    def graph(self) -> Graph:
        """The entry point of a module that has one."""
        (graph,) = self.entries.values()
        return graph

    def copy(self, names: Iterable[str] | None = None) -> Module:
        """A module of these entry points that shares only weights with this one."""
        twins = Twins()
        entries = {name: self.entries[name].copy(twins) for name in (self.entries if names is None else names)}
        variables = [twins[value] for value in self.variables if names is None or value in twins]
        twin = Module(entries, variables, self.opset)
        twin.metadata = dict(self.metadata)
        return twin

    def prune(self, keep: Container[Value] = ()) -> None:
        """Drop the nodes, and the inputs and variables other than `keep`, that nothing needs."""
        results: set[Value] = set()
        for graph in self.entries.values():
            graph.prune()
            results.update(value for each in graph.graphs() for value in each.outputs)
            graph.inputs = [value for value in graph.inputs if value.uses or value in results or value in keep]
        self.variables = [value for value in self.variables if value.uses or value in results or value in keep]

    def weights(self) -> list[Value]:
        """The variables, and then the constants."""
        graphs = (graph for entry in self.entries.values() for graph in entry.graphs())
        return [*self.variables, *dict.fromkeys(value for graph in graphs for value in graph.own_constants())]
