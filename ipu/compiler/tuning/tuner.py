"""`tune`: searching micro-batches, and compiling the best configuration to confirm it."""

from __future__ import annotations

import functools
import itertools
import warnings
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Callable, Iterator, Mapping, Sequence

from ipu.collector import uncollected
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.bundle.advice import shortfall
from ipu.compiler.compilation import compile
from ipu.compiler.entries import LARGE_STREAM_BYTES, warn_of_large_streams
from ipu.compiler.importer.inputs import Shapes
from ipu.compiler.importer.model import bounds_of
from ipu.compiler.passes.split_weights import has_large_weights, obstacles, split_weights
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.chips import DEFAULT_CHIP, Chip, find_chip
from ipu.compiler.planning.memory import VERDICTS
from ipu.compiler.planning.plan import OverflowEstimate, Plan, PlanError, step_seconds
from ipu.compiler.planning.report import duration
from ipu.compiler.planning.training import Training
from ipu.compiler.tuning.batches import Batches, open_model
from ipu.compiler.tuning.candidates import Candidate, Goal, Variant
from ipu.ir.graph import Module
from ipu.sdk import TILES

MOST_SAMPLES = 1024  # in a micro-batch
GLOBAL_BATCH = 4096
_SHOWN, _CONFIRMED = 5, 3


class Tuned:
    """The best few configurations, the winner first.

    Attributes:
        candidates, best: each is a `Candidate`.
        plan: the winner's.
        program: the winner's, as far as an estimate needs it. It may not run.
    """

    def __init__(self, candidates: Sequence[Candidate], program: Subgraph, compiler: Callable[[], Bundle]) -> None:
        self.candidates, self.best, self.program, self._compiler = candidates, candidates[0], program, compiler
        self.plan = program.plan

    @functools.cached_property
    def bundle(self) -> Bundle:
        """The winner. The model is imported at its micro-batch when this is first asked for."""
        return self._compiler()


def tune(
    source: Any,
    example_inputs: Any = None,
    *,
    pod: int,
    training: Training | None = None,
    max_latency: float | None = None,
    global_batch: int = GLOBAL_BATCH,
    precision: str | None = None,
    partials: str | None = None,
    micro_batch: int | None = None,
    chip: str | Chip | None = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    keep_float32: Sequence[str] = (),
    check: bool = True,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> Tuned:
    """Find the configuration with the highest estimated throughput on `pod` IPUs, among those that fit.

    Args:
        source: what `compile` takes, or a function from a micro-batch to a Graph with a "default" subgraph.
        training: its `loss`, `optimizer_states` and `frozen` count. The rest is searched.
        max_latency: in seconds; of a micro-batch, or in training of a step.
        global_batch: the most samples in a training step.
        precision, partials, micro_batch: each is searched unless it is given.
    """
    chip = find_chip(chip or (source.chip if isinstance(source, Bundle) else DEFAULT_CHIP))
    check_pod(pod, chip)
    for name, value in (("max_latency", max_latency), ("global_batch", global_batch), ("micro_batch", micro_batch)):
        if value is not None and not (isinstance(value, Real if name == "max_latency" else Integral) and value > 0):
            raise PlanError(f"{name} must be a positive number, not {value!r}.")
    if isinstance(source, Bundle):
        training = _training_of(source, training)
    model = open_model(
        source, example_inputs, shapes or {}, constants or {}, training is not None, bounds_of(bounded, bounds)
    )
    if model.fixed and micro_batch not in (None, model.fixed):
        raise PlanError(f"The model's micro-batch is fixed at {model.fixed}. Export it with an open first axis.")
    if model.fixed:
        warnings.warn(f"The model's shapes are fixed, so only its micro-batch of {model.fixed} is tried.", stacklevel=2)
    batches = Batches(
        model._replace(fixed=model.fixed or micro_batch), training, {"chip": chip, "keep_float32": keep_float32}
    )
    if isinstance(source, Bundle) and source.precision == "float16":
        precision = "float16"  # there is no way back
    precisions = [precision] if precision else ["float32", "float16"]
    tuner = _Tuner(batches, chip, precisions, partials, training is not None)
    goal = Goal(int(pod), max_latency, global_batch)
    found = [each for each in tuner.search(goal) if each.verdict != "overflows"]
    if tuned := tuner.confirmed(found, goal, keep_float32, check):
        warn_of_large_streams(tuned.program.source.graph)
        return tuned
    raise tuner.refusal(goal)


def check_pod(pod: int, chip: Chip) -> None:
    most = chip.largest_pod
    if not (isinstance(pod, Integral) and 1 <= pod <= most and pod & (pod - 1) == 0):
        raise PlanError(f"A pod of {chip.name} IPUs has 1, 2, 4, 8... up to {most} of them, not {pod!r}.")


def _training_of(bundle: Bundle, given: Training | None) -> Training | None:
    """A bundle that was compiled for training is tuned for it, on its own loss."""
    own = bundle.subgraph(bundle.main).target.training
    if given and not given.loss:
        if not own:
            raise PlanError("The bundle was not compiled for training. Give --train the model itself.")
        return replace(given, loss=own.loss, frozen={*own.frozen, *given.frozen})
    return given or own


class _Tuner:
    def __init__(
        self, batches: Batches, chip: Chip, precisions: Sequence[str], partials: str | None, trains: bool
    ) -> None:
        self._batches, self._chip, self._precisions, self._partials = batches, chip, precisions, partials
        self._recomputing = [False, True] if trains else [False]
        self._prices: dict[Any, Any] = {}

    def _counts(self, goal: Goal) -> list[int]:
        """The IPUs that a replica may have."""
        return [2**power for power in range(min(goal.pod, self._chip.max_ipus).bit_length())]

    @uncollected()
    def _at(self, goal: Goal, batch: int, precision: str, recompute: bool, counts: Sequence[int]) -> list[Candidate]:
        subgraph = self._batches.at(batch, precision)
        module, target = subgraph.source, subgraph.target
        streams = (value.info.nbytes for value in (*module.graph.inputs, *module.graph.outputs))
        if batch > (self._batches.fixed or 1) and max(streams, default=0) >= LARGE_STREAM_BYTES:
            return []
        has_halves = any(value.info.dtype == "float16" for node in module.graph.nodes for value in node.outputs)
        partials = [self._partials] if self._partials else ["float32", "float16"][: 1 + has_halves]
        target, best = replace(target, prices=self._prices), {}  # type: ignore[var-annotated]
        for form, form_target in _forms(module, target):
            for each in Variant(form, form_target, batch, precision, recompute).candidates(goal, counts, partials):
                best[each.ipus] = each if each.ipus not in best or each.beats(best[each.ipus]) else best[each.ipus]
        return list(best.values())

    def _doubling(self, goal: Goal, precision: str, recompute: bool) -> Iterator[Candidate]:
        """A number of IPUs drops out once a larger micro-batch overflows, or no longer makes it faster."""
        counts = self._counts(goal)
        fixed, speeds = self._batches.fixed, dict.fromkeys(counts, 0.0)
        for batch in [fixed] if fixed else (2**power for power in range(MOST_SAMPLES.bit_length())):
            found = self._at(goal, batch, precision, recompute, counts)
            yield from found
            counts = [x.ipus for x in found if x.verdict == "fits" and x.samples_per_second > 1.01 * speeds[x.ipus]]
            speeds.update((each.ipus, each.samples_per_second) for each in found)
            if not counts:
                return

    def search(self, goal: Goal) -> list[Candidate]:
        """The best for each precision, recomputation and number of IPUs in a replica, the best of all first."""
        best: dict[Any, Candidate] = {}

        def consider(candidates: Any) -> None:
            for each in candidates:
                key = (each.precision, each.recompute, each.ipus)
                best[key] = each if key not in best or each.beats(best[key]) else best[key]

        for precision, recompute in itertools.product(self._precisions, self._recomputing):
            consider(self._doubling(goal, precision, recompute))
        leaders = [] if self._batches.fixed else sorted(best.values(), key=lambda each: each.rank)[:2]
        for each in leaders:
            if each.verdict == "fits" and each.micro_batch < MOST_SAMPLES:
                for batch in {each.micro_batch * quarters // 4 for quarters in (3, 5, 6)} - {0, each.micro_batch}:
                    consider(self._at(goal, batch, each.precision, each.recompute, [each.ipus]))
        plain_first = list(best.values())
        winner = next((x for x in plain_first if not any(other.beats(x) for other in plain_first)), None)
        return sorted(plain_first, key=lambda each: (each is not winner, each.rank))

    def _program(self, candidate: Candidate) -> Subgraph:
        subgraph = self._batches.at(candidate.micro_batch, candidate.precision)
        options = _options(candidate, subgraph.target.training)
        program = replace(subgraph, target=replace(subgraph.target, prices=self._prices, **options))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OverflowEstimate)
            program.plan  # noqa: B018
        return program

    def confirmed(
        self, candidates: list[Candidate], goal: Goal, keep_float32: Sequence[str], check: bool
    ) -> Tuned | None:
        """The winner goes through every pass. If it is then fuller than the search saw, or late, the next is tried."""
        tried: list[tuple[Candidate, Subgraph]] = []
        waiting = list(candidates)
        while waiting and len(tried) < _CONFIRMED:
            candidate = waiting.pop(0)
            program = self._program(candidate)
            planned = _as_planned(candidate, program.plan)
            if program.plan.fits and goal.allows(planned.latency):
                tried.append((planned, program))
                if VERDICTS.index(planned.verdict) <= VERDICTS.index(candidate.verdict):
                    break
        if not tried:
            return None
        best, program = min(tried, key=lambda each: each[0].rank)
        others = [*(each for each, _ in tried if each is not best), *waiting]

        def compiler() -> Bundle:
            graph, training = self._batches.graph(best.micro_batch, check=check)
            kept = keep_float32 if best.precision == "float16" else ()
            return compile(
                graph, precision=best.precision, keep_float32=kept, chip=self._chip, **_options(best, training)
            )

        return Tuned([best, *sorted(others, key=lambda each: each.rank)[: _SHOWN - 1]], program, compiler)

    def refusal(self, goal: Goal) -> PlanError:
        """What prevents every configuration, and what would do."""
        pod = f"{goal.pod} {self._chip.name} IPU{'s' * (goal.pod > 1)}"
        free = goal._replace(max_latency=None, global_batch=2**40)
        least = self._batches.fixed or 1

        def leanest(goal: Goal) -> list[Candidate]:
            counts = self._counts(goal)
            ways = itertools.product(self._precisions[-1:], self._recomputing)
            return sorted((x for way in ways for x in self._at(goal, least, *way, counts)), key=lambda each: each.rank)

        found = leanest(free)
        if not found:
            return PlanError("The model computes nothing, so there is nothing to tune.")
        if found[0].verdict != "overflows":
            hasty = leanest(goal._replace(max_latency=None, is_hasty=True)) if goal.max_latency else []
            if goal.max_latency and (possible := [each for each in hasty if each.verdict != "overflows"]):
                quickest = duration(min(each.latency for each in possible))
                least_of = "micro-batch" + " and accumulation" * (True in self._recomputing)
                reason = f"Nothing that fits {pod} has a latency within {duration(goal.max_latency)}."
                return PlanError(reason, advice=f"With the least {least_of} it is {quickest}.")
            reason = f"A global batch of {goal.global_batch:,} is too small to fill the pipelines that fit {pod}."
            return PlanError(reason, advice="Raise --global-batch.")
        try:
            plan = self._program(found[0]).plan
        except PlanError as error:
            if error.plan is None:
                raise
            plan = error.plan
        larger = (goal.pod << shift for shift in range(1, (self._chip.max_ipus // goal.pod).bit_length()))
        smallest: dict[str, int] = {}  # the pod for each verdict
        for size in itertools.takewhile(lambda _: "fits" not in smallest, larger):
            smallest.setdefault(leanest(free._replace(pod=size))[0].verdict, size)
        enough = smallest.get("tight") or smallest.get("fits")
        advice = f"The smallest pod that would do has {enough} IPUs: --pod {enough}."
        if "tight" in smallest:
            advice += " It is tight there" + (f", and fits {smallest['fits']}." if "fits" in smallest else ".")
        if not enough:
            source = self._batches.at(least, self._precisions[-1])
            remedy = next(obstacles(source.source, source.target), "a smaller model or input")
            advice = f"No pod would do, since a replica has at most {self._chip.max_ipus} IPUs. Try {remedy}."
        return PlanError(f"No configuration fits {pod}. In the nearest, {shortfall(plan)}", plan, advice)


def _forms(module: Module, target: Target) -> list[tuple[Module, Target]]:
    """The module, and the same with its large weights split, which rules out cuts that are counted in layers."""
    if not has_large_weights(module, target):
        return [(module, target)]
    free = replace(target, layers=(), layers_per_ipu=None)
    return [(module, target), (split_weights(module.copy(), replace(free, ipus="auto")), free)]


def _options(candidate: Candidate, training: Training | None) -> dict[str, Any]:
    """The arguments of `compile` that are also fields of a Target. Without layers, every cut is tried now."""
    steps, settings, counts = candidate.accumulation, candidate.settings, candidate.layers_per_ipu
    return {
        "ipus": candidate.ipus,
        "layers_per_ipu": counts,
        "replicas": candidate.replicas,
        "settings": settings if counts else replace(settings, memory_proportion=None),
        "training": training
        and replace(training, recompute=candidate.recompute, accumulate=steps > 1, accumulation=steps),
    }


def _as_planned(candidate: Candidate, plan: Plan) -> Candidate:
    step = step_seconds(plan.interval, len(plan.stages), plan.accumulation, plan.update_seconds)
    tiles = [(ipu.tile_range[0], ipu.tile_bytes, ipu.tile_range[1]) for ipu in plan.ipus]
    low, likely, high = (max(column) * TILES / plan.capacity for column in zip(*tiles))
    return replace(
        candidate,
        settings=replace(candidate.settings, memory_proportion=[ipu.memory_proportion for ipu in plan.ipus]),
        verdict=plan.verdict,
        samples_per_second=plan.throughput * candidate.micro_batch,
        latency=step if plan.training else plan.latency,
        fullest=(low, likely, high),
    )
