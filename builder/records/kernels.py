"""A graph of ONNX Runtime's kernels, which `simulate` rules write and the engine rewrites."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Sequence, Union

import numpy as np

from ipu.ir.dtypes import onnx_code
from ipu.ir.weights import InMemory, Weight

ORT_DOMAIN = "com.microsoft"
Operand = Union[str, np.ndarray]  # a tensor of the draft, or a constant to add to it


class Guard(NamedTuple):
    """Marks a kernel that is enough only while the squares of some inputs sum to less than `limit`.

    Once they do not, the engine runs `careful` in its place: from the draft, a function that adds the same kernel on
    other inputs, and the kernel's inputs, to its outputs. So NaN, inf and overflows cost little until there is one.
    """

    careful: Callable[..., Any]
    reads: tuple[int, ...] = (0,)
    limit: float = math.inf


class Kernel(NamedTuple):
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any]
    domain: str = ""
    source: str = ""  # the node that it is a part of
    guard: Guard | None = None


class Check(NamedTuple):
    """After each run, `inspect` is given these tensors. It may raise."""

    names: Sequence[str]
    inspect: Callable[..., None]


class Draft:
    """Kernels in running order. Calling it adds one."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.constants: dict[str, Weight] = {}  # for the engine to fold and rearrange
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the tensors that stand for a node's inputs and outputs
        self.outputs: list[str] = []
        self.checks: list[Check] = []
        self.source, self._count = "", 0

    def __call__(self, op: str, *inputs: Operand, **options: Any) -> str:
        return self.many(op, inputs, 1, **options)[0]

    def many(
        self,
        op: str,
        inputs: Sequence[Operand],
        outputs: int,
        domain: str = "",
        guard: Guard | None = None,
        **attrs: Any,
    ) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(InMemory(np.asarray(x))) for x in inputs]
        results = [self.fresh() for _ in range(outputs)]
        self.kernels.append(Kernel(op, names, results, attrs, domain, self.source, guard))
        return results

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def constant(self, weight: Weight) -> str:
        name = self.fresh()
        self.constants[name], self.shapes[name] = weight, weight.shape
        return name

    def cast(self, value: Operand, dtype: Any, guard: Guard | None = None) -> str:
        return self("Cast", value, to=onnx_code(dtype), guard=guard)

    def reshape(self, value: Operand, shape: Sequence[int]) -> str:
        return self("Reshape", value, longs(shape), allowzero=1)

    @property
    def results(self) -> list[str]:
        """The outputs, and then what the checks look at."""
        return [*self.outputs, *(name for check in self.checks for name in check.names)]

    def prune(self) -> None:
        """Drop the kernels and the constants that no result needs."""
        wanted, needed = set(self.results), []
        for kernel in reversed(self.kernels):
            if not wanted.isdisjoint(kernel.outputs):
                needed.append(kernel)
                wanted.update(kernel.inputs)
        self.kernels = needed[::-1]
        self.constants = {name: weight for name, weight in self.constants.items() if name in wanted}

    def copy(self) -> Draft:
        other = Draft()
        other.kernels, other.outputs, other.checks = list(self.kernels), list(self.outputs), list(self.checks)
        other.constants, other.shapes, other._count = dict(self.constants), dict(self.shapes), self._count
        return other


def longs(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


def floats(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)
