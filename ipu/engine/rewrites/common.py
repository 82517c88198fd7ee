"""What several rewrites share."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Mapping

import numpy as np

from ipu.builder.records.kernels import Draft, Kernel
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.weights import Box, Weight

Makers = Mapping[str, Kernel]


class Computed(Weight):
    """Made only when it is read, so that no more than one rearranged weight is in memory at a time."""

    def __init__(self, shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> None:
        super().__init__(Info(shape, FLOAT32))
        self._compute = compute

    def part(self, box: Box) -> np.ndarray:
        return self._compute().reshape(self.shape)[tuple(slice(span.start, span.stop) for span in box)]


def count_uses(draft: Draft) -> Counter[str]:
    return Counter([*draft.results, *(name for kernel in draft.kernels for name in kernel.inputs)])


def replace_each(draft: Draft, rule: Callable[[Kernel, Makers], Kernel | None]) -> None:
    """`rule` gives another kernel for the same outputs, or None. It sees what makes each earlier tensor."""
    makers: dict[str, Kernel] = {}
    for index, kernel in enumerate(draft.kernels):
        draft.kernels[index] = kernel = rule(kernel, makers) or kernel
        makers.update(dict.fromkeys(kernel.outputs, kernel))


def number(draft: Draft, name: str) -> float | None:
    """The value of a float32 constant of one element."""
    weight = draft.constants.get(name)
    return weight.read().item() if weight is not None and (weight.size, weight.dtype) == (1, FLOAT32) else None
