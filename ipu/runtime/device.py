"""The choice of PopART module and device: the only place where the simulator and the SDK differ."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Iterator
from weakref import WeakValueDictionary

from ipu import cache, custom_ops, instances, sdk
from ipu.errors import DataError, DeviceError, ShapeError
from ipu.forks import parent_only
from ipu.ir.flat import Model
from ipu.ir.record import record_of
from ipu.ir.serde import to_onnx
from ipu.sdk import ipus_to_acquire

KINDS = ("auto", "sim", "ipu", "ipu-model")


def _is(error: BaseException, name: str) -> bool:
    """By name, since the SDK's PopART and the simulator each have a class of their own."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def is_fault_of_input(error: BaseException) -> bool:
    """Whether a run failed because of what it was fed, so that the next may succeed."""
    return isinstance(error, (DataError, ShapeError)) or _is(error, "poplar_application_runtime_error")


def is_device_lost(error: BaseException) -> bool:
    """Whether the IPUs must be attached or reset before they run anything again."""
    return _is(error, "poplar_system_runtime_error")


class Device:
    """IPUs that several sessions take turns on. A session's program and variables are loaded again for its turn."""

    def __init__(self, kind: str = "auto") -> None:
        if kind not in KINDS:
            raise DeviceError(f"{kind!r} is not a device; choose one of {', '.join(KINDS)}")
        if kind == "auto":
            kind = "ipu" if sdk.enabled() else "sim"
            reason = (
                "IPUs, since a Poplar SDK is enabled"
                if sdk.enabled()
                else "the simulator, since no Poplar SDK is enabled"
            )
            print(f"Running on {reason}.", file=sys.stderr)
        self.kind = kind
        self.popart: Any = importlib.import_module("ipu.sim.popart") if kind == "sim" else sdk.import_popart()
        self._held: dict[int, Any] = {}
        self._process = os.getpid()
        parent_only(self)
        self.lock = threading.RLock()  # held by a session for as long as it uses the IPUs
        self.loaded: WeakValueDictionary[int, Any] = WeakValueDictionary()  # the Executable on each of `_held`

    def acquire(self, ipus: int, replicas: int) -> Any:
        """PopART's DeviceInfo for `replicas` copies of a model that uses `ipus` IPUs."""
        each = ipus_to_acquire(ipus, replicas)
        if each * replicas not in self._held:
            self._held[each * replicas] = self._acquire(each, each * replicas)
        return self._held[each * replicas]

    def _acquire(self, per_replica: int, total: int) -> Any:
        manager = self.popart.DeviceManager()
        if self.kind == "ipu-model":
            # The default is 4 tiles (popart: willow/include/popart/defaulttilecount.hpp).
            return manager.createIpuModelDevice({"numIPUs": total, "tilesPerIPU": sdk.TILES})
        if self.kind == "ipu" and os.environ.get("POPDIST_NUM_TOTAL_REPLICAS"):
            instances.current().start()
            # poprun has set IPUs aside for each instance (examples at 69f35e67: nlp/bert/popart/utils/device.py).
            popdist = importlib.import_module("popdist")
            if not popdist.checkNumIpusPerReplica(per_replica):
                raise DeviceError(
                    f"The model takes {per_replica} IPUs a replica, but poprun was given "
                    f"--ipus-per-replica {popdist.getNumIpusPerReplica()}."
                )
            return manager.acquireDeviceById(popdist.getDeviceId(per_replica))
        found = manager.tryAcquireAvailableDevice(total)  # None if none is free (popart_core/popart.cpp)
        if found is None:
            raise DeviceError(
                f"No device of {total} IPUs is free. `gc-monitor` shows who holds them and `ipu doctor` checks the "
                'partition; device="sim" needs none.'
            )
        return found

    def prepare(self, model: Model, options: Any, chip: str = "bow") -> None:
        """Load the model's custom ops, and have PopART keep what it compiles."""
        module = model.module
        folders = {custom_ops.folder_of(node.domain, node.op) for node in module.graph.walk() if record_of(node).custom}
        libraries = [custom_ops.build(folder, sdk=self.kind != "sim") for folder in folders]
        for library in libraries:
            library.load()
        if self.kind == "ipu":
            # PopART's own key leaves out custom ops, codelets and the values of weights and constants, though they
            # are compiled into the program (willow/src/ir.cpp), and the target's options (devicemanager.cpp). So they
            # choose the folder.
            weights = dict.fromkeys((value.weight for value in module.weights()), ("", 0))
            key = hashlib.sha256(to_onnx(module, weights).SerializeToString())
            for chunk in (chunk for value in module.weights() for chunk in value.weight.stored.chunks()):
                key.update(chunk.view("uint8").data)
            key.update(" ".join(sorted(library.digest for library in libraries)).encode())
            key.update(ascii(sorted(sdk.target_options(chip).items())).encode())
            options.enableEngineCaching, options.cachePath = True, str(cache.folder("engines") / key.hexdigest()[:16])

    @contextmanager
    def compiling(self, options: Any) -> Iterator[None]:
        """One process at a time uses an entry of the engine cache, which PopART writes in place and with no lock.

        Nothing inside may run or load an engine, since that waits for the instances that wait here.
        """
        with cache.lent(Path(options.cachePath)) if self.kind == "ipu" else nullcontext():
            yield

    def close(self) -> None:
        if os.getpid() != self._process:  # the IPUs are the parent's
            return
        self.loaded.clear()
        while self._held:
            self._held.popitem()[1].detach()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
