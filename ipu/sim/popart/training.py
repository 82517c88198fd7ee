"""TrainingSession: the backward pass, accumulation over micro-batches and replicas, and the optimizer's step."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Iterator, Sequence

import numpy as np

from ipu import instances
from ipu.builder.autodiff.walk import backward_path, differentiate, no_gradient, untrainable_loops
from ipu.builder.graph import Graph
from ipu.builder.ops.creation import zeros
from ipu.builder.opsets import ReductionType
from ipu.builder.rewriting import rewrite
from ipu.builder.tensor import Tensor
from ipu.engine import Engine
from ipu.engine.errors import NotSimulated, popart_exception, require
from ipu.errors import CompileError
from ipu.ir.dtypes import Info
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import acting, assignments, record_of
from ipu.sim.popart import checks, libraries, loss_scaling, outer, pipelines, stale, tuning, updates
from ipu.sim.popart.collectives import sum_over_instances
from ipu.sim.popart.dataflow import DataFlow, InputShapeInfo
from ipu.sim.popart.devices import DeviceInfo
from ipu.sim.popart.fusing import fuse_softmax_losses
from ipu.sim.popart.loading import resolve
from ipu.sim.popart.loss_scaling import FACTOR, FINAL_SCALE, HISTOGRAM
from ipu.sim.popart.optimizers import Optimizer
from ipu.sim.popart.options import MeanReductionStrategy, SessionOptions
from ipu.sim.popart.outer import GRADIENT
from ipu.sim.popart.patterns import Patterns
from ipu.sim.popart.session import Arrays, InferenceSession, StepIO, same_feeds
from ipu.sim.popart.settings import AccumulateOuterFragmentSchedule

UPDATED = "UpdatedVar___"
PREFIXES = {
    "reservedGradientPrefix": GRADIENT,
    "reservedUpdatedVarPrefix": UPDATED,
    **{f"reserved{name}Prefix": f"{name}___" for name in ("Accl", "Accl1", "Accl2", "Accl3", "Accum", "Step")},
}
_SEED = "LossScale___"
_DRAWN = "filled by the session"


class TrainingSession(InferenceSession):
    _overwrites = False  # a pipeline keeps older values of its variables
    _runs_to_load = 2  # and the one that sends the optimizer

    def __init__(
        self,
        fnModel: bytes | str,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        require(isinstance(optimizer, Optimizer), f"A training session needs an optimizer, not {optimizer!r}")
        self._loss, self._optimizer, self._loaded = loss, optimizer.snapshot(), False
        self._random, self._steps = np.random.default_rng(), 0
        self._masks: dict[str, float] = {}  # the mask of each Dropout, to its ratio
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)

    def _construct(self, module: Module, patterns: Patterns) -> Module:
        for name in self._groupings:
            raise NotSimulated(f"The variable {name!r} has VariableSettings, which are simulated only in inference")
        graph, anchors = resolve(module).graph, self.dataFlow.anchors()
        self._outer = libraries.apply(module, patterns, [*anchors, self._loss], self._optimizer)
        checks.check_limits(graph, patterns)
        tuning.check_attributes(graph, self._options)
        tuning.check_recomputation(graph, self._options)
        saved = {value.name: value.weight for value in module.variables}
        named = {value.name: value for value in (*module.variables, *graph.values())}
        require(self._loss in named, f"The loss {self._loss!r} is not a tensor of the model")
        loss = named[self._loss]
        require(loss.info.size == 1, f"The loss {self._loss!r} must be a scalar, not {loss.info}")
        if not loss.is_float:
            raise NotSimulated(f"The loss {self._loss!r} is {loss.info}, and gradients of integers are not simulated")
        graph.outputs = [loss, *(named[name] for name in anchors if name in named)]
        outer_reads = [named[value.name] for node in self._outer for value in node.inputs if value.name in named]
        self._fetched = [value.name for value in outer_reads if not value.is_variable]
        graph.outputs += (named[name] for name in self._fetched)
        graph.effects = [node.outputs[0] for node in graph.nodes if record_of(node).writes(node)] + acting(graph)
        module.prune(keep=outer_reads)
        for value in module.variables:
            require(value.is_float, f"Only floating point variables can be trained, and {value.name!r} is not one")
        lags = stale.lags(module, self._check_pipeline(module, loss), self._options)
        self._lags = {weight.name: lag for weight, lag in lags.items()}
        if lags:
            stale.inline_calls(module)
        self._enter_training_mode(module)
        watched = [named.get(name[len(GRADIENT) :]) for name in anchors if name.startswith(GRADIENT)]
        scaling = self._options.automaticLossScalingSettings
        if scaling.enabled:
            loss_scaling.check(self._options, self._optimizer, named)
            watched += (named[name] for name in scaling.toTrackTensors or ())
        watched_floats = [value for value in watched if value and value.is_float]
        if patterns.isPatternEnabled("SoftmaxGradDirect"):
            fuse_softmax_losses(graph, loss, [*module.variables, *watched_floats], watched_floats)
        actions, forward = acting(graph), list(graph.nodes)
        named.update(self._add_gradients(module, loss, watched_floats))
        stale.feed_forward_pass(graph, forward if lags else (), list(lags), _DRAWN)
        updates.check_clipping(self._optimizer, self._trained)
        # As in PopART, state that modelToHost saved among the initializers is taken up again.
        arrays, state = {value.name: value.weight.read() for value in module.variables}, {}
        for weight in self._trained:
            initial = updates.update_for(self._optimizer, weight, arrays, self._overflows).initial_state()
            state.update({name: saved.get(name, array) for name, array in initial.items()})
        if scaling.enabled:
            state[FACTOR] = saved.get(FACTOR, np.ones((), np.float32))
        self._state = list(state)
        # The anchor of a variable is read after the update.
        late = [name for name in anchors if name not in named or named[name].is_variable]
        self._late = {name: name[len(UPDATED) :] if name.startswith(UPDATED) else name for name in late}
        self._late.update((name, variable) for name, variable in outer.written(self._outer).items() if name in anchors)
        outputs = [*(name for name in anchors if name not in self._late), *(GRADIENT + name for name in self._trained)]
        outputs += [*self._fetched, *([HISTOGRAM] if scaling.enabled else [])]
        graph.outputs, graph.effects = (
            [named[name] for name in dict.fromkeys(outputs)],
            [*assignments(graph).values(), *actions],
        )
        module.prune(keep=set(module.variables))
        module.variables += (Value.holding(name, array, is_variable=True) for name, array in state.items())
        infos = {value.name: value.info for value in module.variables}
        for anchor, name in self._late.items():
            require(
                name in infos,
                f"The anchor {anchor!r} is not a tensor of the model."
                + " Only a tensor that leads to the loss has a gradient." * anchor.startswith(GRADIENT),
            )
            self._info[anchor] = infos[name]
        return module

    def _changes(self, variable: Value) -> bool:
        return True

    def _enter_training_mode(self, module: Module) -> None:
        """Dropout drops, for one. Each mask is an input, so that the backward pass of a branch finds it again."""

        def draw(info: Info, ratio: float) -> Tensor:
            module.graph.inputs.append(Value(f"Mask___{len(self._masks)}", info, role=_DRAWN))
            self._masks[module.graph.inputs[-1].name] = ratio
            return Tensor(module.graph.inputs[-1])

        def replacement(node: Node) -> Sequence[Tensor] | None:
            rule = record_of(node).in_training
            return rule and rule(node, draw, *map(Tensor, filter(None, node.inputs)))

        for node in module.graph.walk():
            control = record_of(node).control
            if control and control.state and any(record_of(x).random and record_of(x).in_training for x in node.walk()):
                raise NotSimulated(f"Dropout inside {node} is not simulated in a training session")
        rewrite(module, replacement)

    def _check_pipeline(self, module: Module, loss: Value) -> dict[Node, int]:
        options = self._options
        stages = pipelines.assign_stages(module.graph, module.variables, options, self._ipus)
        last = max(stages.values(), default=0)
        pipelines.check_depth(2 * last + 1, options, self.dataFlow.batchesPerStep())
        for node, stage in stages.items():
            require(loss not in node.outputs or stage == last, f"The loss must be in the last stage, {last}")
        serial = options.accumulateOuterFragmentSettings.schedule == AccumulateOuterFragmentSchedule.Serial
        require(
            not (self._optimizer.clip and options.enablePipelining and serial),
            "To clip gradients in a pipeline, accumulateOuterFragmentSettings.schedule must not be Serial",
        )
        return stages

    def _add_gradients(self, module: Module, loss: Value, watched: list[Value]) -> dict[str, Value]:
        """Add the backward pass. Returns each gradient that is needed, under PopART's name for it."""
        graph, assigned = module.graph, assignments(module.graph)
        weights = [value for value in module.variables if value not in assigned]
        sources = list(dict.fromkeys((*weights, *watched)))
        scaling, extras = self._options.automaticLossScalingSettings, {}
        try:
            for node in untrainable_loops(graph, [loss], sources):
                raise no_gradient(node, node.op, "Unroll the loop")
            with Graph(module):
                wide = scaling.enabled or self._options.ensureFp32LossScaleTensor
                start = loss_scaling.widened(loss, sources) if wide else Tensor(loss)
                seed = Value(_SEED, start.info, role=_DRAWN)
                graph.inputs.append(seed)
                found = differentiate([(start, Tensor(seed))], sources)
                if scaling.enabled:
                    extras = {HISTOGRAM: loss_scaling.histogram(scaling, seed, found), FINAL_SCALE: Tensor(seed)}
                # A weight behind an op such as Floor has a gradient of zeros, and so still decays.
                reached = backward_path(graph, [loss], sources, zeros=True).values
                found = {x: found[x] if x in found else zeros(*x.info) for x in sources if x in reached}
        except CompileError as error:
            raise popart_exception(str(error)) from None
        self._trained = dict.fromkeys(value.name for value in weights if value in found)
        results = {**{GRADIENT + value.name: x for value, x in found.items()}, **extras}
        gradients = [Value(name, x.info) for name, x in results.items()]
        graph.nodes += (Node("Identity", [x.ir], [gradient]) for x, gradient in zip(results.values(), gradients))
        return {gradient.name: gradient for gradient in gradients}

    def run(self, stepio: StepIO, debugName: str = "") -> None:
        self._prepared("run")
        require(self._loaded or not self._host_weights, "Call weightsFromHost() before a training session runs")
        super().run(stepio, debugName)

    def _compute(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterator[Arrays]:
        options, count = self._options, self.accumulationFactor * self.replicationFactor
        if engine.collective:
            raise NotSimulated("Collective ops in a training session's own model are not simulated")
        # Each run ends by draining the pipeline, so the next starts from weights that are up to date.
        past: dict[str, deque[np.ndarray]] = {name: deque(maxlen=lag + 1) for name, lag in self._lags.items()}
        for _ in range(self.dataFlow.batchesPerStep()):
            for name, versions in past.items():
                versions.append(self._replica_weights[0][name])
            older = {stale.STALE + name: versions[0] for name, versions in past.items()}
            sums: dict[str, np.ndarray] = {}
            anchors = []
            for results in self._micro_batches(engine, itertools.islice(inputs, count), older):
                self._accumulate(sums, results)
                anchors.append({name: results[name] for name in self.dataFlow.anchors() if name in results})
            last = {name: results[name] for name in self._fetched}
            del results
            before = self._replica_weights[0]
            after = self._step(dict(zip(sums, sum_over_instances(list(sums.values()), options))), last)
            # Weights change with the last micro-batch of each replica.
            for index, found in enumerate(anchors):
                source = after if index >= count - self.replicationFactor else before
                yield {**found, **{anchor: source[name] for anchor, name in self._late.items()}}

    def _micro_batches(self, engine: Engine, inputs: Iterator[Arrays], older: Arrays) -> Iterator[Arrays]:
        seed = np.full(self._info[_SEED].shape, self._loss_scale) if _SEED in self._info else None
        fixed = (
            {} if seed is None else {_SEED: self._overflows.rounded(seed, self._info[_SEED].dtype, "the loss scale")}
        )
        pure = not (engine.updates or engine.is_random or engine.acts or self._masks)
        last = None
        for index, feeds in enumerate(inputs):
            if not (pure and same_feeds(feeds, last)):  # padding repeats a micro-batch
                masks = {name: self._draw(name, ratio) for name, ratio in self._masks.items() if name in self._info}
                results = engine.run(
                    {**feeds, **fixed, **older, **masks}, self._replica_weights[index % self.replicationFactor]
                )
            last = feeds
            yield results

    @property
    def _loss_scale(self) -> float:
        factor = self._replica_weights[0][FACTOR] if self._options.automaticLossScalingSettings.enabled else 1
        return self._optimizer.getLossScalingVal() * float(factor)

    def _draw(self, mask: str, ratio: float) -> np.ndarray:
        shape, dtype = self._info[mask]
        return np.asarray((self._random.random(shape, np.float32) >= ratio) / np.float32(1 - ratio), dtype)

    def _accumulate(self, sums: dict[str, np.ndarray], results: Arrays) -> None:
        """A float16 sum overflows as it would on a device, unless it is a running mean."""
        wide = self._optimizer.settings["Accum"].value or ("float32" if self._running_mean else None)
        for name in self._trained:
            gradient = results[GRADIENT + name]
            where = f"the sum of the gradients of {name!r}"
            total = self._overflows.added(sums[name], gradient, where) if name in sums else gradient
            sums[name] = self._overflows.rounded(total, wide or total.dtype, where)
        if HISTOGRAM in results:
            sums[HISTOGRAM] = sums.get(HISTOGRAM, 0) + results[HISTOGRAM]

    @property
    def _running_mean(self) -> bool:
        options = self._options
        return (
            options.accumulationAndReplicationReductionType == ReductionType.Mean
            and options.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running
        )

    def _step(self, sums: dict[str, np.ndarray], last: Arrays) -> dict[str, np.ndarray]:
        """Update every replica from the summed gradients, and return the first's variables."""
        options, scale = self._options, self._loss_scale
        scaling, counts = options.automaticLossScalingSettings, sums.pop(HISTOGRAM, None)
        count = self.accumulationFactor * options.getGlobalReplicationFactor()
        if self._running_mean and count > 1:
            sums = {name: total / np.float32(count) for name, total in sums.items()}
        elif options.accumulationAndReplicationReductionType == ReductionType.Mean:
            scale *= count
        variables = dict(self._replica_weights[0])
        outer.run(self._outer, variables, sums, last, self._overflows)
        updates.apply(self._optimizer, variables, sums, scale, self._overflows)
        if counts is not None and self._steps % scaling.updatePeriod == 0:
            variables[FACTOR] = loss_scaling.next_factor(scaling, variables[FACTOR], counts)
        self._steps += 1
        changed = {
            name: variables[name] for name in (*self._trained, *self._state, *outer.written(self._outer).values())
        }
        self._replica_weights = [{**own, **changed} for own in self._replica_weights]
        return variables

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        self._optimizer.check_replacement(optimizer)
        self._optimizer = optimizer.snapshot()
        instances.current().engine_run()

    def weightsFromHost(self) -> None:
        super().weightsFromHost()
        self._loaded = True

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every instance the host weights of one. weightsFromHost then takes them to the device."""
        job = instances.current()
        for name, array in self._host_weights.items():
            self._host_weights[name] = job.allreduce_sum(array if job.index == rootRank else np.zeros_like(array))

    def setRandomSeed(self, seedValue: int) -> None:
        super().setRandomSeed(seedValue)
        self._random = np.random.default_rng([seedValue, self._options.globalReplicaOffset])

    def _is_random(self, engine: Engine) -> bool:
        return engine.is_random or bool(self._masks)

    def _check_writable(self) -> None:
        """constantWeights is for inference only."""
