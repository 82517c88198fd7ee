"""TopK, and the two cases in which it keeps the selection before it small.

The best of `x[mask]` are found in x itself, so the selection is never made. The best k of NMS's own scores are
among the first k that it keeps of each class, so it need keep no more.
"""

from typing import Any, NamedTuple, Optional, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.origins import Origins
from ipu.compiler.importer.bounded.padded import Padded, as_padded, extreme, resized, take
from ipu.compiler.importer.bounded.registry import Dims, Step, carrying
from ipu.compiler.importer.bounded.selecting import chosen_by
from ipu.compiler.importer.bounded.sizes import Dim, Size, high_of
from ipu.compiler.importer.values import Known
from ipu.ir.inference import normalize_axis


class _Ranks(NamedTuple):
    """Of TopK's indices: they point along an axis of this length, and are so many."""

    length: Dim
    count: Dim  # type: ignore[assignment]
    selection: Any = None  # NonZero's result
    places: Optional[Tensor] = None  # of the best, in the mask


@carrying("TopK", frugal=True)
def top_k(step: Step, x: Padded, k: Dims, *, axis: int = -1, largest: int = 1) -> Tuple[Padded, Padded]:
    axis, origins = normalize_axis(axis, x.ndim), step.origins
    length, count = x.dims[axis], sizes.maximum(k[0], 0)
    step.forbid(sizes.less(length, count), "k is more than there are items")
    count = step.length(sizes.minimum(count, x.tensor.shape[axis])) if isinstance(count, Size) else count
    most = max(high_of(count), 1)
    masked = _masked(origins, x.origin) if x.ndim == 1 and x.dtype.kind == "f" and largest else None
    if masked and masked[0].ndim == 1 and masked[0].tensor.size >= most:
        whole, selection = masked[0].tensor, masked[1]
        mask = chosen_by(as_padded(origins.of(selection).inputs[0]))  # type: ignore[union-attr]
        places = bF.topk(bF.where(mask, bF.maximum(whole, np.finfo(x.dtype).min), -np.inf), most)[1]
        indices = Padded((bF.cumsum(mask) - 1)[places], [count])
        origins.notes["ranks", indices] = _Ranks(length, count, selection, places)
        return Padded(whole[places], [count]), indices
    is_capped = bool(largest) and x.ndim == 1 and _is_nms_score(origins, x.origin)
    last = np.nan if x.dtype.kind == "f" and not largest else extreme(x.dtype, largest=not largest)
    keys = resized(x.filled(last, [axis], peeks=is_capped), axis, max(most, x.tensor.shape[axis]))
    values, places = bF.topk(keys, most, axis, largest=bool(largest))
    if not is_capped:
        return x.with_dim(axis, count, values), x.with_dim(axis, count, places)
    if isinstance(length, Size):
        length.need(most)
    # The indices would change with the cap, so any use of them but a gather lifts it.
    own = Size(0, most, lambda: sizes.peek(count), parents=[length, count])
    indices = Padded(places, [own])
    origins.notes["ranks", indices] = _Ranks(length, count)
    return Padded(values, [count]), indices


def through_ranks(step: Step, x: Padded, indices: Padded, axis: int) -> Optional[Padded]:
    """`x[indices]`, if those come from a TopK along the same selection."""
    ranks: Optional[_Ranks] = step.origins.notes.get(("ranks", indices))
    if ranks is None or x.dims[axis] != ranks.length:
        return None
    if ranks.places is None:
        return x.with_dim(axis, ranks.count, take(x.tensor, indices.tensor, axis))
    if x.ndim == 1 and step.origins.source(x.origin) is ranks.selection:
        return Padded(ranks.places, [ranks.count])
    masked = None if axis else _masked(step.origins, x.origin)
    if masked and masked[1] is ranks.selection:
        return x.with_dim(0, ranks.count, take(masked[0].tensor, ranks.places, 0))
    return None


def _masked(origins: Origins, value: Any) -> Optional[Tuple[Padded, Any]]:
    """If the value is `x[mask]` along the first axis: x, and NonZero's result."""
    origin = origins.of(value)
    if not origin or origin.node.op not in ("Gather", "GatherND") or any(origin.node.attrs.values()):
        return None
    nonzero = origins.made_by(origin.inputs[1], "NonZero")
    if not nonzero or len(nonzero.inputs[0].shape) != 1:
        return None
    x, mask = as_padded(origin.inputs[0]), as_padded(nonzero.inputs[0])
    is_plain = x.dims[0] == mask.dims[0] and x.dims[1:] == as_padded(value).dims[1:]
    return (x, origins.source(origin.inputs[1])) if is_plain else None


def _is_nms_score(origins: Origins, value: Any) -> bool:
    """Whether these are the scores that NonMaxSuppression was given, of the boxes that it kept."""
    lookup = origins.made_by(value, "Gather", "GatherND")
    if lookup is None:
        return False
    scores, kept = lookup.inputs
    kept = origins.notes.get(("either", origins.source(kept)), kept) if isinstance(kept, Padded) else kept
    column = origins.made_by(kept, "Gather")
    if column and isinstance(column.inputs[1], Known) and column.node.attrs.get("axis") in (1, -1):
        is_one_list = sum(dim != 1 for dim in scores.shape) == 1
        kept = column.inputs[0] if is_one_list and column.inputs[1].array.ravel().tolist() in ([2], [-1]) else None
    elif lookup.node.op != "GatherND":
        return False
    nms = origins.made_by(kept, "NonMaxSuppression")
    if nms is None or (column is None and list(scores.shape) != list(nms.inputs[1].shape)):
        return False
    return origins.source(scores) is origins.source(nms.inputs[1])
