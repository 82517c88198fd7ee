"""Gathers and scatters. An index in the padding reads element 0, and writes to a spare one."""

from typing import Any, Optional, Sequence

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.padded import Padded, resized
from ipu.compiler.importer.bounded.ranking import through_ranks
from ipu.compiler.importer.bounded.registry import Step, carrying, unsupported
from ipu.compiler.importer.bounded.sizes import Dim, Size
from ipu.compiler.importer.rules.indexing import scatter_rows
from ipu.compiler.importer.rules.shapes import iota
from ipu.compiler.importer.values import Known
from ipu.ir.inference import normalize_axis


def _safe(step: Step, indices: Padded, lengths: Sequence[Dim]) -> Any:
    """Indices into axes of these lengths, each counted from the start. With several, they are the last axis."""
    if not any(isinstance(length, Size) for length in lengths):
        return indices.filled(0, peeks=True) if indices.open_axes else indices.plain
    limit = bF.stack(list(map(sizes.read, lengths))).reshape([-1] if len(lengths) > 1 else [])
    places = bF.cast(indices.tensor, "int32")
    places = bF.where(places < 0, places + limit, places)
    outside = (places < 0) | (places >= limit)
    step.forbid(bF.any(Padded(outside, indices.dims).filled(False)), "an index is out of range")
    return Padded(bF.where(outside, 0, places), indices.dims).filled(0, peeks=True)


@carrying("Gather", frugal=True)
def gather(step: Step, x: Padded, indices: Padded, *, axis: int = 0) -> Padded:
    axis = normalize_axis(axis, x.ndim)
    if shorter := through_ranks(step, x, indices, axis):
        return shorter
    length, dims = x.dims[axis], [*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]]
    if isinstance(length, Size) and isinstance(indices.origin, Known) and indices.origin.array.min(initial=0) >= 0:
        most = int(indices.origin.array.max(initial=-1)) + 1
        step.forbid(sizes.less(length, most), "an index is out of range")
        return Padded(step.plain(resized(x.tensor, axis, max(most, 1))), dims)
    return Padded(step.plain(x, _safe(step, indices, [length])), dims)


def _covering(step: Step, x: Padded, indices: Padded, skipped: int) -> Tensor:
    """With room for the indices along its other axes, where they may be shorter than it but not longer."""
    tensor = x.tensor
    for axis in (axis for axis in range(x.ndim) if axis != skipped):
        step.forbid(sizes.less(x.dims[axis], indices.dims[axis]), "its indices are longer than its data")
        tensor = resized(tensor, axis, max(tensor.shape[axis], indices.tensor.shape[axis]))
    return tensor


@carrying("GatherElements")
def gather_elements(step: Step, x: Padded, indices: Padded, *, axis: int = 0) -> Padded:
    axis = normalize_axis(axis, x.ndim)
    return Padded(step.plain(_covering(step, x, indices, axis), _safe(step, indices, [x.dims[axis]])), indices.dims)


def _depth(indices: Padded) -> int:
    if isinstance(depth := indices.dims[-1], Size):
        raise unsupported("coordinates")
    return depth


@carrying("GatherND")
def gather_nd(step: Step, x: Padded, indices: Padded, *, batch_dims: int = 0) -> Padded:
    depth = batch_dims + _depth(indices)
    for axis in range(batch_dims):
        batch = step.same([x.dims[axis], indices.dims[axis]])
        x, indices = x.with_dim(axis, batch), indices.with_dim(axis, batch)
    y = step.plain(x, _safe(step, indices, x.dims[batch_dims:depth]))
    return Padded(y, [*indices.dims[:-1], *x.dims[depth:]])


def _fitted(step: Step, updates: Padded, dims: Sequence[Dim]) -> Tensor:
    for pair in zip(updates.dims, dims):
        step.same(pair)
    return Padded(updates.tensor, dims).tensor


def _tensor(indices: Any) -> Tensor:
    return bF.cast(indices.tensor() if isinstance(indices, Known) else indices, "int32")


@carrying("ScatterND")
def scatter_nd(step: Step, x: Padded, indices: Padded, updates: Padded) -> Padded:
    depth = _depth(indices)
    places = Padded(_tensor(_safe(step, indices, x.dims[:depth])), indices.dims)
    spare = bF.constant([len(x.tensor)] + [0] * (depth - 1))
    first = Padded(bF.where(places.tensor < 0, places.tensor + x.tensor.shape[:depth], places.tensor), indices.dims)
    values = _fitted(step, updates, [*indices.dims[:-1], *x.dims[depth:]])
    return Padded(step.plain(resized(x.tensor, 0, len(x.tensor) + 1), first.filled(spare), values), x.dims)


@carrying("Scatter ScatterElements")
def scatter_elements(
    step: Step, x: Padded, indices: Padded, updates: Padded, *, axis: int = 0, reduction: str = "none"
) -> Padded:
    axis = normalize_axis(axis, x.ndim)
    spare, values = x.tensor.shape[axis], _fitted(step, updates, indices.dims)
    column = _column(step, x, indices, axis) if reduction == "none" else None
    places = _tensor(_safe(step, column or indices, [x.dims[axis]]))
    places = Padded(bF.where(places < 0, places + spare, places), (column or indices).dims).filled(spare)
    if column is None:
        return Padded(step.plain(resized(_covering(step, x, indices, axis), axis, spare + 1), places, values), x.dims)
    # Whole rows move, so it is enough to find out where each row of the result comes from.
    rows = scatter_rows(iota(spare + 1)[:, None], places, (iota(len(places)) + spare)[:, None], "none")[:spare, 0]
    return Padded(bF.gather(bF.concat([x.tensor, values], axis), bF.cast(rows, "uint32"), axis), x.dims)


def _column(step: Step, x: Padded, indices: Padded, axis: int) -> Optional[Padded]:
    """The vector that the indices repeat over all of x's other axes, if they do."""
    origin = step.origins.of(indices.origin)
    given = origin.inputs[0] if origin and origin.node.op == "Expand" else None
    if not isinstance(given, Padded) or given.ndim != x.ndim or given.dims[axis] != indices.dims[axis]:
        return None
    is_whole = all(given.dims[a] == 1 and indices.dims[a] == x.dims[a] for a in range(x.ndim) if a != axis)
    return Padded(given.tensor.reshape([-1]), [given.dims[axis]]) if is_whole else None
