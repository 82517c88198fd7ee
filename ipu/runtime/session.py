"""Session: feed micro-batches, get results. Steps, padding and replicas are worked out here."""

from __future__ import annotations

import os
from contextlib import closing
from numbers import Integral
from typing import Any, Generator, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ipu import instances
from ipu.builder.graph import Graph, HostOp
from ipu.builder.ops.creation import Operation
from ipu.builder.optimizers import Accumulator
from ipu.builder.tensor import Tensor
from ipu.compiler import Bundle, Plan, Settings
from ipu.errors import Error
from ipu.infeed import prefetch
from ipu.ir.names import ByName
from ipu.nested import leaves, map_leaves
from ipu.runtime.device import Device
from ipu.runtime.entries import Entries, Entry, Request
from ipu.runtime.executable import Executable, Step
from ipu.runtime.feeds import by_name
from ipu.runtime.training import Trainer

_RUNNABLE = (Tensor, Operation, HostOp)


class Session:
    """A model compiled for a device.

    Args:
        source: a Graph or a Bundle.
        fetches: a tensor, or nested dicts, lists and tuples of them. Results have the same structure.
        device: "auto", "sim", "ipu", "ipu-model", or a Device to share with other sessions.
        ipus: split each replica over this many IPUs, or "auto" for the fewest that fit.
        replicas: copies of the model that take micro-batches in turn. By default one, or those that a Bundle was
            planned for, divided among the instances. A model with `bF.per_replica` weights is one copy.
        subgraph: which of the source's named subgraphs to run. Several in a list share their variables.
        loss, optimizer: train the graph's variables to lower this scalar, with one of `bF.optimizers`. For a
            Bundle that was compiled for training, `loss` is the name of that fetch.
        recompute: in training, compute activations again for the backward pass instead of keeping them.
        precision: "float16" converts the model as `ipu.compile` does. Weights that are trained stay float32.
        batches_per_step: micro-batches that a replica runs between two calls from the host. More keep a
            pipeline fuller, and make `run` slower, since it pads one step.
        settings: how PopART is to use memory. A Bundle keeps its own unless these are given.
    """

    def __init__(
        self,
        source: Graph | Bundle,
        fetches: Any = None,
        *,
        device: str | Device = "auto",
        ipus: int | str | None = None,
        replicas: int | None = None,
        subgraph: str | Sequence[str] = "default",
        loss: Tensor | str | None = None,
        optimizer: Any = None,
        recompute: bool = False,
        precision: str = "float32",
        batches_per_step: int | None = None,
        settings: Settings | None = None,
    ) -> None:
        if not isinstance(source, (Graph, Bundle)):
            raise Error(f"A Session runs a Graph or a Bundle, not a {type(source).__name__}. See ipu.compile.")
        if (loss is None) != (optimizer is None) or (recompute and loss is None):
            raise Error("To train, give both `loss` and `optimizer`. `recompute` is for training only.")
        if loss is not None and batches_per_step:
            raise Error("A training step is one update, so use bF.optimizers.Accumulator instead of batches_per_step.")
        if replicas is None:
            planned = source.subgraph(source.main).target.replicas if isinstance(source, Bundle) else 1
            replicas = max(planned // instances.current().count, 1)
        replicas = _count("replicas", replicas)
        batches_per_step = None if batches_per_step is None else _count("batches_per_step", batches_per_step)
        self._names = [subgraph] if isinstance(subgraph, str) else list(dict.fromkeys(subgraph))
        if not self._names or (loss is not None and len(self._names) > 1):
            raise Error(f"A session needs a subgraph, and one that trains takes only one; got {subgraph!r}.")
        self._main = self._names[0] if len(self._names) == 1 else "default"
        training = None if loss is None else (loss, Accumulator(optimizer, 1), recompute)
        self._device = device if isinstance(device, Device) else Device(device)
        self._owns_device = self._device is not device
        self._infeeds = list(source.infeeds) if isinstance(source, Graph) else []
        self._lock, self._closed = self._device.lock, False
        self._process = os.getpid()
        self.device = self._device.kind
        self.replicas = self._infeeds[0].replicas if self._infeeds and replicas == 1 else replicas
        self._request = Request(
            source, self._names, ipus, precision, self.replicas, batches_per_step, training, settings
        )
        self._entries: Entries | None = None
        # As in TensorFlow, a graph with an infeed may wait for the first `run` to name its fetches.
        if fetches is not None or not self._infeeds or source.subgraphs:
            self._bind(fetches)

    def _bind(self, fetches: Any = None) -> Entries:
        self._check_open()
        if self._entries is None:
            try:
                self._entries = Entries(self._request, fetches, self._device)
            except BaseException:
                if self._owns_device:
                    self._device.close()
                raise
        return self._entries

    def _name(self, subgraph: str | None) -> str:
        name = self._main if subgraph is None else subgraph
        if name not in self._names:
            problem = "Name one with `subgraph=`" if subgraph is None else f"{name!r} is not one of them"
            raise Error(f"This session runs the subgraphs {', '.join(map(repr, self._names))}. {problem}.")
        return name

    def run(self, feeds: Any = None, feed_dict: Any = None, *, subgraph: str | None = None) -> Any:
        """Run one micro-batch and return the fetches, of `subgraph` if the session has several.

        With an infeed, the first argument is instead what to run, as in TensorFlow: an enqueue op, which
        takes `feed_dict`, or fetches, which wait for the queue and have a first axis of replicas if there
        are several. With both, the enqueue op runs first.
        """
        self._check_open()
        name = self._name(subgraph)
        arrays = type(feeds) is dict and type(next(iter(feeds.values()), None)) is np.ndarray
        if not arrays or feed_dict or self._infeeds or self._entries is None or name in self._entries.hosts:
            return self._run_anything(name, feeds, feed_dict)
        executable, turn, feeder, fetches, extents = self._entries.started[name]
        with self._lock:
            self._check_open()
            results = executable.run_one(feeder(feeds), turn)
            return map_leaves((extents.finished(results) if extents else results).get, fetches)

    def _run_anything(self, name: str, feeds: Any, feed_dict: Any) -> Any:
        wanted, fetches = [leaf for _, leaf in leaves(feeds, whole=HostOp)], None
        if wanted and all(isinstance(leaf, _RUNNABLE) for leaf in wanted):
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
            entries = self._bind([leaf for leaf in wanted if not isinstance(leaf, HostOp)] if host_ops else fetches)
            if name in entries.hosts:
                return entries.hosts[name](given, lambda other, many: self._stream(entries.get(other), many))
        entry = entries.get(name)
        names = entry.fetches if fetches is None else map_leaves(lambda fetch: _anchor_of(fetch, entry), fetches)
        results = [result for step in _steps(entry, self._dequeue(entry, given)) for result in self._run(entry, step)]
        if len(results) == 1:
            return map_leaves(results[0].get, names)
        return map_leaves(lambda name: name and np.stack([result[name] for result in results]), names)

    def _dequeue(self, entry: Entry, given: dict[str, Any]) -> list[dict[str, Any]]:
        """The feeds of each replica: `given`, and the next item of every infeed that it leaves needed."""
        needed = entry.feeder.inputs.keys() - given.keys()
        items = [infeed.dequeue() for infeed in self._infeeds if not needed.isdisjoint(infeed.inputs)]
        if len({len(shards) for shards in items}) > 1:
            raise Error("The graph's infeeds address different numbers of replicas")
        return [{k: v for part in (*parts, given) for k, v in part.items()} for parts in zip(*items)] or [given]

    def stream(self, feeds: Iterable[Any], *, subgraph: str | None = None) -> Iterator[Any]:
        """Yield the fetches for each of `feeds`, in order. A thread prepares the next step while the device works."""
        entries, name = self._bind(), self._name(subgraph)
        if name in entries.hosts:
            yield from (self.run(each, subgraph=name) for each in self._while_open(feeds))
        else:
            yield from self._stream(entries.get(name), feeds)

    def _stream(self, entry: Entry, feeds: Iterable[Any]) -> Iterator[Any]:
        # Training reads no feed ahead, so that a checkpoint can say how many it has used.
        ahead, feeds = self._request.training is None, self._while_open(feeds)
        with prefetch(_steps(entry, feeds), depth=1) if ahead else closing(_steps(entry, feeds)) as steps:
            for step in steps:
                for result in self._run(entry, step):
                    yield map_leaves(result.get, entry.fetches)

    def _while_open(self, feeds: Iterable[Any]) -> Iterator[Any]:
        """A feed that was taken after `close` would be lost to whatever reads the user's iterator next."""
        self._check_open()
        for each in feeds:
            yield each
            self._check_open()

    def _run(self, entry: Entry, step: Step) -> Iterable[dict[str, np.ndarray]]:
        with self._lock:
            self._check_open()
            results = entry.executable.run(step)
        return map(entry.extents.finished, results) if entry.extents else results  # those before a fault still count

    @property
    def _executables(self) -> list[Executable]:
        return list(self._entries.executables) if self._entries else []

    @property
    def onnx(self) -> onnx.ModelProto:
        """The model that PopART got."""
        return self._bind().only.subgraph.onnx

    @property
    def plan(self) -> Plan:
        """The stages of that model, with their estimated time and memory."""
        return self._bind().only.subgraph.plan

    @property
    def step_size(self) -> int:
        """How many micro-batches the device takes at once. Streaming fewer leaves part of a step to padding."""
        return self._executables[0].step_size if self._entries and not self._entries.hosts else 1

    def weights(self) -> dict[str, np.ndarray]:
        """The present value of each variable that the fetches use, by name.

        In a tensor-parallel model, one that is divided or assigned has a first axis of replicas.
        """
        with self._lock:
            self._check_open()
            return ByName(item for executable in self._executables for item in executable.weights().items())

    def _trainer(self) -> Trainer:
        self._check_open()
        for executable in self._executables:
            if isinstance(executable, Trainer):
                return executable
        raise Error("This session does not train, or has not yet run. Give Session a `loss` and an `optimizer`.")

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
            return ByName(map_leaves(np.asarray, self._trainer().optimizer_state()))

    def state(self) -> dict[str, np.ndarray]:
        """All that training has changed: weights, the optimizer's slots, the step, and any partial step.

        It is a flat dict of arrays: `version` (1), `step`, `weights/NAME`, `optimizer/NAME/SLOT`, and for an unfinished
        step `progress` and `pending/INPUT`.
        """
        with self._lock:
            return self._trainer().state()

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Go on from what `state` returned, exactly as that session would have."""
        with self._lock:
            self._trainer().load_state(state)

    def profile(self) -> dict[str, Any]:
        """How the session runs. On the simulator, `custom_ops` has the figures of each such op's last run.

        It also has `device`, `ipus`, `stages`, `replicas` and `step_size`.
        """
        with self._lock:
            self._check_open()
            common = {"device": self.device, "replicas": self.replicas}
            started = self._entries.started if self._entries else {}
            profiles = {name: {**common, **entry.executable.profile()} for name, entry in started.items()}
            if self._entries and self._entries.hosts:
                return {**common, "subgraphs": profiles}
            return next(iter(profiles.values()), {**common, "ipus": 1, "stages": 1, "step_size": 1, "custom_ops": []})

    def _check_open(self) -> None:
        if self._closed:
            raise Error("The session is closed")

    def close(self) -> None:
        """Wake whatever waits on an infeed, and release the device. A forked child leaves both to its parent."""
        if os.getpid() != self._process:  # a thread that the child lacks may hold any of the locks
            self._closed = True
            return
        for infeed in self._infeeds:
            infeed.close()
        with self._lock:
            for executable in self._executables:
                executable.stop()
            self._closed, self._entries = True, None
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


def _anchor_of(fetch: Tensor | Operation | HostOp, entry: Entry) -> str | None:
    if not isinstance(fetch, Tensor):
        return None
    anchors = entry.executable.subgraph.output_names(entry.turn)
    for name in (fetch.name, f"{fetch.name}/fetched"):  # an input or a weight is fetched through an Identity
        if name in anchors:
            return anchors[name]
    raise Error(f"{fetch!r} is not among the fetches that this session was compiled for. Pass it to Session.")


def _steps(entry: Entry, feeds: Iterable[Any]) -> Generator[Step, None, None]:
    """Copy feeds into steps. If one fails, those before it still run, and the error follows their results."""
    step = None
    try:
        for batch in feeds:
            arrays = entry.feeder(batch)
            step = step or entry.executable.new_step(entry.feeder.inputs, entry.turn)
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
