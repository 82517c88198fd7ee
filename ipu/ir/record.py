"""The type of an op record, which holds all that is known of one op, and the table of them.

The records themselves are in ipu.builder.records, a file for each family.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.ir.dtypes import FLOAT16, Info
from ipu.ir.graph import GRAPHCORE, Graph, Node, Value

LARGEST, SMALLEST = float(np.finfo(FLOAT16).max), float(np.finfo(FLOAT16).tiny)
ANY = "*"  # as a name, the ops of a domain that have no record; as a domain too, users' own ops


class Lacking(NamedTuple):
    """Stands where a record has no rule, and says why or what to do instead."""

    reason: str


class Flow(enum.Enum):
    """The gradient of an op that passes none on."""

    ZERO = "its result changes in steps, so a weight before it gets zeros"
    STOPPED = "a weight before it is not trained at all"


class Cost(NamedTuple):
    """An estimate for one op on one IPU. That of an op with bodies leaves them out."""

    cycles: float = 0
    scratch: int = 0  # bytes live only while the op runs: those of the fullest tile, times the tiles of an IPU
    code: int = 0  # bytes of vertex state, control and exchange code, counted alike; equal ops on one IPU share it
    in_place: bool = False  # whether its result can take over the memory of an input
    gradients: Callable[[], Cost] | None = None  # of the ops that PopART adds for it; planned only when asked for
    hops: int = 0  # times that it waits for another replica
    sent: float = 0  # bytes that it sends to other replicas, whose time is not among its cycles

    @property
    def backward(self) -> float:
        """The time of its gradients, as a multiple of its own."""
        return self.gradients().cycles / self.cycles if self.gradients and self.cycles else 1.5

    @property
    def backward_scratch(self) -> int:
        return self.gradients().scratch if self.gradients else self.scratch

    @property
    def backward_code(self) -> int:
        """Beside its own."""
        return self.gradients().code if self.gradients else 2 * self.code


class Need(enum.Enum):
    """What an op needs kept in float32 of the arithmetic before it. Each value is the reason that users see."""

    DIGITS = "a logarithm, a division or the like needs the digits that float16 would lose"
    ANGLE = "an angle needs its low bits, however large it is"
    LAYER = "a norm subtracts a mean that is far larger than its deviation"


class Deviation(NamedTuple):
    """The least and the greatest of a norm's stored standard deviations."""

    least: float
    most: float
    divides: bool  # whether the tensor holds their reciprocals
    scale: float = 1  # of what else it has been multiplied by


class Range(NamedTuple):
    """The typical size of a tensor's values, and what float16 would do to them."""

    size: float
    precise: bool = False  # its float32 digits matter, until a layer or a bounded function has taken it
    fixed: bool = False  # a weight, or computed from weights alone
    fragile: bool = False  # rounding may take it to 0, to 1 or to another whole number
    offset: bool = False  # a mask so large that what is added to it loses its digits
    gate: bool = False  # it comes from an activation function
    extremes: tuple[float, float] | None = None  # of a small weight: its least size but 0, and its greatest
    shift: float = 0  # the greatest size of the small weight that was just added to it
    deviation: Deviation | None = None  # those that it holds or, unless it is fixed, was just divided by

    # What a rule says of its node.
    gain: float = 0  # by how much the result follows its operands in size, or 0 if it does not
    need: Need | None = None
    expects: tuple[float, float] | None = None  # the sizes of its smallest and largest channel, by stored statistics
    stays: str = ""  # why the node is float32 whatever the data

    @property
    def fits(self) -> bool:
        return self.size == 0 or SMALLEST <= self.size <= LARGEST


class Method(NamedTuple):
    """A method of PopART's builder."""

    defaults: dict[str, Any]  # every argument before debugContext, in order; None leaves an attribute out
    required: tuple[str, ...] = ()
    outputs: int = 1
    floats: tuple[str, ...] = ()
    arrange: Callable[[dict[str, Any]], None] | None = None  # changes the arguments into the node's attributes


class Control(NamedTuple):
    """How an op runs its bodies."""

    parameters: Callable[[Node], Sequence[Info]]  # the types of each body's inputs
    runs: Callable[[Node], int]  # the most times that it runs a body
    aliases: bool  # whether PopART can let a body read an outer tensor where it lies, instead of a copy
    trains: bool  # whether PopART has its gradient; ours goes through `expand`
    expand: Callable[..., Any] | None = None  # (node, {value: tensor that replaces it}) to its results, body inlined
    counted: Callable[[Node, int], int | None] = lambda node, most: 1  # how often, up to `most`; None if data decides
    state: tuple[int, int] | None = None  # where what it carries begins, among its inputs and a body's outputs
    hands_on: bool = False  # whether every input from there on is carried, as the very array, when it is simulated


class Division(NamedTuple):
    """A way to run an op once for each span of an axis."""

    axes: Sequence[int | None]  # along which each input is sliced; None leaves it whole
    result: int | None  # along which the results are concatenated; None adds them up
    build: Callable[..., Any] | None = None  # (span, *inputs) to one result, if that is not the same op
    join: Callable[..., Any] | None = None  # (span, the result so far, the span's) in place of their sum


def operands(node: Node) -> list[Value]:
    """The distinct values that it reads on the device; a Reshape's shape, say, is not one."""
    settled = record_of(node).constant_inputs
    return list(dict.fromkeys(value for index, value in enumerate(node.reads) if value.name and index not in settled))


@dataclass(frozen=True)
class Op:
    """The first seven fields have no default: a rule that does not exist is a `Lacking`, with the reason."""

    domain: str
    name: str
    # (node, *types of its inputs) to the types of its outputs.
    shape: Callable[..., Sequence[Info]]
    # (node, dy, y, *inputs) to the gradient of the first input, or of the first few. One may keep a broadcast shape.
    # For an op with bodies: (node, dys, the values that need one) to their gradients.
    gradient: Callable[..., Any] | Flow | Lacking
    cost: Callable[[Node], Cost]
    # (node, ranges of its float operands) to that of its result.
    range: Callable[[Node, Sequence[Range]], Range]
    # (translator, node, *inputs) to its outputs, in ops of ONNX Runtime. Lacking if only `host` runs it, or nothing.
    simulate: Callable[..., Any] | Lacking

    # What PopART takes.
    constant_inputs: tuple[int, ...] = ()  # the positions whose values it must know when it compiles
    floats_only: bool = False
    narrowest: int = 1  # PopLibs has no vertex for integers of fewer bytes
    limits: Callable[[Node, Callable[[str], bool]], Iterable[str]] | None = None  # given which patterns are on
    lacking_opsets: tuple[int, ...] = ()  # at which it has no class for that opset's version of the op
    upgrade: Callable[[Node], None] | None = None  # from an older form to that of opset 11
    methods: Mapping[str, Method] = field(default_factory=dict)  # of `builder.aiGraphcore`
    has_partials: bool = False
    has_proportion: bool = False  # it honours `__available_memory`
    serial: bool = False  # PopART can run it in parts, as `setSerializeMatMul` asks
    custom: bool = False  # it comes from a compiled library

    # What it does.
    compute: Callable[..., Any] | None = None  # (node, *arrays or weights) to its result
    folded: bool = False  # PopART computes it on the host when its inputs are constants
    reads_values: bool = True  # as opposed to shapes alone
    view: bool = False  # it renames elements and computes nothing
    removed: bool = False  # PopART takes it out of the graph
    exact: bool = False  # each result is one of its inputs' values, so it needs no rounding
    # The axes of its first operand along which it combines or reorders elements, though their lengths may stay.
    along: Callable[[Node], Iterable[int]] = lambda node: ()
    natural: bool = False  # its results are never negative
    random: bool = False
    acts: bool = False  # on the host, so it runs even if nothing reads its result
    collective: bool = False  # the replicas meet in it
    writes: Callable[[Node], Sequence[int]] = lambda node: ()  # the positions of the variables that it changes
    control: Control | None = None
    divisions: Callable[[Node], Iterable[Division]] = lambda node: ()  # how it can read a weight in parts

    # Training.
    gradient_inputs: int | None = None  # later inputs get no gradient
    sparse_gradient: bool = False  # PopART adds that of a weight to its accumulator row by row
    gradient_of_all: bool = False  # its rule takes a list of every dy and of every y
    saves: Callable[[Node], Sequence[Value]] = operands  # what the backward pass reads
    # (node, draw, *inputs) to its results in a training session, or None if they are the same.
    in_training: Callable[..., Any] | None = None

    # float16.
    rounds: bool = False  # it may round its inputs to float16 if they fit, however precise they are
    result_type: str = ""  # the attribute that names the type of its result
    in_float16: Callable[[Node], list[Node] | None] | None = None  # the nodes that replace it; None keeps float32

    # (node, machine) to a function from its inputs' arrays to its outputs', or None to use `simulate`.
    host: Callable[[Node, Any], Any] | None = None
    # Likewise, for a function that changes a part of the first array where it lies, and returns it.
    overwrite: Callable[[Node, Any], Any] | None = None


RECORDS: dict[tuple[str, str], Op] = {}


def define(domain: str, name: str, **facts: Any) -> Op:
    if (domain, name) in RECORDS:
        raise ValueError(f"{domain}.{name} has a record already")
    RECORDS[domain, name] = Op(domain, name, **facts)
    return RECORDS[domain, name]


def record_of(node: Node) -> Op:
    return RECORDS.get((node.domain, node.op)) or RECORDS[ANY if node.domain else "", ANY]


def assignment(variable: Value, value: Value, settings: Mapping[str, Any]) -> Node:
    result = Value(f"{variable.name}/assigned", variable.info)
    return Node("CopyVarUpdate", [variable, value], [result], settings, GRAPHCORE, result.name)


def is_assignment(node: Node) -> bool:
    return node.op == "CopyVarUpdate" and node.domain == GRAPHCORE


def assignments(graph: Graph) -> dict[Value, Value]:
    """For each value that the graph or a nested one assigns to, the result that holds its last contents."""
    targets: dict[Value, Value] = {}
    for node in filter(is_assignment, graph.walk()):  # a result is its variable, and may be assigned to again
        targets[node.outputs[0]] = targets.get(node.inputs[0], node.inputs[0])
    return {variable: result for result, variable in targets.items()}


def acting(graph: Graph) -> list[Value]:
    """The results of the nodes that act on the host, themselves or in their bodies."""
    return [node.outputs[0] for node in graph.nodes if any(record_of(each).acts for each in node.walk())]


def changing(graph: Graph) -> set[Value]:
    """The variables that the graph's own ops change."""
    written = (node.inputs[index] for node in graph.walk() for index in record_of(node).writes(node))
    return {value for value in written if value.is_variable}
