"""A Plan: where each stage runs, and the estimates for it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping

from ipu.compiler.planning.workload import Memory
from ipu.errors import CompileError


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
    index: int
    memory: Memory
    largest: list[tuple[str, str, int]]  # its largest tensors: name, dtype and shape, bytes


@dataclass(frozen=True)
class Plan:
    chip: str
    capacity: int  # bytes on one IPU
    training: bool
    stages: list[Stage]
    ipus: list[Ipu]
    pipelined: bool = True  # otherwise the stages take turns on one micro-batch
    float32: Mapping[str, str] = field(default_factory=dict)  # the nodes that the float16 conversion kept, and why

    @property
    def fits(self) -> bool:
        return all(ipu.memory.total <= self.capacity for ipu in self.ipus)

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

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.chip,
            "capacity": self.capacity,
            "training": self.training,
            "pipelined": self.pipelined,
            "fits": self.fits,
            "interval": self.interval,
            "latency": self.latency,
            "stages": [{**asdict(stage), "seconds": stage.seconds} for stage in self.stages],
            "ipus": [
                {"index": ipu.index, "bytes": ipu.memory.total, "memory": ipu.memory._asdict(), "largest": ipu.largest}
                for ipu in self.ipus
            ],
            "float32": [{"node": node, "reason": reason} for node, reason in self.float32.items()],
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Plan:
        stages = [Stage(**{key: stage[key] for key in Stage.__dataclass_fields__}) for stage in record["stages"]]
        ipus = [
            Ipu(ipu["index"], Memory(**ipu["memory"]), [(name, info, nbytes) for name, info, nbytes in ipu["largest"]])
            for ipu in record["ipus"]
        ]
        pipelined, kept = record.get("pipelined", True), {x["node"]: x["reason"] for x in record.get("float32", ())}
        return cls(record["chip"], record["capacity"], record["training"], stages, ipus, pipelined, kept)


class PlanError(CompileError):
    """A split that PopART would refuse, or a model that does not fit. In the second case `plan` is the nearest."""

    def __init__(self, message: str, plan: Plan | None = None, advice: str = "") -> None:
        super().__init__(f"{message}\n{advice}" if advice else message)
        self.plan, self.reason, self.advice = plan, message, advice


def size(nbytes: float) -> str:
    """Bytes as people read them."""
    if nbytes >= 2**20:
        return f"{nbytes / 2**20:,.{0 if nbytes >= 10 * 2**20 else 1}f} MiB"
    return f"{nbytes / 2**10:,.0f} KiB" if nbytes >= 2**10 else f"{nbytes:.0f} B"
