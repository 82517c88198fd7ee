"""What a session can run: the compiler is asked for each program, which is then started on the device."""

from __future__ import annotations

import warnings
from typing import Any, Collection, NamedTuple, Sequence

from ipu import instances
from ipu.builder.graph import Graph, HostSubgraph
from ipu.builder.optimizers import Accumulator
from ipu.compiler import Bundle, Settings
from ipu.compiler.bundle import Subgraph
from ipu.compiler.compilation import prepare
from ipu.compiler.training import compile_training
from ipu.errors import Error
from ipu.ir.extents import Extents
from ipu.ir.record import assignments
from ipu.runtime.device import Device
from ipu.runtime.executable import Executable
from ipu.runtime.feeds import Feeder
from ipu.runtime.training import GraphTrainer, PopartTrainer


class Request(NamedTuple):
    """The arguments of a Session that decide its programs."""

    source: Graph | Bundle
    names: Sequence[str]
    ipus: int | str | None
    precision: str
    replicas: int
    batches_per_step: int | None
    training: tuple[Any, Accumulator, bool] | None  # the loss, the optimizer, and whether to recompute
    settings: Settings | None = None


class Entry(NamedTuple):
    executable: Executable
    turn: int  # its number among the entry points of its program
    feeder: Feeder
    fetches: Any  # nested names of anchors
    extents: Extents | None = None


class Entries:
    """The named entry points are one program. Those that a host subgraph uses start when it first does."""

    def __init__(self, request: Request, fetches: Any, device: Device) -> None:
        source, names = request.source, request.names
        self._request, self._device = request, device
        self._unused = source.model.inputs if isinstance(source, Graph) else ()
        self.started: dict[str, Entry] = {}
        self.hosts: dict[str, HostSubgraph] = {}
        options: dict[str, Any] = {"ipus": request.ipus, "precision": request.precision, "settings": request.settings}
        if request.training:
            replicas = request.replicas * instances.current().count
            subgraph = compile_training(source, fetches, names[0], *request.training, replicas=replicas, **options)
            trainer = (GraphTrainer if subgraph.target.trains_in_graph else PopartTrainer)(
                subgraph, device, request.replicas
            )
            trainer.start()
            self.started[names[0]] = Entry(trainer, 0, self._feeder(subgraph, *subgraph.signatures), trainer.fetches)
            return
        ready = isinstance(source, Bundle) and fetches is None and list(options.values()) == [None, "float32", None]
        if isinstance(source, Bundle) and source.subgraph(source.main).target.tensor_parallel > 1:
            ready = ready and request.replicas == 1  # the compiler judges any other number
        options["replicas"] = request.replicas
        self._bundle = bundle = source if isinstance(source, Bundle) and ready else prepare(source, fetches, **options)
        self.hosts = {name: bundle.host_subgraphs[name] for name in names if name in bundle.host_subgraphs}
        on_device = [name for name in names if name not in self.hosts]
        if on_device:
            self._start(bundle.sharing_state(on_device) if self.hosts else on_device)

    def get(self, name: str) -> Entry:
        if name not in self.started:
            self._start(self._bundle.sharing_state([name]))
        return self.started[name]

    def _start(self, names: Sequence[str]) -> None:
        subgraph = self._bundle.subgraph(names)
        executable = Executable(subgraph, self._device, self._request.replicas, self._request.batches_per_step)
        if len(names) > 1 and executable.copies > 1 and assignments(subgraph.module.graph):
            warnings.warn(
                "Each replica has its own variables, and a micro-batch runs on one replica. What one subgraph "
                f"assigns reaches all {executable.replicas} only if you stream it as many micro-batches.",
                stacklevel=2,
            )
        executable.start()
        for turn, name in enumerate(subgraph.signatures):
            feeder = self._feeder(subgraph, name)
            self.started[name] = Entry(executable, turn, feeder, subgraph.anchors(name), subgraph.extents(name))

    def _feeder(self, subgraph: Subgraph, name: str) -> Feeder:
        offered = {value.name: value.info for value in subgraph.source.entries[name].inputs}
        read = {value.name for value in subgraph.module.graph.inputs}  # unrolling can show that one is not needed
        inputs = {key: info for key, info in offered.items() if key in read}
        return Feeder(inputs, subgraph.signatures[name].feeds, [*self._unused, *offered])

    @property
    def executables(self) -> Collection[Executable]:
        return dict.fromkeys(entry.executable for entry in self.started.values())

    @property
    def only(self) -> Executable:
        if len(self.executables) != 1:
            raise Error(
                f"This session's host subgraph has started {len(self.executables)} programs so far, not one. "
                "`bundle.subgraph(name)` has each one's `onnx` and `plan`."
            )
        return next(iter(self.executables))
