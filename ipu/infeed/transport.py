"""Moving batches while the program runs: the enqueue ops on one side, and Session on the other."""

from __future__ import annotations

import threading
import weakref
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.builder.graph import HostOp
from ipu.builder.tensor import Tensor
from ipu.errors import Error, ShapeError
from ipu.infeed.channel import Channel, InfeedClosed
from ipu.infeed.partition import Region
from ipu.ir.dtypes import convert


class Lane(NamedTuple):
    """The way to one core of one replica. `cuts[element]` is the region of the shard that goes there."""

    shard: int
    replica: int
    core: int
    cuts: dict[int, Region]


class Transport:
    """A bounded channel for each lane. Session finds it in `graph.infeeds`."""

    def __init__(self, lanes: Sequence[Lane], depth: int) -> None:
        self.lanes = lanes
        self.replicas = lanes[-1].replica + 1
        self.channels: list[Channel[list[np.ndarray]]] = [Channel(depth) for _ in lanes]
        self.names: dict[tuple[int, int], str] = {}  # (core, element) to the placeholder that it fills
        self.enqueuing, self._dequeuing = threading.Lock(), threading.Lock()
        self._producers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    @property
    def inputs(self) -> list[str]:
        return list(self.names.values())

    def dequeue(self) -> list[dict[str, np.ndarray]]:
        """Wait for the next batch, and return each replica's feeds."""
        feeds: list[dict[str, np.ndarray]] = [{} for _ in range(self.replicas)]
        with self._dequeuing:
            # Take nothing until all has come, so that an interrupted wait leaves the lanes in step.
            for channel in self.channels:
                channel.wait()
            for lane, channel in zip(self.lanes, self.channels):
                for element, part in zip(lane.cuts, channel.get()):
                    if (lane.core, element) in self.names:
                        feeds[lane.replica][self.names[lane.core, element]] = part
        return feeds

    def finish(self, error: BaseException | None = None) -> None:
        for channel in self.channels:
            channel.finish(error)

    def close(self) -> None:
        for channel in self.channels:
            channel.close()

    @contextmanager
    def producing(self) -> Iterator[None]:
        """Hand the consumer any exception of this block, or the one that later kills this thread."""
        thread = threading.current_thread()
        if thread is not threading.main_thread() and thread not in self._producers:
            self._producers.add(thread)
            _watch(thread, self)
        try:
            yield
        except BaseException as error:
            self.finish(error)
            raise


_fed_by: weakref.WeakKeyDictionary[threading.Thread, weakref.WeakSet[Transport]] = weakref.WeakKeyDictionary()


def _watch(thread: threading.Thread, transport: Transport) -> None:
    """A TPU program's producer is a bare thread, and only threading.excepthook learns why one has died."""
    _fed_by.setdefault(thread, weakref.WeakSet()).add(transport)
    if not isinstance(threading.excepthook, _HandOver):
        threading.excepthook = _HandOver(threading.excepthook)


class _HandOver:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, death: Any) -> None:
        transports = _fed_by.get(death.thread, ())
        for transport in transports:
            transport.finish(death.exc_value)
        # Being told that the queue has closed is how an endless producer is meant to stop.
        if not (transports and isinstance(death.exc_value, InfeedClosed)):
            self.previous(death)


class Source(NamedTuple):
    """A placeholder or an array, and the region of it that is one element of one shard."""

    value: Tensor | np.ndarray
    region: Region

    def read(self, feeds: Mapping[str, Any]) -> np.ndarray:
        if not isinstance(self.value, Tensor):
            return self.value[self.region]
        name, info = self.value.name, self.value.info
        if name not in feeds:
            raise Error(f"enqueue: nothing was fed for {name!r}, {info}. The feeds are {list(feeds)}.")
        array = np.asarray(feeds[name])
        if array.shape != info.shape:
            raise ShapeError(f"enqueue: {name!r} has shape {list(info.shape)}, but was fed {list(array.shape)}")
        return array[self.region]


class _Recycler:
    """Copies arrays of one size into memory that earlier copies have left: fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._free: list[bytearray] = []

    def copy(self, array: np.ndarray) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            memory = bytearray(array.nbytes)
        flat = np.frombuffer(memory, array.dtype)
        # Every view of the copy keeps `flat` alive, so the memory is reused only when nobody can see it.
        weakref.finalize(flat, self._free.append, memory)
        copy = flat.reshape(array.shape)
        copy[...] = array
        return copy


class EnqueueOp(HostOp):
    """Sends one core its parts of a batch, waiting while that core's queue is full."""

    def __init__(
        self, transport: Transport, lane: int, sources: Sequence[Source], device: str, device_ordinal: int
    ) -> None:
        self.device, self.device_ordinal = device, device_ordinal
        self._transport, self._channel = transport, transport.channels[lane]
        self._cuts = [(sources[element], cut, _Recycler()) for element, cut in transport.lanes[lane].cuts.items()]

    def evaluate(self, feeds: Mapping[str, Any] | None = None) -> list[np.ndarray]:
        """The arrays that this op would send, given feeds by name. They are copies."""
        parts = []
        for source, cut, recycler in self._cuts:
            part = source.read(feeds or {})[cut]
            what = f"enqueue: the feed for {getattr(source.value, 'name', '')!r}"
            parts.append(recycler.copy(convert(part, source.value.dtype, what)))
        return parts

    def run(self, feeds: Mapping[str, Any]) -> None:
        with self._transport.producing():
            self._channel.put(self.evaluate(feeds))


class EnqueueOps(list, HostOp):
    """A queue's enqueue ops. Run together, they keep a batch whole however many threads are producing."""

    def __init__(self, transport: Transport, ops: Sequence[EnqueueOp]) -> None:
        super().__init__(ops)
        self._transport = transport

    def run(self, feeds: Mapping[str, Any]) -> None:
        with self._transport.producing():
            batch = [op.evaluate(feeds) for op in self]
            with self._transport.enqueuing:
                for op, parts in zip(self, batch):
                    op._channel.put(parts)
