"""Session: feed micro-batches, get results. Steps, padding and replicas are worked out here."""

from __future__ import annotations

from contextlib import closing
from numbers import Integral
from typing import Any, Generator, Iterable, Iterator, Mapping

import numpy as np

from ipu.builder.graph import Graph, HostOp
from ipu.builder.ops.creation import Operation
from ipu.builder.optimizers import Accumulator, PopartOptimizer
from ipu.builder.tensor import Tensor
from ipu.compiler import Bundle, compile
from ipu.errors import Error
from ipu.infeed import prefetch
from ipu.nested import leaves, map_leaves
from ipu.runtime.device import Device
from ipu.runtime.executable import Executable, Step
from ipu.runtime.feeds import Feeder, by_name
from ipu.runtime.graph_training import GraphTrainer
from ipu.runtime.host import HostRunner
from ipu.runtime.training import PopartTrainer, Trainer, plan_training


class Session:
    """A model compiled for a device.

    Args:
        source: a Graph or a Bundle.
        fetches: a tensor, or nested dicts, lists and tuples of them. Results have the same structure.
        device: "auto", "sim", "ipu", "ipu-model", or a Device to share with other sessions.
        ipus: split each replica over this many IPUs, or "auto" for the fewest that fit.
        replicas: copies of the model that take micro-batches in turn.
        subgraph: which of the source's named subgraphs to run.
        loss, optimizer: train the graph's variables to lower this scalar, with one of `bF.optimizers`.
        recompute: in training, compute activations again for the backward pass instead of keeping them.
        precision: "float16" converts the model as `ipu.compile` does. Weights that are trained stay float32.
        batches_per_step: micro-batches that a replica runs between two calls from the host. More keep a
            pipeline fuller, and make `run` slower, since it pads one step.
    """

    def __init__(
        self,
        source: Graph | Bundle,
        fetches: Any = None,
        *,
        device: str | Device = "auto",
        ipus: int | str | None = None,
        replicas: int = 1,
        subgraph: str = "default",
        loss: Tensor | None = None,
        optimizer: Any = None,
        recompute: bool = False,
        precision: str = "float32",
        batches_per_step: int | None = None,
    ) -> None:
        if not isinstance(source, (Graph, Bundle)):
            raise Error(f"A Session runs a Graph or a Bundle, not a {type(source).__name__}. See ipu.compile.")
        if (loss is None) != (optimizer is None) or (recompute and loss is None):
            raise Error("To train, give both `loss` and `optimizer`. `recompute` is for training only.")
        if loss is not None and batches_per_step:
            raise Error("A training step is one update, so use bF.optimizers.Accumulator instead of batches_per_step.")
        replicas = _count("replicas", replicas)
        batches_per_step = None if batches_per_step is None else _count("batches_per_step", batches_per_step)
        self._training = None if loss is None else (loss, Accumulator(optimizer, 1), recompute)
        self._device = device if isinstance(device, Device) else Device(device)
        self._owns_device = self._device is not device
        self._infeeds = list(source.infeeds) if isinstance(source, Graph) else []
        self._source, self._ipus, self._name, self._batches = source, ipus, subgraph, batches_per_step
        self._precision = precision
        self._lock = self._device.lock
        self._closed = False
        self._executable: Executable | None = None
        self._host: HostRunner | None = None
        self.device = self._device.kind
        self.replicas = self._infeeds[0].replicas if self._infeeds and replicas == 1 else replicas
        # As in TensorFlow, a graph with an infeed may wait for the first `run` to name its fetches.
        self._bound = False
        if fetches is not None or not self._infeeds or source.subgraphs:
            self._bind(fetches)

    def _bind(self, fetches: Any) -> None:
        source = self._source
        target: dict[str, Any] = {"ipus": self._ipus, "precision": self._precision}
        if self._training:
            loss, optimizer, recompute = self._training
            task = plan_training(source, fetches, self._name, loss, optimizer, recompute, **target)
            kind = PopartTrainer if isinstance(optimizer.optimizer, PopartOptimizer) else GraphTrainer
            self._subgraph, self._executable = task.subgraph, kind(task, self._device, self.replicas)
        else:
            ready = isinstance(source, Bundle) and fetches is None and target == {"ipus": None, "precision": "float32"}
            bundle = source if isinstance(source, Bundle) and ready else compile(source, fetches, **target)
            if self._name in bundle.host_subgraphs:
                options: Any = {"device": self._device, "replicas": self.replicas, "batches_per_step": self._batches}
                function = bundle.host_subgraphs[self._name]
                self._host = HostRunner(function, lambda name: Session(bundle, subgraph=name, **options))
                self._bound = True
                return
            self._subgraph = bundle.subgraph(self._name)
            if self._subgraph.model.outputs:
                self._executable = Executable(self._subgraph.model, self._device, self.replicas, self._batches)
        unused = source.model.inputs if isinstance(source, Graph) else ()
        self._feeder = Feeder(self._subgraph.model, self._subgraph.feeds, unused)
        if self._executable:
            try:
                self._executable.start()
            except BaseException:
                self.close()
                raise
        self._bound = True

    def run(self, feeds: Any = None, feed_dict: Any = None) -> Any:
        """Run one micro-batch and return the fetches.

        With an infeed, the first argument is instead what to run, as in TensorFlow: an enqueue op, which
        takes `feed_dict`, or fetches, which wait for the queue and have a first axis of replicas if there
        are several. With both, the enqueue op runs first.
        """
        wanted, fetches = [leaf for _, leaf in leaves(feeds, whole=HostOp)], None
        if wanted and all(isinstance(leaf, (Tensor, Operation, HostOp)) for leaf in wanted):
            fetches, feeds = feeds, None
        elif feeds is not None and feed_dict:
            raise Error("Session.run was given feeds twice. Put them all in its first argument.")
        given = dict(by_name(feed_dict or {} if feeds is None else feeds))
        host_ops = [leaf for leaf in wanted if isinstance(leaf, HostOp)]
        for host_op in host_ops:
            host_op.run(given)
        if host_ops and len(host_ops) == len(wanted):
            return None
        with self._lock:
            self._check_open()
            if not self._bound:
                self._bind([leaf for leaf in wanted if not isinstance(leaf, HostOp)] if host_ops else fetches)
            if self._host:
                return self._host(given)
        names = self._subgraph.fetches if fetches is None else map_leaves(self._anchor_of, fetches)
        batches = self._dequeue(given)
        results = [result for step in self._steps(batches) for result in self._run(step)]
        if len(results) == 1:
            return _select(names, results[0])
        return _select(names, {name: np.stack([result[name] for result in results]) for name in results[0]})

    def _anchor_of(self, fetch: Tensor | Operation | HostOp) -> str | None:
        if not isinstance(fetch, Tensor):
            return None
        for name in (fetch.name, f"{fetch.name}/fetched"):  # an input or a weight is fetched through an Identity
            if name in self._subgraph.model.outputs:
                return name
        raise Error(f"{fetch!r} is not among the fetches that this session was compiled for. Pass it to Session.")

    def _dequeue(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        """The feeds of each replica: `given`, and the next item of every infeed that it leaves needed."""
        needed = self._feeder.inputs.keys() - given.keys()
        items = [infeed.dequeue() for infeed in self._infeeds if not needed.isdisjoint(infeed.inputs)]
        if len({len(shards) for shards in items}) > 1:
            raise Error("The graph's infeeds address different numbers of replicas")
        return [{k: v for part in (*parts, given) for k, v in part.items()} for parts in zip(*items)] or [given]

    def stream(self, feeds: Iterable[Any]) -> Iterator[Any]:
        """Yield the fetches for each of `feeds`, in order. A thread prepares the next step while the device works."""
        self._check_open()
        if not self._bound:
            self._bind(None)
        if self._host:
            yield from map(self.run, feeds)
            return
        # Training reads no feed ahead, so that a checkpoint can say how many it has used.
        with closing(self._steps(feeds)) if self._training else prefetch(self._steps(feeds), depth=1) as steps:
            for step in steps:
                for result in self._run(step):
                    yield _select(self._subgraph.fetches, result)

    def _steps(self, feeds: Iterable[Any]) -> Generator[Step, None, None]:
        """Copy feeds into steps. If one fails, those before it still run, and the error follows their results."""
        executable, step = self._executable, None
        try:
            for batch in feeds:
                arrays = self._feeder(batch)
                step = step or (executable.new_step() if executable else Step(self._subgraph.model, 1))
                step.add(arrays)
                if step.count == step.size:
                    full, step = step, None
                    yield full
        except Exception:
            if step:
                yield step
            raise
        if step:
            yield step

    def _run(self, step: Step) -> list[dict[str, np.ndarray]]:
        with self._lock:
            self._check_open()
            return self._executable.run(step) if self._executable else [{}]

    @property
    def step_size(self) -> int:
        """How many micro-batches the device takes at once. Streaming fewer leaves part of a step to padding."""
        return self._executable.step_size if self._executable else 1

    def weights(self) -> dict[str, np.ndarray]:
        """The present value of each variable that the fetches use, by name."""
        with self._lock:
            self._check_open()
            if self._host:
                return self._host.weights()
            found = self._executable.weights() if self._executable else {}
        return {name: value for name, value in found.items() if name not in self._subgraph.weight_copies}

    def _trainer(self) -> Trainer:
        self._check_open()
        if not isinstance(self._executable, Trainer):
            raise Error("This session does not train, or has not yet run. Give Session a `loss` and an `optimizer`.")
        return self._executable

    @property
    def step(self) -> int:
        """How many times the weights have been updated."""
        return self._trainer().step

    @property
    def micro_batches_per_step(self) -> int:
        """How many micro-batches this instance feeds for one update."""
        return self._trainer().micro_batches_per_step

    @property
    def learning_rate(self) -> float:
        """The rate of the next update."""
        return self._trainer().optimizer.rate(self.step)

    def optimizer_state(self) -> Any:
        """For each weight that is trained, the optimizer's slots by name, such as "momentum"."""
        with self._lock:
            return map_leaves(np.asarray, self._trainer().optimizer_state())

    def state(self) -> dict[str, np.ndarray]:
        """All that training has changed: weights, the optimizer's slots, the step, and any partial step."""
        with self._lock:
            return self._trainer().state()

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Go on from what `state` returned, exactly as that session would have."""
        with self._lock:
            self._trainer().load_state(state)

    def profile(self) -> dict[str, Any]:
        """How the session runs. On the simulator, `custom_ops` has the figures of each such op's last run."""
        with self._lock:
            self._check_open()
            if self._host:
                return {"device": self.device, "replicas": self.replicas, "subgraphs": self._host.profiles()}
            executable = self._executable
            measure = getattr(executable and executable.session, "customOpProfile", list)
            layout = {key: getattr(executable, key, 1) for key in ("ipus", "stages", "step_size")}
            return {"device": self.device, "replicas": self.replicas, **layout, "custom_ops": measure()}

    def _check_open(self) -> None:
        if self._closed:
            raise Error("The session is closed")

    def close(self) -> None:
        """Wake whatever waits on an infeed, and release the device."""
        for infeed in self._infeeds:
            infeed.close()
        with self._lock:
            self._closed, self._executable = True, None
            if self._host:
                self._host.close()
            if self._owns_device:
                self._device.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise Error(f"{name} must be a whole number above 0, not {value!r}")
    return int(value)


def _select(names: Any, anchors: dict[str, np.ndarray]) -> Any:
    return map_leaves(lambda name: None if name is None else anchors[name], names)
