"""Execution strategies: the pipeline stage and the IPU that each block of a model gets."""

from __future__ import annotations

from typing import Any, Iterable

from ipu.sim.poptorch.enums import AutoStage, Liveness
from ipu.sim.poptorch.errors import FailedAssertion, require


class Stage:
    def __init__(self, *block_ids: str) -> None:
        require(all(isinstance(b, str) for b in block_ids), f"Block ids are strings, not {block_ids}", FailedAssertion)
        self.blocks = block_ids
        self.ipu_id: int | None = None

    def ipu(self, ipu: int) -> Stage:
        self.ipu_id = ipu
        return self


class PipelinedExecution:
    """Takes an AutoStage, or the stages in order: each a Stage, a block's id or several ids."""

    def __init__(self, *args: AutoStage | Stage | str | Iterable[str]) -> None:
        self._auto = args[0] if args and isinstance(args[0], AutoStage) else AutoStage.SameAsIpu
        self._stages = [
            arg if isinstance(arg, Stage) else Stage(arg) if isinstance(arg, str) else Stage(*arg)
            for arg in args
            if not isinstance(arg, AutoStage)
        ]
        self._blocks = [block for stage in self._stages for block in stage.blocks]
        unique = len(set(self._blocks)) == len(self._blocks)
        require(unique, f"A block is in more than one stage: {self._blocks}", FailedAssertion)

    def stage(self, block_id: str) -> Stage:
        require(
            block_id in self._blocks, f"Unknown block {block_id!r}; the stages have {self._blocks}", FailedAssertion
        )
        return next(stage for stage in self._stages if block_id in stage.blocks)

    def place(self, block_id: str, ipu: int | None, seen: dict[str, int]) -> tuple[int, int]:
        """The block's stage and IPU. `seen` keeps the stages that were given out during one trace."""
        if self._stages:
            listed = self.stage(block_id)
            stage, ipu = self._stages.index(listed), ipu if listed.ipu_id is None else listed.ipu_id
        elif self._auto == AutoStage.AutoIncrement:
            stage = seen.setdefault(block_id, len(seen) + 1)
        else:
            require(
                block_id in seen or ipu is not None,
                f"Block {block_id!r} needs an ipu_id, because the strategy is AutoStage.SameAsIpu",
                FailedAssertion,
            )
            stage = seen.setdefault(block_id, ipu or 0)
        return stage, stage if ipu is None else ipu


class ShardedExecution(PipelinedExecution):
    """The IPUs take turns on one micro-batch."""


class Phase:
    """Takes stages, or the ids of the blocks of one."""

    def __init__(self, *args: Any) -> None:
        self.stages = list(args) if all(isinstance(arg, Stage) for arg in args) else [Stage(*args)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        problem = f"Phase contains {len(self.stages)} stages but you provided {len(ipus)} ipus"
        require(len(ipus) == len(self.stages), problem, FailedAssertion)
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)


class _PhasedExecution(ShardedExecution):
    """Phases only decide when weights are on the chip, so the values are those of sharding."""

    def __init__(self, *phases: Any) -> None:
        require(phases, "There is no AutoStage for phased execution. List the phases.", FailedAssertion)
        self._phases = [x if isinstance(x, Phase) else Phase(*x) if isinstance(x, list) else Phase(x) for x in phases]
        super().__init__(*(stage for phase in self._phases for stage in phase.stages))

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]

    def place(self, block_id: str, ipu: int | None, seen: dict[str, int]) -> tuple[int, int]:
        return super().place(block_id, ipu or 0, seen)

    def useSeparateBackwardPhase(self, use: bool = True) -> _PhasedExecution:
        return self


class ParallelPhasedExecution(_PhasedExecution):
    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> ParallelPhasedExecution:
        return self


class SerialPhasedExecution(_PhasedExecution):
    def setTensorsLiveness(self, liveness: Liveness) -> SerialPhasedExecution:
        return self
