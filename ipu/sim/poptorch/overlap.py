"""PopTorch's rules for overlapping transfers with compute (OverlappedIO.cpp). Overlapping changes no value."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch

from ipu.sim.poptorch.enums import OutputMode, OverlapMode
from ipu.sim.poptorch.errors import require
from ipu.sim.poptorch.options import Options
from ipu.sim.poptorch.strategies import ShardedExecution
from ipu.sim.poptorch.structures import mapped, tensors_in


class Overlaps:
    """The inputs and outputs that one forward pass marks."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._numbers = {id(x): number for number, x in enumerate(inputs)}
        self._uses: Counter[int] = Counter()
        self._inputs: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []
        self._modes: set[OverlapMode] = set()

    def note_use(self, tensors: Sequence[torch.Tensor]) -> None:
        self._uses.update(self._numbers.keys() & map(id, tensors))

    def mark_inputs(self, tensors: Any, mode: OverlapMode) -> Any:
        require(
            all(id(x) in self._numbers for x in tensors_in(tensors)),
            "poptorch.set_overlap_for_input applied on a node which is not a tensor input to the model.",
        )
        self._inputs += tensors_in(tensors)
        self._modes.add(mode)
        return mapped(lambda x: x.view_as(x), tensors)  # the one use that an input may have

    def mark_outputs(self, tensors: Any, mode: OverlapMode) -> None:
        self._outputs += tensors_in(tensors)
        self._modes.add(mode)

    def check(self, result: Any, options: Options) -> None:
        for x in self._inputs:
            require(
                self._uses[id(x)] == 1,
                "poptorch.set_overlap_for_input must be the only op applied to an input. This is not the case for "
                f"input {self._numbers[id(x)]} to the model. Use its result in the input's place.",
            )
        for output in self._outputs:
            uses, name = sum(x is output for x in tensors_in(result)), "poptorch.set_overlap_for_output"
            require(uses, f"{name} applied on a node which is not a tensor output to the model.")
            require(
                uses == 1,
                f"{name} cannot be used with a tensor that is returned twice. Please check all returned tensors "
                "including those nested in tuples/lists.",
            )
        if self._modes - {OverlapMode.NoOverlap}:
            _check_options(options)


def _check_options(options: Options) -> None:
    require(
        isinstance(options._execution_strategy, ShardedExecution),
        "Overlapped IO is not supported with poptorch.PipelinedExecution. If you are using only one IPU, please "
        "switch to poptorch.ShardedExecution.",
    )
    require(
        options.TensorLocations.io_tiles,
        "No IO tiles allocated. You must allocate at least 32 IO tiles using "
        "poptorch.Options().TensorLocations.numIOTiles.",
    )
    require(
        options.output_mode in (OutputMode.All, OutputMode.Sum),
        "Unsupported output mode for overlapped IO. Use poptorch.OutputMode.All or poptorch.OutputMode.Sum.",
    )
