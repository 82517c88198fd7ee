"""Sequences and optionals. They exist only during import, as lists and None, so their lengths must be fixed."""

from typing import Any, List, Optional, Union

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.registry import Context, lowering
from ipu.compiler.importer.rules.shapes import cut
from ipu.compiler.importer.values import Known, Value, settle, tensor_of


def _items(sequence: Value) -> List[Value]:
    if not isinstance(sequence, list):
        raise ValueError("its input is not a sequence")
    return sequence


@lowering("SequenceEmpty SequenceConstruct")
def construct(*items: Value, dtype: int = 1) -> Value:
    return list(items)


@lowering("SequenceAt")
def at(sequence: Value, position: int) -> Value:
    return _items(sequence)[position]


@lowering("SequenceLength")
def length(sequence: Value) -> np.ndarray:
    return np.array(len(_items(sequence)), np.int64)


@lowering("SequenceInsert")
def insert(sequence: Value, item: Value, position: Optional[int] = None) -> Value:
    items = list(_items(sequence))
    items.insert(len(items) if position is None else position, item)
    return items


@lowering("SequenceErase")
def erase(sequence: Value, position: int = -1) -> Value:
    items = list(_items(sequence))
    del items[position]
    return items


@lowering("SplitToSequence")
def split(
    x: Tensor, split: Optional[np.ndarray] = None, *, context: Context, axis: int = 0, keepdims: int = 1
) -> Value:
    if split is not None and split.ndim:
        sizes = split.tolist()
    else:
        each = 1 if split is None else split.item()
        context.scope.ledger.spend(x.shape[axis] // each, context.label)
        sizes = [min(each, x.shape[axis] - start) for start in range(0, x.shape[axis], each)]
    parts = cut(x, sizes, axis)
    return [settle(part if keepdims or split is not None else bF.squeeze(part, axis), "") for part in parts]


def join(items: List[Value], axis: int, stack: bool) -> Union[Tensor, np.ndarray]:
    """Concatenate or stack, keeping the result known if every item is."""
    if items and all(isinstance(item, Known) and not item.is_weight for item in items):
        return (np.stack if stack else np.concatenate)([item.array for item in items], axis)  # type: ignore
    return (bF.stack if stack else bF.concat)([tensor_of(item) for item in items], axis)


@lowering("ConcatFromSequence")
def concat(sequence: Value, *, axis: int, new_axis: int = 0) -> Union[Tensor, np.ndarray]:
    return join(_items(sequence), axis, bool(new_axis))


@lowering("Optional OptionalGetElement")
def optional(item: Value = None, *, type: Any = None) -> Value:
    return item


@lowering("OptionalHasElement")
def has_element(item: Value = None) -> np.ndarray:
    return np.array(item is not None)
