"""A Plan: where each stage runs, and the estimates for it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping, Sequence

from ipu.builder.ir import Node
from ipu.compiler.workload import CODE, KEPT, KINDS, OPTIMIZER, RUNTIME_BYTES, WEIGHTS, Memory, Workload
from ipu.errors import CompileError

_LARGEST = 3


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

    @property
    def fits(self) -> bool:
        return all(ipu.memory.total <= self.capacity for ipu in self.ipus)

    @property
    def interval(self) -> float:
        """Estimated seconds between two micro-batches once the pipeline is full: the busiest IPU's time."""
        return max((sum(s.seconds for s in self.stages if s.ipu == ipu.index) for ipu in self.ipus), default=0.0)

    @property
    def latency(self) -> float:
        """Estimated seconds for one micro-batch to pass through. The stages move in step."""
        return self.interval * (2 * len(self.stages) - 1 if self.training else len(self.stages))

    def to_json(self) -> dict[str, Any]:
        return {
            "chip": self.chip,
            "capacity": self.capacity,
            "training": self.training,
            "fits": self.fits,
            "interval": self.interval,
            "latency": self.latency,
            "stages": [{**asdict(stage), "seconds": stage.seconds} for stage in self.stages],
            "ipus": [
                {"index": ipu.index, "bytes": ipu.memory.total, "memory": ipu.memory._asdict(), "largest": ipu.largest}
                for ipu in self.ipus
            ],
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Plan:
        stages = [Stage(**{key: stage[key] for key in Stage.__dataclass_fields__}) for stage in record["stages"]]
        ipus = [
            Ipu(ipu["index"], Memory(**ipu["memory"]), [(name, info, nbytes) for name, info, nbytes in ipu["largest"]])
            for ipu in record["ipus"]
        ]
        return cls(record["chip"], record["capacity"], record["training"], stages, ipus)


def estimate(work: Workload, bounds: Sequence[int], ipus: Sequence[int]) -> Plan:
    """The plan in which stage k runs the nodes from bounds[k] to bounds[k + 1] on ipus[k]."""
    spans = list(zip(bounds, bounds[1:]))
    stages = [
        Stage(
            ipu,
            _label(work.nodes[start]),
            _label(work.nodes[stop - 1]),
            stop - start,
            float(work.compute_seconds(start, stop)),
            float(work.link_seconds(start, stop)),
            float(work.host_seconds(start, stop)),
            int(work.crossing[stop]),
        )
        for ipu, (start, stop) in zip(ipus, spans)
    ]
    used = [
        _estimate_ipu(work, ipu, spans, [k for k, own in enumerate(ipus) if own == ipu]) for ipu in sorted(set(ipus))
    ]
    return Plan(work.chip.name, work.chip.memory, work.training is not None, stages, used)


def _label(node: Node) -> str:
    return node.name or node.outputs[0]


def _estimate_ipu(work: Workload, index: int, spans: list[tuple[int, int]], stages: list[int]) -> Ipu:
    """Stages of one IPU share weights and code, and take turns with the memory for activations."""
    parts, residents, tensors = [], set(), set()
    for stage in stages:
        start, stop = spans[stage]
        own = {resident for listed in work.residents[start:stop] for resident in listed}
        held = [sum(r.nbytes for r in own if r.kind == kind) for kind in KINDS]
        parts.append(work.memory(start, stop, len(spans) - 1 - stage, held, work.live[start:stop].max()))
        residents |= {resident for resident in own if resident.kind != KEPT}
        tensors |= {name for node in work.nodes[start:stop] for name in (*node.inputs, *node.outputs) if name}
    weights, optimizer, code = (sum(r.nbytes for r in residents if r.kind == k) for k in (WEIGHTS, OPTIMIZER, CODE))
    memory = Memory(
        weights,
        optimizer,
        code + RUNTIME_BYTES,
        int(max(part.activations for part in parts)),
        int(sum(part.buffers for part in parts)),
        int(sum(part.stash for part in parts)),
    )
    info = work.model.info
    largest = sorted(tensors, key=lambda name: (-info[name].nbytes, name))[:_LARGEST]
    return Ipu(index, memory, [(name, str(info[name]), info[name].nbytes) for name in largest])


class PlanError(CompileError):
    """A split that PopART would refuse, or a model that does not fit. In the second case `plan` is the nearest."""

    def __init__(self, message: str, plan: Plan | None = None) -> None:
        super().__init__(message)
        self.plan = plan


def size(nbytes: float) -> str:
    """Bytes as people read them."""
    if nbytes >= 2**20:
        return f"{nbytes / 2**20:,.{0 if nbytes >= 10 * 2**20 else 1}f} MiB"
    return f"{nbytes / 2**10:,.0f} KiB" if nbytes >= 2**10 else f"{nbytes:.0f} B"
