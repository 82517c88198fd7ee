"""Comparing an import with the eager module."""

from __future__ import annotations

import functools
import os
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from ipu import builder as bF
from ipu.compiler.importer.aten.tensors import array_from, widened
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch import samples
from ipu.compiler.importer.pytorch.blame import Culprit, Follower, agree, allowance
from ipu.compiler.importer.pytorch.borrowing import held_tensors
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.samples import Batch
from ipu.compiler.importer.pytorch.watching import Eager, Run, same_outputs
from ipu.engine import Probe
from ipu.engine.probe import portions
from ipu.errors import CompileError, Error
from ipu.ir.record import record_of

_SHARES = {torch.bfloat16: 1e-1, torch.float16: 2e-2, torch.float32: 1e-3}  # by the least precise type in the run
UNREMARKABLE = 30  # times the share. A difference from rounding alone is mentioned only above this.
RANDOM = "it draws random numbers"
REMEDY = "Write it with other ops. `check=False` or --no-check imports it as it is."


class Inconclusive(Exception):
    """Why the two cannot be compared."""


class Comparison:
    """The graph and the module, on one input after another. Each starts from the state that the example leaves."""

    def __init__(self, eager: Eager, graph: bF.Graph, first: Run) -> None:
        self._eager, self._graph, self._first = eager, graph, first
        self._outputs = {name: x.ir for name, x in graph.subgraphs["default"][0].items()}
        self._share = next((share for dtype, share in _SHARES.items() if dtype in first.dtypes), 1e-3)
        self._has_state = bool(graph.module.graph.effects)
        self.doubts: list[str] = []
        self.runs: list[Run] = []  # those that agreed
        if eager.call.meta:
            raise Inconclusive("its weights have no values")
        if 3 * sum(x.info.nbytes for x in graph.module.variables) > os.sysconf("SC_PAGE_SIZE") * os.sysconf(
            "SC_PHYS_PAGES"
        ):
            raise Inconclusive("its weights take over a third of this machine's memory")
        if any(record_of(node).random for node in graph.module.graph.walk()):
            raise Inconclusive(RANDOM)

    @functools.cached_property
    def _probe(self) -> tuple[Probe, dict[str, np.ndarray]]:
        extents = self._graph.imported.extents
        report = [self._graph.builder.typed(extents.report)] if extents else []
        probe = Probe(self._graph.module.graph, [*self._outputs.values(), *report])
        return probe, dict(probe.variables)

    def problem(self, *, thorough: bool) -> Problem | None:
        """What is wrong on the example, or on a second input. If `thorough`, on many more."""
        example = self._eager.call.examples()
        if problem := self._compare([example], self._first, "the example"):
            return problem
        others = list(self._valid(samples.seconds(example), samples.needed(example)))
        if not others and example:
            self.doubts.append(
                "it was compared on the example alone, since it refuses other values or gives NaN for them"
            )
        for batch, run in (*others, *self._valid(samples.extremes(example) if thorough else ())):
            if problem := self._compare([example, batch], run, "an input other than the example"):
                return problem
        return None

    def _valid(self, batches: Iterable[Batch], most: float = np.inf) -> Iterator[tuple[Batch, Run]]:
        for batch in batches:
            try:
                run = self._eager.runs([self._eager.call.examples(), batch])[1]
            except Exception:  # the module is the user's code, and may raise anything
                continue
            if _undefined(run) <= _undefined(self._first):
                yield batch, run
                if (most := most - 1) <= 0:
                    return

    def _ours(self, probe: Probe, batches: Sequence[Batch]) -> dict[Any, np.ndarray]:
        feeds = [dict(zip(self._eager.call.inputs, map(array_from, batch))) for batch in batches]
        return [probe(each) for each in (feeds if self._has_state else feeds[-1:])][-1]

    def _results(self, batches: Sequence[Batch], which: str) -> dict[Any, np.ndarray]:
        try:
            probe, start = self._probe
            probe.variables = dict(start)
            return self._ours(probe, batches)
        except Error as error:
            raise Inconclusive(f"the graph does not run on {which}: {error}") from None

    def _compare(self, batches: Sequence[Batch], run: Run, which: str) -> Problem | None:
        results = self._results(batches, which)
        found = {name: results[value] for name, value in self._outputs.items()}
        if not (wrong := self._wrong(run, found, self._share)):
            self.runs.append(run)
            return None
        if not same_outputs(run, self._eager.runs(batches)[-1]):
            raise Inconclusive("two runs of the module itself differ, and the graph keeps what one of them drew")
        culprit = self._culprit(batches, found)
        if culprit is None or culprit.is_tie:
            self.runs.append(run)
            if culprit or self._wrong(run, found, self._share * UNREMARKABLE):
                cause = (
                    f"`{culprit.op}` at {culprit.line} meets equal values"
                    if culprit
                    else "rounding grows or tips a near tie"
                )
                self.doubts.append(f"its {wrong!r} differs from torch's on {which}, but only because {cause}")
            return None
        difference = describe_difference(wrong, run, found, self._share)
        reason = f"on {which}, the import differs from torch from here on. {difference}"
        remedy = "An IPU's integers have 32 bits. Keep the values below 2**31." if culprit.is_too_large else REMEDY
        if not self._has_state and not same_outputs(*self._eager.runs([batches[0]] * 2)):
            remedy = "The module keeps state from call to call. Hold that in a tensor, with `register_buffer`."
        return Problem(culprit.op, reason, remedy, (culprit.line,) if culprit.line else ())

    def _wrong(self, run: Run, found: dict[str, np.ndarray], share: float) -> str | None:
        """The name of an output that differs."""
        for name in {**found, **run.outputs}:
            if name not in found or name not in run.outputs or tuple(run.outputs[name].shape) != found[name].shape:
                return name
            expected = array_from(run.outputs[name])
            if not agree(expected, found[name], allowance(expected, share)).all():
                return name
        return None

    def _culprit(self, batches: Sequence[Batch], found: dict[str, np.ndarray]) -> Culprit | None:
        graph, blamed, tensors = self._graph.module.graph, {}, []  # type: ignore[var-annotated]
        varying = {*graph.inputs, *(node.inputs[0] for node in graph.nodes if record_of(node).writes(node))}
        for node in graph.nodes:
            varying.update(() if varying.isdisjoint(node.reads) else filter(None, node.outputs))
        for values in portions(varying):
            tensors += self._ours(Probe(graph, values), batches).values()
        follower = functools.partial(Follower, tensors=tensors, share=self._share, blamed=blamed)
        run = self._eager.runs(batches, last=follower)[-1]
        wrong = self._wrong(run, found, self._share)
        return None if wrong is None else blamed.get(run.storages.get(wrong), Culprit("Output", "", False, False))


def eager_outputs(call: Call, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In evaluation mode, and with float32 for bfloat16, as the import computes."""
    if call.meta:
        raise CompileError(f"{call.name} has weights on the meta device, so it cannot be run. Load its weights.")
    eager = Eager(call, training=False)
    with eager.borrowed():
        for _, tensor in held_tensors(call.module):
            tensor.data = widened(tensor.data)
        try:
            (run,) = eager.runs([[torch.tensor(inputs[name], device=x.device) for name, x in call.inputs.items()]])
        except Exception as error:  # the module is the user's code, and may raise anything
            raise CompileError(f"{call.name} fails on this input: {error}\nGive real input with --input.") from error
    return {name: array_from(x) for name, x in run.outputs.items()}


def _undefined(run: Run) -> set[str]:
    return {name for name, x in run.outputs.items() if x.is_floating_point() and x.isnan().any()}


def describe_difference(name: str, run: Run, found: dict[str, np.ndarray], share: float) -> str:
    if name not in found or name not in run.outputs:
        return f"Only one of the two has an output {name!r}"
    expected, ours = array_from(run.outputs[name]), found[name]
    if expected.shape != ours.shape:
        return f"Its {name!r} has the shape {list(ours.shape)}, and torch's {list(expected.shape)}"
    place = tuple(np.argwhere(~agree(expected, ours, allowance(expected, share)))[0].tolist())
    return f"Its {name!r}{list(place) if place else ''} is {ours[place]:.6g}, and torch's {expected[place]:.6g}"
