"""TrainingSession: the backward pass, accumulation over micro-batches and replicas, and the optimizer's step."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Iterator

import numpy as np

from ipu import instances
from ipu.builder.autodiff import differentiate
from ipu.builder.autodiff.walk import connected
from ipu.builder.graph import Graph
from ipu.builder.ir import GRAPHCORE, Info, Model, Node
from ipu.builder.loading import resolve
from ipu.builder.ops.creation import zeros_like
from ipu.builder.opsets import ReductionType
from ipu.builder.tensor import Tensor
from ipu.errors import CompileError
from ipu.sim import checks, pipelines, updates
from ipu.sim.collectives import sum_over_instances
from ipu.sim.dataflow import DataFlow, InputShapeInfo
from ipu.sim.devices import DeviceInfo
from ipu.sim.engine import Engine, variable_updates
from ipu.sim.errors import NotSimulated, popart_exception, require
from ipu.sim.optimizers import Optimizer
from ipu.sim.options import AccumulateOuterFragmentSchedule, MeanReductionStrategy, Patterns, SessionOptions
from ipu.sim.session import Arrays, InferenceSession, StepIO, same_feeds
from ipu.sim.training_ops import convolve_small_maps_by_products

GRADIENT = "Gradient___"
UPDATED = "UpdatedVar___"
PREFIXES = {
    "reservedGradientPrefix": GRADIENT,
    "reservedUpdatedVarPrefix": UPDATED,
    **{f"reserved{name}Prefix": f"{name}___" for name in ("Accl", "Accl1", "Accl2", "Accl3", "Accum", "Step")},
}
_SEED = "LossScale___"


class TrainingSession(InferenceSession):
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
        self._random = np.random.default_rng()
        self._masks: dict[str, float] = {}  # the mask of each Dropout, to its ratio
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)

    def _construct(self, model: Model, patterns: Patterns) -> Model:
        checks.check_limits(resolve(model), patterns)
        require(self._loss in model.info, f"The loss {self._loss!r} is not a tensor of the model")
        loss = model.info[self._loss]
        require(loss.size == 1 and loss.dtype.kind == "f", f"The loss {self._loss!r} must be a scalar, not {loss}")
        saved, anchors = model.variables, self.dataFlow.anchors()
        model.nodes = [new for node in model.nodes for new in self._in_training_mode(node, model)]
        model = model.prune([self._loss, *(a for a in anchors if a in model.info)], variable_updates(model).values())
        for name, array in model.variables.items():
            require(array.dtype.kind == "f", f"Only floating point variables can be trained, and {name!r} is not one")
        self._check_pipeline(model)
        self._stages = {}  # with weights that change only between steps, stages cannot alter a result
        convolve_small_maps_by_products(model)
        self._add_gradients(model, [a[len(GRADIENT) :] for a in anchors if a.startswith(GRADIENT)])
        updates.check_clipping(self._optimizer, self._trained)

        # As in PopART, state that modelToHost saved among the initializers is taken up again.
        state = {}
        for weight in self._trained:
            initial = updates.update_for(self._optimizer, weight, model.variables).initial_state()
            state.update({name: saved.get(name, array) for name, array in initial.items()})
        self._state = list(state)
        # The anchor of a variable is read after the update.
        late = [a for a in anchors if a in model.variables or a not in model.info]
        self._late = {a: a[len(UPDATED) :] if a.startswith(UPDATED) else a for a in late}
        outputs = [*(a for a in anchors if a not in late), *(GRADIENT + name for name in self._trained)]
        weights = model.variables
        model = model.prune(outputs, variable_updates(model).values())
        model.variables = {**weights, **state}
        model.info.update({name: Info.of(array) for name, array in model.variables.items()})
        for anchor, name in self._late.items():
            require(
                name in model.variables,
                f"The anchor {anchor!r} is not a tensor of the model."
                + " Only a tensor that leads to the loss has a gradient." * anchor.startswith(GRADIENT),
            )
            model.info[anchor] = model.info[name]
        return model

    def _in_training_mode(self, node: Node, model: Model) -> list[Node]:
        """Dropout drops, and BatchNormalization with five outputs stores its running statistics."""

        def added(label: str, op: str, inputs: list[str], domain: str = "", **attrs: Any) -> Node:
            name = f"{node.outputs[0]}/{label}"
            model.info[name] = model.info[inputs[0]]
            return Node(op, inputs, [name], {**node.settings, **attrs}, domain, name)

        if node.op == "BatchNormalization":
            pairs = [pair for pair in zip(node.inputs[3:], node.outputs[1:3]) if pair[0] in model.variables]
            return [node, *(added(f"store/{old}", "CopyVarUpdate", [old, new], GRAPHCORE) for old, new in pairs)]
        if node.op == "Dropout":
            mask = f"{node.outputs[0]}/mask"
            self._masks[mask] = node.attrs.get("ratio", 0.5)
            require(0 <= self._masks[mask] < 1, f"{node}: the ratio must be in [0, 1), not {self._masks[mask]}")
            model.info[mask] = model.info[node.inputs[0]]
            kept = [Node("Cast", [mask], [name], {**node.settings, "to": 9}) for name in node.outputs[1:] if name]
            return [Node("Mul", [node.inputs[0], mask], node.outputs[:1], node.settings, name=node.name), *kept]
        return [node]

    def _check_pipeline(self, model: Model) -> None:
        options = self._options
        stages = pipelines.assign_stages(model, options, self._ipus)
        last = max(stages.values(), default=0)
        pipelines.check_depth(2 * last + 1, options, self.dataFlow.batchesPerStep())
        for node, stage in stages.items():
            require(self._loss not in node.outputs or stage == last, f"The loss must be in the last stage, {last}")
        serial = options.accumulateOuterFragmentSettings.schedule == AccumulateOuterFragmentSchedule.Serial
        require(
            not (self._optimizer.clip and options.enablePipelining and serial),
            "To clip gradients in a pipeline, accumulateOuterFragmentSettings.schedule must not be Serial",
        )

    def _add_gradients(self, model: Model, anchored: list[str]) -> None:
        """Add the backward pass, with each gradient that is needed under PopART's name for it."""
        weights = [name for name in model.variables if name not in variable_updates(model)]
        model.info[_SEED] = model.info[self._loss]
        graph = Graph(model)
        sources = [*weights, *(name for name in anchored if name in model.info and model.info[name].dtype.kind == "f")]
        try:
            found = differentiate(Tensor(self._loss, graph), sources, Tensor(_SEED, graph))
        except CompileError as error:
            raise popart_exception(str(error)) from None
        # A weight behind an op such as Floor has a gradient of zeros, and so still decays.
        for name in connected(model, self._loss, sources, stops={"Detach"}):
            if name not in found:
                found[name] = zeros_like(Tensor(name, graph))
        self._trained = dict.fromkeys(name for name in weights if name in found)
        for name in dict.fromkeys(name for name in sources if name in found):
            model.nodes.append(Node("Identity", [found[name].name], [GRADIENT + name]))
            model.info[GRADIENT + name] = model.info[name]

    def run(self, stepio: StepIO, debugName: str = "") -> None:
        self._prepared("run")
        require(self._loaded or not self._host_weights, "Call weightsFromHost() before a training session runs")
        if self._options.enablePipelining and not self._options.enableGradientAccumulation:
            raise NotSimulated("A pipeline without gradient accumulation trains on stale weights. Enable accumulation.")
        super().run(stepio, debugName)

    def _compute(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterator[Arrays]:
        options, count = self._options, self.accumulationFactor * self.replicationFactor
        if engine.collective:
            raise NotSimulated("Collective ops in a training session's own model are not simulated")
        for _ in range(self.dataFlow.batchesPerStep()):
            sums: dict[str, np.ndarray] = {}
            anchors = []
            for results in self._micro_batches(engine, itertools.islice(inputs, count)):
                self._accumulate(sums, results)
                anchors.append({name: results[name] for name in self.dataFlow.anchors() if name in results})
            del results
            before = self._replica_weights[0]
            after = self._step(dict(zip(sums, sum_over_instances(list(sums.values()), options))))
            # Weights change with the last micro-batch of each replica.
            for index, found in enumerate(anchors):
                source = after if index >= count - self.replicationFactor else before
                yield {**found, **{anchor: source[name] for anchor, name in self._late.items()}}

    def _micro_batches(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterator[Arrays]:
        seed = np.full(self._info[_SEED].shape, self._optimizer.getLossScalingVal()) if _SEED in self._info else None
        fixed = {} if seed is None else {_SEED: seed.astype(self._info[_SEED].dtype)}
        pure = not (engine.updates or engine.random or self._masks)
        last = None
        for index, feeds in enumerate(inputs):
            if not (pure and same_feeds(feeds, last)):  # padding repeats a micro-batch
                masks = {name: self._draw(name, ratio) for name, ratio in self._masks.items() if name in self._info}
                results = engine.run({**feeds, **fixed, **masks}, self._replica_weights[index % self.replicationFactor])
            last = feeds
            yield results

    def _draw(self, mask: str, ratio: float) -> np.ndarray:
        shape, dtype = self._info[mask]
        return np.asarray((self._random.random(shape, np.float32) >= ratio) / np.float32(1 - ratio), dtype)

    def _accumulate(self, sums: dict[str, np.ndarray], results: Arrays) -> None:
        """A float16 sum overflows as it would on a device, unless it is a running mean."""
        wide = self._optimizer.settings["Accum"].value or ("float32" if self._running_mean else None)
        for name in self._trained:
            gradient = results[GRADIENT + name]
            with np.errstate(all="ignore"):
                sums[name] = np.asarray(sums[name] + gradient if name in sums else gradient, wide)

    @property
    def _running_mean(self) -> bool:
        options = self._options
        return (
            options.accumulationAndReplicationReductionType == ReductionType.Mean
            and options.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running
        )

    def _step(self, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Update every replica from the summed gradients, and return the first's variables."""
        options, scale = self._options, self._optimizer.getLossScalingVal()
        replicas = options.globalReplicationFactor if options.enableDistributedReplicatedGraphs else None
        count = self.accumulationFactor * (replicas or self.replicationFactor)
        if self._running_mean and count > 1:
            sums = {name: total / np.float32(count) for name, total in sums.items()}
        elif options.accumulationAndReplicationReductionType == ReductionType.Mean:
            scale *= count
        variables = dict(self._replica_weights[0])
        updates.apply(self._optimizer, variables, sums, scale)
        changed = {name: variables[name] for name in (*self._trained, *self._state)}
        self._replica_weights = [{**own, **changed} for own in self._replica_weights]
        return variables

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        self._optimizer.check_replacement(optimizer)
        self._optimizer = optimizer.snapshot()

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

    def _check_writable(self) -> None:
        """constantWeights is for inference only."""

    def _saved_model(self) -> Model:
        model = super()._saved_model()
        state = {name: self._fetched_weights[name] for name in self._state}
        infos = {name: self._info[name] for name in state}
        return replace(model, variables={**model.variables, **state}, info={**model.info, **infos})
