"""A Subgraph: the program that PopART gets for one entry point, or for several, and its plan."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Mapping, NamedTuple

import onnx

from ipu.collector import uncollected
from ipu.compiler import passes
from ipu.compiler.bundle.advice import advice, bounds_advice, shortfall
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.execution import Execution
from ipu.compiler.planning.plan import OverflowEstimate, Plan, PlanError
from ipu.compiler.planning.planner import estimate
from ipu.compiler.planning.stages import marked_split, stage_of
from ipu.ir import serde
from ipu.ir.extents import Extents
from ipu.ir.flat import Model
from ipu.ir.graph import Module
from ipu.ir.weights import InFile, Weight, spill
from ipu.nested import map_leaves

INLINE_BYTES = 1024  # a smaller constant is never external data
# Handing weights over inside the model takes three copies of them at once. A program of several entry points is of
# use only to a Session, so nothing is lost by keeping its weights outside much sooner.
SHARED_INLINE_BYTES = 2**25


class Signature(NamedTuple):
    """Nested names. A fetch without a value is None, and a feed that no fetch depends on is not among the inputs."""

    fetches: Any
    feeds: Any
    extents: Extents | None = None


class Program(NamedTuple):
    module: Module
    execution: Execution
    plan: Plan


def compiled(module: Module, target: Target) -> Program:
    """The program for a module's entry points. The module is changed."""
    kept = {node: why for name in module.entries for node, why in target.float32.get(name, {}).items()}
    names = list(module.entries) if len(module.entries) > 1 else []
    with uncollected():
        module = passes.run(passes.TO_PROGRAM, module, target)
        conditions = replace(target.conditions_of(module.graph), entries=names)
        plan = replace(estimate(module.graph, conditions), training=target.training is not None, float32=kept)
    return Program(module, conditions.execution, plan)


@dataclass(eq=False)
class Subgraph:
    """It is compiled from `source` when it is first needed, unless it was loaded.

    Attributes:
        source: the whole model, before anything that depends on which entry points run and on how many IPUs.
        signatures: of the entry points that it runs, in terms of `source`.
    """

    source: Module = field(repr=False)
    signatures: Mapping[str, Signature]
    target: Target = field(repr=False)

    @cached_property
    def program(self) -> Program:
        """With `ipus`, it is refused if its tensors alone exceed an IPU. An estimate refuses nothing."""
        program = self._best()
        plan, count = program.plan, len(program.plan.ipus)
        if self.target.ipus is not None and max((ipu.floor for ipu in plan.ipus), default=0) > plan.capacity:
            opening = f"The model does not fit {count} IPU{'s' * (count > 1)}: " + "even in the best split, " * (
                count > 1
            )
            if self.by_hand or self.target.layers_per_ipu is not None:
                opening = "The stages set by hand do not fit: "
            raise PlanError(opening + shortfall(plan), plan, lambda: self.advice(plan))
        if not plan.fits:
            message = f"The model is estimated to overflow: {shortfall(plan)}\n`ipu plan` says what would help."
            warnings.warn(message, OverflowEstimate, stacklevel=2)
        return program

    @property
    def is_compiled(self) -> bool:
        return "program" in vars(self)

    def _best(self) -> Program:
        program = compiled(self.source.copy(self.signatures), self.target)
        # The search does not see what is added to run several entry points, or an optimizer that PopART lacks.
        unseen = len(self.signatures) > 1 or self.target.trains_in_graph
        is_free = self.target.ipus == "auto" and not self.by_hand and self.target.layers_per_ipu is None
        count = 2 * len(program.plan.ipus)
        while unseen and is_free and program.plan.verdict != "fits" and count <= self.target.conditions.most_ipus:
            other = compiled(self.source.copy(self.signatures), replace(self.target, ipus=count))
            if other.plan.verdict == "fits" or not program.plan.fits:
                program = other
            count *= 2
        return program

    def advice(self, plan: Plan | None = None) -> str:
        """What would make it fit. That takes a plan for each remedy."""

        def replan(module: Module, target: Target) -> Plan:
            return compiled(module, target).plan

        found = advice(self.source.copy(self.signatures), self.target, plan or self.plan, replan, self.by_hand)
        return found + "".join(bounds_advice(x.extents) for x in self.signatures.values() if x.extents)

    @cached_property
    def plan(self) -> Plan:
        return self.program.plan

    @property
    def module(self) -> Module:
        return self.program.module

    @property
    def model(self) -> Model:
        return Model(self.module)

    @property
    def by_hand(self) -> bool:
        """Whether the stages came from `bF.stage`, so that planning again keeps them."""
        return any(stage_of(node) is not None for name in self.signatures for node in self.source.entries[name].walk())

    @property
    def stages(self) -> int:
        return len(marked_split(self.module.graph).stages)

    def output_names(self, turn: int) -> dict[str, str]:
        """From the source's name for each output of an entry point to the program's, which has those of all in turn."""
        entries = enumerate(self.source.entries[name] for name in self.signatures)
        outputs = zip(((index, x.name) for index, graph in entries for x in graph.outputs), self.module.graph.outputs)
        return {name: value.name for (index, name), value in outputs if index == turn}

    def anchors(self, entry: str) -> Any:
        """An entry point's nested fetches, as names in the program."""
        return map_leaves(self.output_names(list(self.signatures).index(entry)).get, self.signatures[entry].fetches)

    def extents(self, entry: str) -> Extents | None:
        """Those of an entry point, in terms of the program."""
        own = self.signatures[entry].extents
        return own and own.renamed(self.output_names(list(self.signatures).index(entry)))

    @property
    def fetches(self) -> Any:
        """Nested names of outputs. With several entry points, a dict of those of each."""
        return self._for_each(self.anchors)

    @property
    def feeds(self) -> Any:
        return self._for_each(lambda name: self.signatures[name].feeds)

    def _for_each(self, function: Any) -> Any:
        found = {name: function(name) for name in self.signatures}
        return found if len(found) > 1 else next(iter(found.values()))

    @property
    def weight_copies(self) -> dict[str, str]:
        """The name of each variable that is a copy for another IPU, to the original's."""
        return {x.name: x.origin.name for x in self.module.variables if x.origin and not (x.role or x.is_part)}

    @cached_property
    def external(self) -> dict[Weight, InFile]:
        """Nothing if one ONNX file holds the weights. Otherwise each in a file: its own, or else a temporary one."""
        values = self.module.weights()
        limit = serde.MAX_MODEL_BYTES if len(self.signatures) == 1 else min(serde.MAX_MODEL_BYTES, SHARED_INLINE_BYTES)
        if sum(value.weight.stored.nbytes for value in values) <= limit:
            return {}
        weights = dict.fromkeys(value.weight for value in values if value.info.nbytes >= INLINE_BYTES)
        others = [weight for weight in weights if not isinstance(weight.stored, InFile)]
        spilled = spill([weight.stored for weight in others]) if others else []
        return {**{weight: weight.stored for weight in weights}, **dict(zip(others, spilled))}

    def locations(self) -> serde.Places:
        """Absolute, since PopART reads a relative one from the working directory (onnxutil.cpp)."""
        paths = {file: file.location for file in {stored.file for stored in self.external.values()}}
        return {weight: (paths[stored.file], stored.offset) for weight, stored in self.external.items()}

    @property
    def onnx(self) -> onnx.ModelProto:
        """The model that PopART gets. Its external data, if any, lasts as long as this object."""
        return serde.to_onnx(self.module, self.locations())
