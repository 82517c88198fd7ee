"""Rows that the data chooses, as a mixture of experts does with `x[mask]` or `torch.where(mask)`.

A selection gets room for every row that could be chosen. The chosen ones come first, and the rest repeat row 0.
Ops that treat each row by itself run on all, and the op that puts the rows back leaves the padding out.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.indexing import is_mask
from ipu.compiler.importer.aten.registry import array_of
from ipu.compiler.importer.problems import BOUNDED, DependsOnData, Refusal
from ipu.compiler.importer.rules.indexing import compacted, coordinates
from ipu.compiler.importer.rules.shapes import on_axis

_AXIS_ARGUMENTS = ("dim", "dims", "dimension")
_MOVES_AXES = ("aten::unsqueeze", "aten::squeeze", "aten::permute")
# Ops without an axis among their arguments, and the first axis over which they mix rows.
_MIXES_FROM = {"aten::convolution": 1, "aten::scaled_dot_product_attention": -2, "aten::layer_norm": -1}
_MIXES_FROM.update({"aten::rms_norm": -1, "aten::group_norm": 1, "aten::pad": -1, "aten::triu": -2, "aten::tril": -2})
_MIXES_ALL = ("aten::_native_batch_norm_legit", "aten::_native_batch_norm_legit_functional", "aten::lstm", "aten::gru")


def refusal() -> Refusal:
    return DependsOnData(
        "the shape of its result depends on the data, as that of NonZero does",
        f"{BOUNDED} Or replace the selection with torch.where, or take a fixed number of items with topk.",
    )


def _tensors(values: Any) -> list[Any]:
    return [x for x in torch.utils._pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def symbols(values: Any) -> set[Any]:
    """The open sizes of some tensors."""
    sizes = (size for x in _tensors(values) for size in x.shape if isinstance(size, torch.SymInt))
    return {symbol for size in sizes for symbol in size.node.expr.free_symbols}


def _axes(x: Any, symbol: Any) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if isinstance(size, torch.SymInt) and size.node.expr.has(symbol)]


def _masks(node: Any) -> list[Any]:
    name = getattr(getattr(node.target, "_schema", None), "name", "")
    if name == "aten::nonzero":
        return [node.args[0].meta["val"]]
    indices = (index.meta["val"] for index in node.args[1] if index is not None) if name == "aten::index" else ()
    return [x for x in indices if x.dtype in (torch.bool, torch.uint8)]


def _share_symbols(nodes: Sequence[Any]) -> None:
    """Selections that torch requires to be equally long get one symbol."""
    asserted = (node.args[0].meta["val"] for node in nodes if "_assert_scalar" in str(node.target))
    for claim in (x.node for x in asserted if isinstance(x, torch.SymBool)):
        if claim.expr.is_Equality and all(side.is_Symbol for side in claim.expr.args):
            claim.shape_env._set_replacement(claim.expr.rhs, claim.expr.lhs, "asserted")


class Selections:
    """The size that stands for each of torch's symbols, and how many rows are real."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self.sizes: dict[Any, int] = {}
        self.counts: dict[Any, Tensor] = {}
        _share_symbols(nodes)
        for node in nodes:
            for mask in (mask for mask in _masks(node) if not symbols(mask)):
                for symbol in symbols(node.meta["val"]) - symbols([x.meta["val"] for x in node.all_input_nodes]):
                    self.sizes[symbol] = min(self.sizes.get(symbol, mask.numel()), mask.numel())

    def size(self, size: Any) -> int:
        value = size.node.expr.xreplace(self.sizes) if isinstance(size, torch.SymInt) else size
        if getattr(value, "free_symbols", None):
            raise refusal()
        return int(value)

    def settle(self, declared: Any, found: Any) -> None:
        """Take the sizes from a result that was computed from constants."""
        pairs = zip(declared.shape, found.shape) if isinstance(declared, torch.Tensor) else [(declared, found)]
        for size, number in pairs:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.sizes[size.node.expr] = number

    def select(self, mask: Tensor, result: Any) -> list[Tensor]:
        """The coordinates of the chosen elements. `result` has the selection's size among its own."""
        if (known := array_of(mask)) is not None:
            self.sizes.update(dict.fromkeys(symbols(result), int(np.count_nonzero(known))))
            return [bF.constant(places) for places in np.nonzero(known)]
        found = symbols(result) & self.sizes.keys()
        if len(found) != 1:
            raise refusal()
        (symbol,) = found
        places, self.counts[symbol] = compacted(mask != 0, self.sizes[symbol])
        return coordinates(places, mask.shape)

    def unmasked(self, indices: list[Any], result: Any) -> list[Any]:
        if sum(map(is_mask, indices)) > 1:
            raise refusal()
        return [x for index in indices for x in (self.select(index, result) if is_mask(index) else [index])]

    def padded(self, values: Any) -> set[Any]:
        return symbols(values) & self.counts.keys()

    def valid(self, op: Any, arguments: dict[str, Any], result: Any) -> Tensor | None:
        """For an op that takes the rows of a selection and gives none: which are real, along their axis."""
        given = self.padded(arguments)
        lost = given - symbols(result)
        for symbol in given - lost:
            if not _rows_stay_apart(op, arguments, result, symbol):
                raise refusal()
        if not lost:
            return None
        symbol, holders = lost.pop(), _tensors(arguments.get("indices", arguments.get("index", arguments)))
        holder = next((x for x in holders if _axes(x, symbol)), None)
        real = bF.arange(self.sizes[symbol]) < self.counts[symbol]
        if holder is None:  # the indices are a mask, which has become coordinates
            return real
        if lost or not _is_plain(holder, symbol):
            raise refusal()
        return on_axis(real, _axes(holder, symbol)[0], holder.ndim)  # type: ignore[arg-type,return-value]


def _is_plain(x: Any, symbol: Any) -> bool:
    """Whether the selection is at most one axis of x, and all of that axis."""
    return [x.shape[axis].node.expr for axis in _axes(x, symbol)] in ([], [symbol])


def _rows_stay_apart(op: Any, arguments: dict[str, Any], result: Any, symbol: Any) -> bool:
    name, holders = op._schema.name, [x for x in _tensors(arguments) if _axes(x, symbol)]
    if name in _MIXES_ALL or not all(_is_plain(x, symbol) for x in (*holders, *_tensors(result))):
        return False
    x, (axis,) = holders[0], _axes(holders[0], symbol)
    if name in ("aten::view", "aten::_unsafe_view"):
        return math.prod(x.shape[:axis]) == math.prod(result.shape[: _axes(result, symbol)[0]])
    if name == "aten::index" and x is arguments["self"]:
        return axis >= len(arguments["indices"]) or arguments["indices"][axis] is None
    if name in ("aten::index_select", "aten::gather") and x is arguments["index"]:
        return True
    if name == "aten::slice" and arguments["start"] in (None, 0):
        return True
    named = [n for key in _AXIS_ARGUMENTS if key in arguments for n in np.atleast_1d(arguments[key] or 0).tolist()]
    mixed = range(_MIXES_FROM[name] % x.ndim, x.ndim) if name in _MIXES_FROM else [n % x.ndim for n in named]
    return name in _MOVES_AXES or axis not in mixed
