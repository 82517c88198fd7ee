"""Describing a batch: Lingvo's zero batch, and placeholders for an input pipeline's output."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from ipu import builder as bF
from ipu.errors import ShapeError
from ipu.infeed.configuration import InfeedAssertionError
from ipu.nested import leaves, map_leaves


def get_zero_batch(
    batch_size: int | None = None,
    max_len: int | None = None,
    key_size: int = 2,
    return_tgt_mask: bool = False,
    return_scorer_alpha: bool = False,
) -> tuple[np.ndarray, ...]:
    """Zeros in the layout of a GShard decoder's batch.

    The fields are key, tgt_id, tgt_segment_id, tgt_segment_pos, tgt_labels and tgt_sample_temperature, and
    then tgt_mask or scorer_alpha if one is asked for.
    """
    if return_tgt_mask and return_scorer_alpha:
        raise InfeedAssertionError("get_zero_batch: returns tgt_mask or scorer_alpha, not both")
    if batch_size is None or max_len is None:
        raise ShapeError(f"get_zero_batch: needs batch_size and max_len; got {batch_size} and {max_len}")
    batch: list[np.ndarray] = [np.zeros((batch_size, key_size), "int32")]
    batch += [np.zeros((batch_size, max_len), dtype) for dtype in ("int32", "float32", "int32", "int32")]
    batch.append(np.zeros(batch_size, "float32"))
    if return_tgt_mask:
        batch.append(np.zeros((batch_size, max_len, max_len), "float32"))
    if return_scorer_alpha:
        batch.append(np.zeros(batch_size, "float32"))
    return tuple(batch)


def make_placeholders(shapes: Any, dtypes: Any, batch_size: int | None = None, *, name: str = "") -> Any:
    """A placeholder for each leaf of `dtypes`, nested as it is and named by its path.

    `shapes` is nested the same way, with one example's shape at each leaf. `batch_size` is put in front.
    """
    batch = [] if batch_size is None else [batch_size]
    found = _pair(shapes, dtypes, name)
    made = (bF.placeholder(dtype, [*batch, *shape], path) for (path, dtype), shape in zip(leaves(dtypes, name), found))
    return map_leaves(lambda _: next(made), dtypes)


def _pair(shapes: Any, dtypes: Any, path: str) -> list[Any]:
    """The shapes, in the order of the leaves of `dtypes`. A shape is a list itself, so `dtypes` leads."""
    if not isinstance(dtypes, (Mapping, list, tuple)):
        if isinstance(shapes, Mapping) or not np.iterable(shapes):
            raise ShapeError(f"make_placeholders: {path!r} has one dtype, but {shapes!r} is not a shape")
        return [shapes]
    if _keys(shapes) != _keys(dtypes):
        raise ShapeError(f"make_placeholders: at {path or 'the top'}, the shapes {shapes} do not match {dtypes}")
    keys = dtypes if isinstance(dtypes, Mapping) else range(len(dtypes))
    return [shape for key in keys for shape in _pair(shapes[key], dtypes[key], f"{path}.{key}".lstrip("."))]


def _keys(tree: Any) -> set[Any] | None:
    if isinstance(tree, (list, tuple)):
        return set(range(len(tree)))
    return set(tree) if isinstance(tree, Mapping) else None
