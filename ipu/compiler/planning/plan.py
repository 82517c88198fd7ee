"""A Plan: where each stage runs, with which settings, and the estimates for it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Callable, Mapping

from ipu.compiler.planning.memory import Memory, bounds, verdict
from ipu.compiler.planning.settings import PROPORTIONS, Settings
from ipu.errors import CompileError
from ipu.sdk import TILES


@dataclass(frozen=True)
class Stage:
    """One stage of the pipeline. Times are estimates for one micro-batch."""

    ipu: int
    first: str  # the names of its first and last node
    last: str
    nodes: int
    compute_seconds: float
    link_seconds: float
    host_seconds: float
    sent_bytes: int  # to the next stage

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.link_seconds + self.host_seconds


@dataclass(frozen=True)
class Ipu:
    """One IPU of a replica, at its fullest moment."""

    index: int
    memory: Memory
    largest: list[tuple[str, str, int]]  # its largest tensors at the peak: name, dtype and shape, bytes
    peak: str = ""  # the moment at which it is fullest
    memory_proportion: float = PROPORTIONS[0]
    uneven: int = 0  # what its fullest tile holds beyond the mean, times the tiles
    floor: int = 0  # the bytes of its tensors alone, without code or temporaries

    @property
    def tile_bytes(self) -> int:
        """On its fullest tile."""
        return int((self.memory.total + self.uneven) / TILES)

    @property
    def tile_range(self) -> tuple[int, int]:
        """The least and the most that the fullest tile is likely to hold, by the measured error of the estimates."""
        low, high = bounds(self.memory, self.uneven)
        return int(low / TILES), int(high / TILES)


def step_seconds(interval: float, stages: int, accumulation: int, update: float) -> float:
    """Of one update of the weights. Filling and draining a pipeline take an interval for each stage but one."""
    return (accumulation + stages - 1) * interval + update


@dataclass(frozen=True)
class Plan:
    """Where each stage runs, with estimates in seconds and bytes. `to_json()` and `--json` give the same fields.

    `fits` is false only if the `verdict` is "overflows". `fullest` is the IPU that decides it.
    """

    chip: str
    capacity: int  # bytes on one IPU
    training: bool
    stages: list[Stage]
    ipus: list[Ipu]
    pipelined: bool = True  # otherwise the stages take turns on one micro-batch
    float32: Mapping[str, str] = field(default_factory=dict)  # the nodes that the float16 conversion kept, and why
    settings: Settings = field(default_factory=Settings)
    replicas: int = 1
    recompute: bool = False
    accumulation: int = 1  # micro-batches of each replica in a training step
    update_seconds: float = 0
    tensor_parallel: int = 1  # replicas that work on each micro-batch together, each as the stages and IPUs say
    entry_seconds: Mapping[str, float] = field(
        default_factory=dict
    )  # of each of several; the stages have the slowest's

    def verdict_on(self, ipu: Ipu) -> str:
        return verdict(*bounds(ipu.memory, ipu.uneven), self.capacity)

    @property
    def fullest(self) -> Ipu:
        return max(self.ipus, key=lambda ipu: (self.verdict_on(ipu) == "overflows", ipu.tile_range[1]))

    @property
    def verdict(self) -> str:
        """Either "fits", or "overflows", whatever the likely error of the estimate; and otherwise "tight"."""
        return self.verdict_on(self.fullest) if self.ipus else "fits"

    @property
    def fits(self) -> bool:
        return self.verdict != "overflows"

    @property
    def interval(self) -> float:
        """Estimated seconds between two micro-batches once the pipeline is full: the busiest IPU's time."""
        if not self.pipelined:
            return sum(stage.seconds for stage in self.stages)
        return max((sum(s.seconds for s in self.stages if s.ipu == ipu.index) for ipu in self.ipus), default=0.0)

    @property
    def latency(self) -> float:
        """Estimated seconds for one micro-batch to pass through. The stages move in step."""
        depth = 2 * len(self.stages) - 1 if self.training else len(self.stages)
        return self.interval * (depth if self.pipelined else 1)

    @property
    def throughput(self) -> float:
        """Estimated micro-batches a second, over all replicas. In training it allows for the updates."""
        stages = len(self.stages) if self.training and self.pipelined else 1
        seconds = step_seconds(self.interval, stages, self.accumulation, self.update_seconds)
        return self.replicas * self.accumulation / seconds if seconds > 0 else 0.0

    def to_json(self) -> dict[str, Any]:
        derived = ("fits", "verdict", "interval", "latency", "throughput")
        return {
            **{key: getattr(self, key) for key in (*_PLAIN, *derived)},
            "settings": asdict(self.settings),
            "stages": [{**asdict(stage), "seconds": stage.seconds} for stage in self.stages],
            "ipus": [
                {
                    **vars(ipu),
                    "memory": ipu.memory._asdict(),
                    "bytes": ipu.memory.total,
                    "tile_bytes": ipu.tile_bytes,
                    "tile_range": ipu.tile_range,
                    "verdict": self.verdict_on(ipu),
                }
                for ipu in self.ipus
            ],
            "float32": [{"node": node, "reason": reason} for node, reason in self.float32.items()],
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Plan:
        return cls(
            **{key: record[key] for key in _PLAIN if key in record},
            stages=[Stage(**{key: stage[key] for key in Stage.__dataclass_fields__}) for stage in record["stages"]],
            ipus=list(map(_ipu_from, record["ipus"])),
            float32={each["node"]: each["reason"] for each in record.get("float32", ())},
            settings=Settings(**record.get("settings", {})),
        )


_PLAIN = (
    "chip",
    "capacity",
    "training",
    "pipelined",
    "replicas",
    "recompute",
    "accumulation",
    "update_seconds",
    "tensor_parallel",
    "entry_seconds",
)


def _ipu_from(record: Mapping[str, Any]) -> Ipu:
    fields = {key: record[key] for key in Ipu.__dataclass_fields__ if key in record}
    fields.update(memory=Memory(**record["memory"]), largest=[(a, b, c) for a, b, c in record["largest"]])
    return Ipu(**fields)


class PlanError(CompileError):
    """A split that PopART would refuse, or a model that cannot fit. In the second case `plan` is the nearest.

    `advice` may be a function, since working it out takes several plans.
    """

    def __init__(self, message: str, plan: Plan | None = None, advice: str | Callable[[], str] = "") -> None:
        super().__init__(message)
        self.plan, self.reason, self._advice = plan, message, advice

    @property
    def advice(self) -> str:
        if callable(self._advice):
            self._advice = self._advice()
        return self._advice

    def __str__(self) -> str:
        return f"{self.reason}\n{self.advice}" if self.advice else self.reason

    def __reduce__(self) -> Any:
        return type(self), (self.reason, self.plan, self.advice)


class OverflowEstimate(UserWarning):
    """The plan's verdict is "overflows". The model is compiled all the same."""


def size(nbytes: float) -> str:
    """Bytes as people read them."""
    if nbytes >= 2**20:
        return f"{nbytes / 2**20:,.{0 if nbytes >= 10 * 2**20 else 1}f} MiB"
    return f"{nbytes / 2**10:,.0f} KiB" if nbytes >= 2**10 else f"{nbytes:.0f} B"
