"""DeviceManager. Every device is the CPU, under the rules of the kind that was asked for."""

from __future__ import annotations

from typing import Any, Mapping

from ipu.builder.enums import Enum
from ipu.engine.errors import NotSimulated, require
from ipu.sdk import MAX_IPUS, TILES

MODEL_TILES = 4  # popart: willow/include/popart/defaulttilecount.hpp
# The IPUs of each device id, numbered as in a partition: each IPU alone, then the pairs, the fours and so on.
_SIZES = [1 << power for power in range(MAX_IPUS.bit_length()) for _ in range(MAX_IPUS >> power)]


class DeviceType(Enum):
    IpuModel, Cpu, Ipu, OfflineIpu, Sim = range(5)


class DeviceConnectionType(Enum):
    Always, OnDemand, Never = range(3)


class DeviceSelectionCriterion(Enum):
    First, Random = range(2)


class SyncPattern(Enum):
    Full, SinglePipeline, ReplicaAndLadder = range(3)


class DeviceInfo:
    def __init__(self, type: DeviceType, numIpus: int, tilesPerIpu: int) -> None:
        require(numIpus >= 1, f"a device needs at least one IPU, not {numIpus}")
        if type in (DeviceType.Ipu, DeviceType.OfflineIpu):
            require(
                numIpus & (numIpus - 1) == 0,
                f"IPUs are acquired in powers of two, so ask for {1 << numIpus.bit_length()} instead of {numIpus}",
            )
        self.type, self.numIpus, self.tilesPerIPU = type, numIpus, tilesPerIpu
        self.id, self.driverIds, self.tilesPerIpu, self.numWorkerContexts = 0, list(range(numIpus)), tilesPerIpu, 6
        self.isAttached = type != DeviceType.OfflineIpu
        self.program: object = None  # stands for the session whose program is loaded

    def attach(self) -> bool:
        require(self.type != DeviceType.OfflineIpu, "an offline device cannot be attached")
        self.isAttached = True
        return True

    tryAttachUntilTimeout = attach

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"popart.DeviceInfo.{name} is not in the simulator")

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def _configured(type: DeviceType, options: Mapping[str, Any], tiles: int, *others: str) -> DeviceInfo:
    known = ("numIPUs", "tilesPerIPU", "ipuVersion", *others)
    for key in options:
        require(key in known, f"{key!r} is not a device option; the options are {', '.join(known)}")
    return DeviceInfo(type, int(options.get("numIPUs", 1)), int(options.get("tilesPerIPU", 0)) or tiles)


def device_id(ipus: int, index: int) -> int:
    """Of the `index`th device that has room for `ipus`."""
    require(ipus <= MAX_IPUS, f"a device has at most {MAX_IPUS} IPUs, not {ipus}")
    size = 1 << (ipus - 1).bit_length()
    return _SIZES.index(size) + index % _SIZES.count(size)


class DeviceManager:
    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        return DeviceInfo(DeviceType.Ipu, numIpus, tilesPerIpu or TILES)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        require(id in range(len(_SIZES)), f"there is no device {id}; the ids are 0 to {len(_SIZES) - 1}")
        device = self.acquireAvailableDevice(_SIZES[id])
        device.id = id
        return device

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """One device of any size that hardware comes in."""
        return [] if numIpus & (numIpus - 1) else [DeviceInfo(deviceType, numIpus, tilesPerIPU or TILES)]

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"popart.DeviceManager.{name} is not in the simulator")

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Nothing here is ever busy, so nothing waits."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, 1, 1)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        return _configured(DeviceType.IpuModel, options, MODEL_TILES, "compileIPUCode")

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        return _configured(DeviceType.OfflineIpu, opts, TILES, "syncPattern", "gatewayMode")
