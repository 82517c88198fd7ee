"""The choice of PopART module and device: the only place where the simulator and the SDK differ."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import threading
from typing import Any
from weakref import WeakValueDictionary

from ipu import custom_ops, sdk
from ipu.errors import DeviceError
from ipu.files import cache_dir
from ipu.ir.flat import Model
from ipu.ir.record import record_of
from ipu.ir.serde import to_onnx

KINDS = ("auto", "sim", "ipu", "ipu-model")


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

    def prepare(self, model: Model, options: Any) -> None:
        """Load the model's custom ops, and have PopART keep what it compiles."""
        module = model.module
        folders = {custom_ops.folder_of(node.domain, node.op) for node in module.graph.walk() if record_of(node).custom}
        libraries = [custom_ops.build(folder, sdk=self.kind != "sim") for folder in folders]
        for library in libraries:
            library.load()
        if self.kind == "ipu":
            # PopART's own key leaves out custom ops, codelets and the values of weights and constants, though they
            # are compiled into the program (willow/src/ir.cpp). So they choose the folder.
            weights = dict.fromkeys((value.weight for value in module.weights()), ("", 0))
            key = hashlib.sha256(to_onnx(module, weights).SerializeToString())
            for chunk in (chunk for value in module.weights() for chunk in value.weight.chunks()):
                key.update(chunk.view("uint8").data)
            key.update(" ".join(sorted(library.digest for library in libraries)).encode())
            root = os.environ.get("POPART_CACHE_DIR") or cache_dir() / "engines"
            options.enableEngineCaching, options.cachePath = True, os.path.join(root, key.hexdigest()[:16])

    def close(self) -> None:
        self.loaded.clear()
        while self._held:
            self._held.popitem()[1].detach()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ipus_to_acquire(ipus: int, replicas: int) -> int:
    """IPUs for each replica. Hardware comes in powers of two, so a model on 3 IPUs holds 4."""
    if not isinstance(replicas, int) or replicas < 1 or replicas & (replicas - 1):
        raise DeviceError(f"IPUs are acquired in powers of two, so replicas must be 1, 2, 4, 8, ..., not {replicas!r}")
    each = 1 << (ipus - 1).bit_length()
    if each * replicas > sdk.MAX_IPUS:
        raise DeviceError(
            f"{replicas} replicas x {each} IPUs is more than the {sdk.MAX_IPUS} that one process can hold. "
            "Share the replicas between processes, with `run_ipu.sh --instances`."
        )
    return each
