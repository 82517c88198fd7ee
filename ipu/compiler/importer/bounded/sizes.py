"""Whole numbers that the data decides, and arithmetic on them that keeps track of their limits.

The same arithmetic on the same sizes gives the same object, which is how two axes are known to be equally long.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, Callable, Sequence, Union

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import arithmetic

MOST = 2**31 - 1


class Size:
    """It enters the graph only when a tensor is needed.

    Attributes:
        low, high: its limits.
        site: the node whose bound decides `high`.
        demand: nothing so far tells a larger value from this one, so the site need not find more.
        form: (base, scale, offset), if it is base * scale + offset.
        ceilings: sizes that it is known not to exceed.
    """

    def __init__(
        self,
        low: int,
        high: int,
        compute: Callable[[], Tensor],
        *,
        site: str = "",
        parents: Sequence[Dim] = (),
        passes: int | None = None,
    ) -> None:
        """With `passes`, a demand goes to the parents as it is, up to that number. Otherwise they are needed whole."""
        self.low, self.high, self.demand = low, high, 0
        self._parents = [x for x in parents if isinstance(x, Size)]
        self._compute, self._passes = compute, passes
        self.site: str = site or max(self._parents, key=high_of).site
        self.form: tuple[Size, int, int] = (self, 1, 0)
        self.ceilings = {self}
        self.derived: dict[Any, Dim] = {}
        self._tensors: dict[Any, Tensor] = {}  # in each graph, since a branch cannot read another's

    def need(self, most: int = MOST) -> None:
        if most > self.demand:
            self.demand = most
            for parent in self._parents:
                parent.need(MOST if self._passes is None else min(most, self._passes))

    def peek(self) -> Tensor:
        """The int32 scalar, for a use that stays right if the site is told to find fewer."""
        graph = bF.get_builder().graph
        if graph not in self._tensors:
            self._tensors[graph] = self._compute()
        return self._tensors[graph]


Dim = Union[int, Size]


def low_of(x: Dim) -> int:
    return x.low if isinstance(x, Size) else x


def high_of(x: Dim) -> int:
    return x.high if isinstance(x, Size) else x


def peek(x: Dim) -> Tensor:
    return x.peek() if isinstance(x, Size) else bF.constant(max(min(x, MOST), -MOST), "int32")


def read(x: Dim) -> Tensor:
    if isinstance(x, Size):
        x.need()
    return peek(x)


def measured(value: Tensor, low: int, high: int, site: str, parents: Sequence[Dim] = ()) -> Dim:
    """The size that a tensor holds. It is one of the `parents`, if there are any."""
    return low if low == high else Size(low, high, lambda: value, site=site, parents=parents, passes=MOST)


def _derived(
    name: Any, operands: Sequence[Dim], low: int, high: int, compute: Callable[..., Tensor], passes: int | None = None
) -> Dim:
    if low == high:
        return low
    known, key = next(x for x in operands if isinstance(x, Size)).derived, (name, *operands)
    if key not in known:
        known[key] = Size(low, high, lambda: compute(*map(peek, operands)), parents=operands, passes=passes)
    return known[key]


def _form(x: Dim) -> tuple[Size | None, int, int]:
    return x.form if isinstance(x, Size) else (None, 0, x)


def _linear(base: Size | None, scale: int, offset: int) -> Dim:
    if base is None or not scale:
        return offset
    if (scale, offset) == (1, 0):
        return base
    low, high = sorted(end * scale + offset for end in (base.low, base.high))
    size: Any = _derived("linear", (base, scale, offset), low, high, lambda x, a, b: x * a + b)
    size.form = (base, scale, offset)
    return size


def add(a: Dim, b: Dim) -> Dim:
    (x, m, p), (y, n, q) = _form(a), _form(b)
    if x is None or y is None or x is y:
        return _linear(x or y, m + n, p + q)
    return _derived("add", (a, b), low_of(a) + low_of(b), high_of(a) + high_of(b), operator.add)


def subtract(a: Dim, b: Dim) -> Dim:
    return add(a, multiply(b, -1))


def multiply(a: Dim, b: Dim) -> Dim:
    for x, factor in ((a, b), (b, a)):
        if not isinstance(factor, Size):
            base, scale, offset = _form(x)
            return _linear(base, scale * factor, offset * factor)
    corners = [x * y for x, y in itertools.product((low_of(a), high_of(a)), (low_of(b), high_of(b)))]
    return _derived("multiply", (a, b), min(corners), max(corners), operator.mul)


def divide(a: Dim, b: Dim) -> Dim:
    """Towards 0, as ONNX's Div. A divisor of 0 counts as 1."""
    base, scale, offset = _form(a)
    if not isinstance(b, Size) and b and not (scale % b or offset % b):
        return _linear(base, scale // b, offset // b)
    b = maximum(b, 1) if low_of(b) >= 0 else select(equal(b, 0), 1, b)
    divisors = {low_of(b), high_of(b), *(x for x in (-1, 1) if low_of(b) < x < high_of(b))} - {0}
    corners = [math.trunc(x / y) for x in (low_of(a), high_of(a)) for y in divisors]
    return _derived("divide", (a, b), min(corners), max(corners), lambda x, y: arithmetic("Div", x, y))


def steps(distance: Dim, step: int) -> Dim:
    """The length of `range(0, distance, step)`."""
    distance = maximum(distance if step > 0 else multiply(distance, -1), 0)
    return divide(add(distance, abs(step) - 1), abs(step))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b, whatever the data."""
    (x, m, p), (y, n, q) = _form(a), _form(b)
    return high_of(a) <= low_of(b) or (x is y and m == n and p <= q) or (isinstance(a, Size) and b in a.ceilings)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    a, b = (a, b) if isinstance(a, Size) else (b, a)
    high = min(high_of(a), high_of(b))
    size = _derived("minimum", (a, b), min(low_of(a), low_of(b)), high, bF.minimum, passes=high)
    if isinstance(size, Size):
        size.ceilings.update(*(x.ceilings for x in (a, b) if isinstance(x, Size)))
    return size


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return _derived("maximum", (a, b), max(low_of(a), low_of(b)), max(high_of(a), high_of(b)), bF.maximum)


def _compared(name: str, function: Callable[..., Tensor], a: Dim, b: Dim) -> Dim:
    """1 or 0. Beside a number, all that matters of a larger size is that it is larger."""
    a, b = minimum(a, b + 1) if isinstance(b, int) else a, minimum(b, a + 1) if isinstance(a, int) else b
    return _derived(name, (a, b), 0, 1, lambda x, y: bF.cast(function(x, y), "int32"))


def less(a: Dim, b: Dim) -> Dim:
    return 0 if at_most(b, a) else 1 if at_most(add(a, 1), b) else _compared("less", operator.lt, a, b)


def equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    return 0 if at_most(add(a, 1), b) or at_most(add(b, 1), a) else _compared("equal", operator.eq, a, b)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if not isinstance(condition, Size) or a == b:
        return a if condition else b
    low, high = min(low_of(a), low_of(b)), max(high_of(a), high_of(b))
    return _derived("select", (condition, a, b), low, high, lambda c, x, y: bF.where(c > 0, x, y))


def fold(function: Callable[[Dim, Dim], Dim], dims: Sequence[Dim], empty: int) -> Dim:
    """By halves, so that a long list makes no long chain."""
    if len(dims) < 2:
        return dims[0] if dims else empty
    return function(fold(function, dims[: len(dims) // 2], empty), fold(function, dims[len(dims) // 2 :], empty))


def product(dims: Sequence[Dim]) -> Dim:
    return fold(multiply, dims, 1)


def total(dims: Sequence[Dim]) -> Dim:
    return fold(add, dims, 0)
