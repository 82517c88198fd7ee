"""How much room each length gets: what its op can give, what is ever used of that, and what the user allows.

A site is a node that makes a length, such as NonZero. The first pass over a model shows how many of each site's
items are used. If fewer would do, a second pass has it look for only those.
"""

from __future__ import annotations

from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, Container, Mapping, NamedTuple, Sequence

from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.origins import Origins
from ipu.compiler.importer.bounded.padded import Padded
from ipu.compiler.importer.bounded.report import Report
from ipu.compiler.importer.bounded.sizes import MOST, Dim, Size
from ipu.compiler.importer.problems import DependsOnData, Problem
from ipu.compiler.importer.scope import Context
from ipu.errors import CompileError
from ipu.ir.names import PREFIX, module_path
from ipu.sdk import TILE_BYTES, TILES

_IPU_BYTES = TILES * TILE_BYTES


class Bound(NamedTuple):
    items: int
    name: str  # as the user gave it


class Bounds:
    """For one pass, which learns from the `earlier` one."""

    def __init__(self, given: Mapping[str, int], earlier: Bounds | None = None) -> None:
        for name, items in given.items():
            if not (isinstance(name, str) and isinstance(items, Integral) and 1 <= int(items) < MOST):
                raise CompileError(f"bounds gives each name a whole number above 0, not {name!r}: {items!r}.")
        self.origins, self.report = Origins(), Report()
        self._given = [Bound(int(items), name) for name, items in given.items()]
        self._matched: set[Bound] = set()
        self._caps: dict[str, int] = earlier._needs() if earlier else {}
        self._inherited: dict[str, Bound] = dict(earlier._inherited) if earlier else {}  # from nodes after a site
        self._sought: dict[Size, int] = {}  # for the size that a site has made, the most that it looks for
        self._rooms: dict[str, int] = {}
        self.joined: set[Dim] = set()  # lengths of several lists end to end, where a cap shortens each list

    def _needs(self) -> dict[str, int]:
        """For each site that looks for more than is ever used, how many would do."""
        demands: dict[str, int] = {}
        for size in self._sought:
            demands[size.site] = max(demands.get(size.site, 1), size.demand)
        return {size.site: demands[size.site] for size, most in self._sought.items() if demands[size.site] < most}

    @property
    def can_tighten(self) -> bool:
        return bool(self._needs() or self._inherited)

    def named(self, context: Context, aliases: Sequence[str] = (), *, first_output: int = 0) -> Bound | None:
        """The least that the user gave for this node, or for its outputs from `first_output` on."""
        if not self._given:
            return None
        path, outputs = module_path(context.label), context.node.outputs[first_output:]
        names = (context.label, path, path.partition(PREFIX)[2], context.node.op, *outputs, *aliases)
        found = [bound for bound in self._given if any(_matches(name, bound.name) for name in names)]
        self._matched.update(found)
        return min([*found, *filter(None, [self._inherited.get(context.label)])], default=None)

    def enough(self, context: Context, most: int) -> int:
        """How many a site need look for. One more than the user's bound shows that it was exceeded."""
        bound = self.named(context)
        return min(most, self._caps.get(context.label, most), bound.items + 1 if bound else most)

    def found(self, context: Context, count: Tensor, high: int, sought: int) -> Dim:
        """The length that a site makes."""
        size = sizes.measured(count, 0, high, context.label)
        if isinstance(size, Size):
            self._sought[size] = sought
        size = self.length(context, size)
        self._rooms[context.label] = sizes.high_of(size)
        return size

    def by_place(self, dim: Dim) -> Dim:
        """The length of items that depend on their place, which a cap on joined lists would shift."""
        if isinstance(dim, Size) and dim in self.joined:
            dim.need()
        return dim

    def length(self, context: Context, dim: Dim) -> Dim:
        """A number as the length of an axis that this node makes."""
        dim = sizes.maximum(dim, 0)
        dim = self.limited(context, dim, self.named(context)) if isinstance(dim, Size) else dim
        if isinstance(dim, Size) and dim.high > _IPU_BYTES // 4:
            raise DependsOnData(
                "its length depends on the data, and may be more than an IPU holds", remedy(context.label)
            )
        return dim

    def limited(self, context: Context, dim: Dim, bound: Bound | None) -> Dim:
        if bound is None or not isinstance(dim, Size) or dim.high <= bound.items:
            return dim
        if dim in self._sought and dim.site != context.label:  # all else of this length is to shrink with it
            self._inherited[dim.site] = min(bound, self._inherited.get(dim.site, bound))
        message = (
            f"{context.node.op} at {context.label!r} has more than {bound.items:,} items for this input, which is the "
            f"bound set for {bound.name!r}. Raise it in `bounds=` or --bound, or leave it out."
        )
        self.report.check(sizes.less(bound.items, dim), "bound", message)
        return sizes.minimum(dim, bound.items)

    def sites(self, live: Container[Any]) -> dict[str, tuple[int, int]]:
        """The room of each site and the bytes of the largest tensor that it leads to, largest first."""
        padded = [x for x in self.origins.values if isinstance(x, Padded) and x.tensor.ir in live]
        found: dict[str, tuple[int, int]] = {}
        for x in sorted(padded, key=lambda x: -x.tensor.info.nbytes):
            size: Any = max((x.dims[axis] for axis in x.open_axes), key=sizes.high_of)
            found.setdefault(size.site, (self._rooms.get(size.site, size.high), x.tensor.info.nbytes))
        return found

    def problems(self, sites: Mapping[str, tuple[int, int]]) -> list[Problem]:
        reason = "no node or tensor of that name has a shape that depends on the data"
        others = f"These nodes do: {', '.join(map(repr, list(sites)[:10]))}." if sites else "Leave it out."
        found = [Problem("Bound", reason, others, (x.name,)) for x in self._given if x not in self._matched]
        for site, (room, size) in sites.items():
            if size > _IPU_BYTES:
                reason = f"room for {room:,} items makes a tensor of {size / 2**20:,.0f} MiB, more than an IPU holds"
                found.append(Problem("Bound", reason, remedy(site), (site,)))
        return found


def remedy(site: str) -> str:
    return f"Say how many there can be, with `bounds={{{site!r}: N}}` or --bound '{site}=N'."


def _matches(name: str, pattern: str) -> bool:
    scope = pattern.strip("/")  # the importer drops the slash that exporters begin a name with
    return pattern == name or any(fnmatchcase(name, glob) for glob in (scope, f"{scope}[./]*"))
