"""The settings that trade speed for memory. The estimate, the graph and the session all take them from here."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Hashable, Sequence

from ipu.compiler.planning.chips import Chip
from ipu.compiler.planning.execution import Execution
from ipu.compiler.planning.training import Training
from ipu.errors import CompileError

PROPORTIONS = (0.6, 0.4, 0.25, 0.15, 0.08)  # those that the planner tries, from PopLibs' default down
LEAST_SHARDED = 8192  # elements; PopART's minElementsForReplicatedTensorSharding


@dataclass(frozen=True)
class Settings:
    """How PopART is told to use memory.

    Args:
        memory_proportion: the share of a tile that a product or a convolution may take for its temporaries: one
            number, or one for each IPU. With None, each IPU gets the highest at which it fits.
        partials: "float16" has float16 products keep their partial sums in float16, which costs accuracy.
        serialize: run a matrix product in parts if it would otherwise exceed the proportion.
        decompose_sums: add up a tensor's partial gradients as they come, instead of keeping them for one Sum.
        offload: keep the optimizer's state in Streaming Memory, off the chip.
        shard: divide the optimizer's state among the replicas.

    The proportions tried are 0.6, 0.4, 0.25, 0.15 and 0.08. A serialised product has up to 64 parts, which must divide
    its columns. Offloaded state is loaded a weight at a time, and a C600 has no place for it. What a builder call such
    as `setAvailableMemoryProportion` sets on a node stands.

    PopART gets the first three as the attributes `__available_memory`, `__partials_type` and `__serialize_matmul_mode`
    with its `_factor`, and the rest as the options `decomposeGradSum` and `optimizerStateTensorLocationSettings`.
    """

    memory_proportion: float | Sequence[float] | None = None
    partials: str = "float32"
    serialize: bool = True
    decompose_sums: bool = True
    offload: bool = False
    shard: bool = False

    def __post_init__(self) -> None:
        given: Any = self.memory_proportion
        if given is not None:
            shares = list(given) if hasattr(given, "__iter__") else [given]
            if not (shares and all(isinstance(share, Real) and 0 < float(share) <= 1 for share in shares)):
                raise CompileError(f"A memory proportion is above 0 and at most 1, not {given!r}.")
            plain = tuple(map(float, shares))
            object.__setattr__(self, "memory_proportion", plain if len(plain) > 1 else plain[0])
        if self.partials not in ("float32", "float16"):
            raise CompileError(f"partials must be 'float32' or 'float16', not {self.partials!r}.")

    @property
    def listed(self) -> tuple[float, ...]:
        """The proportions, if there is one for each IPU."""
        return self.memory_proportion if isinstance(self.memory_proportion, tuple) else ()

    def proportions(self, ipu: int) -> Sequence[float]:
        """Those that an IPU may have, highest first."""
        if self.listed:
            return [self.listed[min(ipu, len(self.listed) - 1)]]
        return PROPORTIONS if self.memory_proportion is None else [self.memory_proportion]  # type: ignore[list-item]


@dataclass(frozen=True)
class Conditions:
    """What an estimate depends on beside the graph."""

    chip: Chip
    training: Training | None = None
    execution: Execution = field(default_factory=Execution)
    settings: Settings = field(default_factory=Settings)
    replicas: int = 1
    prices: dict[Hashable, Any] = field(default_factory=dict)  # those worked out already
    tensor_parallel: int = 1
    entries: Sequence[str] = ()  # the names of the entry points, if the plan is to time each

    @property
    def most_ipus(self) -> int:
        """In one replica. Those that work together are one process's."""
        return self.chip.max_ipus // self.tensor_parallel

    @property
    def shards(self) -> int:
        return self.replicas if self.settings.shard else 1

    def host_rate(self, ipus: int) -> float:
        """For a replica of so many IPUs. Those in one machine share its link."""
        return self.chip.host_rate / max(min(self.replicas * self.tensor_parallel, self.chip.per_host_link // ipus), 1)
