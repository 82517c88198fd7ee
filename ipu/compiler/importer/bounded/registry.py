"""The table of rules for padded tensors.

A rule's signature works as an ordinary rule's does, with two more annotations. An input annotated `Padded` arrives
as one even if its shape is fixed, and one annotated `Dims` as a list of ints and sizes. The first parameter is the
`Step`. Attributes that the rule does not name are left to `Step.plain`, which runs the op's ordinary rule.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, List, NamedTuple, Sequence, TypeVar

from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.bounds import Bounds
from ipu.compiler.importer.bounded.origins import Origins
from ipu.compiler.importer.bounded.padded import Padded, Sizes, as_padded
from ipu.compiler.importer.bounded.report import Report
from ipu.compiler.importer.bounded.sizes import Dim, Size
from ipu.compiler.importer.problems import DependsOnData, Refusal
from ipu.compiler.importer.registry import Rule
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.shapes import along
from ipu.compiler.importer.scope import Context
from ipu.compiler.importer.values import settle

F = TypeVar("F", bound=Callable[..., Any])
Dims = List[Dim]


class Carrier(NamedTuple):
    rule: Rule
    always: bool  # it makes an open size even from fixed ones
    frugal: bool  # it says for itself how much it needs of a size that its result lacks


CARRIERS: dict[str, Carrier] = {}


def carrying(ops: str, *, always: bool = False, frugal: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        CARRIERS.update(dict.fromkeys(ops.split(), Carrier(Rule(function), always, frugal)))
        return function

    return register


def unsupported(what: str = "an axis") -> Refusal:
    return DependsOnData(
        f"it works along {what} whose length depends on the data, which has no bounded form",
        "Pad that axis to a fixed length first, or cut the model here and finish on the host.",
    )


@dataclass
class Step:
    """The node that is being lowered."""

    context: Context
    inputs: Sequence[Any]
    bounds: Bounds
    ordinary: Callable[[list[Any]], Sequence[Any]]

    @property
    def op(self) -> str:
        return self.context.node.op

    @property
    def origins(self) -> Origins:
        return self.bounds.origins

    @property
    def report(self) -> Report:
        return self.bounds.report

    def plain_all(self, *first: Any) -> list[Tensor]:
        """The ordinary rule's results, with these values for the first inputs. It takes padding for data."""
        given = [*first, *self.inputs[len(first) :]]
        results = self.ordinary([as_padded(x).plain if isinstance(x, (Padded, Sizes)) else x for x in given])
        return [x if isinstance(x, Tensor) else as_padded(settle(x, "")).tensor for x in results]

    def plain(self, *first: Any) -> Tensor:
        return self.plain_all(*first)[0]

    def length(self, dim: Dim) -> Dim:
        return self.bounds.length(self.context, dim)

    def forbid(self, wrong: Dim | Tensor, problem: str) -> None:
        """Fail a run in which the original would fail, since its result would be made of padding."""
        self.report.check(wrong, "shape", f"{self.op} at {self.context.label!r} cannot take this input: {problem}.")

    def same(self, dims: Sequence[Dim]) -> Dim:
        """The tightest of lengths that must be equal."""
        chosen = min(dims, key=lambda dim: (isinstance(dim, Size), sizes.high_of(dim)))
        for dim in dict.fromkeys(dims):
            if not isinstance(dim, Size) and dim != chosen:
                raise ValueError(f"the lengths {chosen} and {dim} must be equal")
            self.forbid(sizes.subtract(1, sizes.equal(dim, chosen)), "two lengths that must be equal are not")
        return chosen

    def broadcast(self, dims: Sequence[Dim]) -> Dim:
        """The length that these broadcast to."""
        chosen, *others = sorted(dict.fromkeys(dim for dim in dims if dim != 1), key=_is_open) or [1]
        for other in others:
            if not isinstance(other, Size):
                raise ValueError(f"the lengths {chosen} and {other} do not broadcast")
            fits = sizes.total([sizes.equal(chosen, other), sizes.equal(chosen, 1), sizes.equal(other, 1)])
            self.forbid(sizes.equal(fits, 0), "the lengths of its inputs do not broadcast")
            chosen = sizes.select(sizes.equal(chosen, 1), other, chosen)
        return chosen


def _is_open(dim: Dim) -> bool:
    return isinstance(dim, Size)


def stretched(x: Padded, dims: Sequence[Dim]) -> Padded:
    """Ready to broadcast to `dims`, which line up with its last axes. An open length may turn out to be 1."""
    for axis in x.open_axes:
        own, wanted = x.dims[axis], dims[axis - x.ndim]
        if own != wanted:
            first, x = x.tensor[along(axis, slice(1))], x.with_dim(axis, wanted)
            if x.tensor.size:
                x = Padded(where(sizes.read(own) == 1, first, x.tensor), x.dims)
    return x


def broadcast_dims(step: Step, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    rank = max(map(len, shapes))
    return [step.broadcast([shape[axis] for shape in shapes if len(shape) >= -axis]) for axis in range(-rank, 0)]
