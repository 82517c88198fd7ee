"""The nodes that float16 would spoil, judged by the weights and by each op's rule for its range.

Sizes are followed forwards. What an op needs of the arithmetic before it is then followed backwards.
"""

from __future__ import annotations

import functools
from typing import Callable, Container, Iterable, Iterator, Mapping

from ipu.builder.records import ranges
from ipu.engine import Probe
from ipu.engine.errors import popart_exception, poplar_exception
from ipu.ir.graph import Graph, Module, Node, Value
from ipu.ir.record import LARGEST, SMALLEST, Need, Range, changing, operands, record_of
from ipu.ir.weights import InMemory, PerReplica, Weight

HEADROOM = 2  # other data may give values this many times as large as those measured
_ANGLE_WEIGHTS = 2**16  # elements; a larger matrix is a layer's, and holds no frequencies

_STATE = "it changes a variable"
_ONCE = "it is computed from small weights alone, and rounded once"
_SIZE = "its values may leave float16's range"
_MEASURED = "on the calibration data its values leave float16's range, or nearly"
_PRECISE = "it is arithmetic on inputs, integers, state, masks or wide-ranging results, before the next layer"
_STATISTICS = "a norm's stored variance shows that its values leave float16's range"


def find_hazards(module: Module, peaks: Mapping[Value, float] | None = None) -> dict[Node, str]:
    """Each with the reason. `peaks` are the largest values that data gave, which take the place of guesses."""
    survey = _Survey(module, peaks or {})
    for graph in module.entries.values():
        survey.enter(graph, ranges.INPUT)
    for node, verdict in survey.verdicts.items():
        survey.follow_back(node, verdict)
    return survey.kept


def followers(nodes: Iterable[Node], named: Container[Node]) -> Iterator[Node]:
    """The arithmetic after the named nodes, up to a layer or a bounded function. Rounding there would undo them."""
    unrounded: set[Value] = set()
    for node in nodes:
        record, values = record_of(node), _floats(node)
        follows = not record.rounds and not unrounded.isdisjoint(values)
        if follows:
            yield node
        verdict = record.range(node, [Range(1)] * len(values)) if follows else Range(0)
        if node in named or verdict.gain or verdict.precise:
            unrounded.update(node.outputs)


def _floats(node: Node) -> list[Value]:
    """Its float operands in order, with a repeated one, as in x * x, repeated."""
    values = operands(node)
    return [value for value in (node.reads if node.bodies else node.inputs) if value.is_float and value in values]


def _small_arithmetic(module: Module, state: set[Value]) -> list[Node]:
    """The nodes that read nothing but vectors of weights and each other, such as those of a norm's statistics."""
    found: dict[Node, None] = {}

    def qualifies(value: Value) -> bool:
        if value.weight is None:
            return not value or value.producer in found
        return value not in state and ranges.is_vector(value.info.shape)

    for node in (node for graph in module.entries.values() for node in graph.walk()):
        record = record_of(node)
        plain = node.inputs and callable(record.simulate) and not (record.random or record.writes(node))
        if plain and all(map(qualifies, node.inputs)) and all(x.info.size <= ranges.SMALL_TENSOR for x in node.outputs):
            found[node] = None
    return list(found)


def _has_one_value(weight: Weight) -> bool:
    return weight.present and not isinstance(weight, PerReplica)


def _evaluate(nodes: list[Node]) -> dict[Value, Range]:
    """The ranges of their results, where the weights have values."""
    known: dict[Node, None] = {}
    for node in nodes:
        if all(x.producer in known if x.weight is None else _has_one_value(x.weight) for x in node.inputs if x):
            known[node] = None
    if all(record_of(node).view for node in known):
        return {}
    values = [value for node in known for value in node.outputs if value and value.is_float]
    try:
        arrays = Probe(Graph(nodes=known), values)({}) if values else {}
    except (popart_exception, poplar_exception):  # a Session will say what is wrong with the model
        return {}
    return {value: ranges.measure(InMemory(array)) for value, array in arrays.items()}


class _Survey:
    def __init__(self, module: Module, peaks: Mapping[Value, float]) -> None:
        self.peaks, self.state = peaks, set().union(*map(changing, module.entries.values()))
        small = _small_arithmetic(module, self.state)
        self.small, self.evaluated = set(small), _evaluate(small)
        self.measure = functools.lru_cache(maxsize=None)(ranges.measure)
        self.known: dict[Value, Range] = {}
        self.layers: dict[Value, int] = {}  # the most that lie between the inputs and a value
        self.verdicts: dict[Node, Range] = {}
        self.kept: dict[Node, str] = {}
        self.followed: set[tuple[Value, Need]] = set()

    def range_of(self, value: Value) -> Range:
        if value.weight is None:
            return self.known[value]
        found = self.measure(value.weight)
        if value in self.state:  # it builds up from run to run, so its digits matter
            return self._with_data(value, Range(found.size or 1, True, fragile=True))
        return found

    def _with_data(self, value: Value, guess: Range) -> Range:
        if value not in self.peaks or guess.fixed:
            return guess
        return guess._replace(size=HEADROOM * abs(self.peaks[value]), precise=False)

    def enter(self, graph: Graph, input_size: float) -> None:
        self.known.update({x: self._with_data(x, Range(input_size, True, fragile=True)) for x in graph.inputs})
        for node in graph.nodes:
            values = _floats(node)
            for body in node.bodies.values():
                self.enter(body, max([ranges.INPUT, *(self.range_of(value).size for value in values)]))
                values += (value for value in body.outputs if value.is_float)
            self._judge(node, values)

    def _judge(self, node: Node, values: list[Value]) -> None:
        record, inputs = record_of(node), list(map(self.range_of, values))
        verdict = self.verdicts[node] = record.range(node, inputs or [Range(1)])
        reads = [value for value in node.reads if value]
        fixed = (self.known[x].fixed if x.weight is None else x not in self.state for x in reads)
        static = bool(node.inputs) and not record.random and all(fixed)
        # What is computed from weights alone is rounded once, like a weight.
        guess = verdict._replace(
            size=min(verdict.size, ranges.HUGE),
            precise=(verdict.precise and not static) or not verdict.fits,
            fixed=static,
            offset=verdict.offset and (record.view or not static),
        )
        layers = max((self.layers.get(value, 0) for value in values), default=0) + record.rounds
        for value in node.outputs:
            exact = self.evaluated.get(value)
            self.known[value] = exact._replace(deviation=guess.deviation) if exact else self._with_data(value, guess)
            self.layers[value] = layers
        reason = self._reason(node, inputs, verdict)
        if reason:
            self.kept[node] = reason

    def _reason(self, node: Node, inputs: list[Range], verdict: Range) -> str:
        record = record_of(node)
        if record.writes(node):
            return _STATE
        if verdict.stays:
            return verdict.stays
        if record.rounds:  # a bias that underflows was as good as 0
            inputs = [x for index, x in enumerate(inputs) if index < 2 or x.size > SMALLEST]
        if not all(x.fits for x in inputs if x.fixed):
            return ranges.OUT_OF_RANGE
        if node in self.small and not record.view:
            return _ONCE
        results = [self.known[value] for value in node.outputs if value and value.is_float]
        measured = not self.peaks.keys().isdisjoint(node.outputs if results else node.inputs)
        if not all(x.fits for x in (*inputs, *results)):
            return _MEASURED if measured else _SIZE
        precise = (verdict.precise and not measured) or (not record.rounds and any(x.precise for x in inputs))
        return _PRECISE if precise else ""

    def follow_back(self, node: Node, verdict: Range) -> None:
        """Keep what the node needs of those before it."""
        values = _floats(node) + [x for body in node.bodies.values() for x in body.outputs if x.is_float]
        live = [value for value in values if not self.range_of(value).fixed]
        guessed = [value for value in live if value not in self.peaks]
        if verdict.need is Need.DIGITS:
            self._keep_before(node, values, Need.DIGITS, lambda value: self.range_of(value).fragile)
        elif verdict.need is Need.ANGLE:
            self._keep_before(node, values, Need.ANGLE, self._is_near_the_inputs)
        elif verdict.need is Need.LAYER and guessed:
            layers = self.layers.get(guessed[0], 0)
            self._keep_before(node, guessed, Need.LAYER, lambda value: self.layers.get(value, 0) == layers)
        for value in self._out_of_range(guessed, *verdict.expects) if verdict.expects else ():
            for each in filter(None, (value.producer, *value.uses)):
                self.kept.setdefault(each, _STATISTICS)

    def _is_near_the_inputs(self, value: Value) -> bool:
        """After a second layer, an angle is no more exact than any other activation."""
        sources = _floats(value.producer) if value.producer and record_of(value.producer).rounds else []
        is_layer = any(self.range_of(x).fixed and x.info.size > _ANGLE_WEIGHTS for x in sources)
        return self.layers.get(value, 0) <= 1 and not is_layer

    def _keep_before(self, node: Node, values: list[Value], need: Need, matters: Callable[[Value], bool]) -> None:
        waiting = list(filter(matters, values))
        if waiting:
            self.kept.setdefault(node, need.value)
        while waiting:
            value = waiting.pop()
            producer = value.producer
            if producer is None or (value, need) in self.followed:
                continue
            self.followed.add((value, need))
            self.kept.setdefault(producer, need.value)
            if self.verdicts[producer].gain or (need is Need.LAYER and not record_of(producer).rounds):
                waiting += filter(matters, _floats(producer))

    def _out_of_range(self, values: list[Value], least: float, most: float) -> Iterator[Value]:
        """Of these values, whose channels have these sizes, and of those that they are computed from."""
        waiting, seen = [(value, least, most) for value in values], set()
        for value, least, most in waiting:
            if value in seen or (least >= SMALLEST and most <= LARGEST / ranges.SIGMAS):
                continue
            seen.add(value)
            if least < SMALLEST or most > LARGEST:
                yield value
            if value.producer and (gain := self.verdicts[value.producer].gain):
                if record_of(value.producer).rounds:  # it mixes the channels
                    least = most / ranges.SIGMAS
                sources = (x for x in _floats(value.producer) if not self.range_of(x).fixed)
                waiting += ((x, least / gain, most / gain) for x in sources)
