"""Finding the op of a module whose import is wrong.

The module runs again, and each op's result is looked for among the graph's tensors. Where it is found, the graph's
takes its place. Rounding errors then cannot grow or tip a near tie, so a result that is not found is that op's own.
"""

from __future__ import annotations

import collections
import functools
from typing import Any, Iterable, Mapping, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from ipu.compiler.differences import MASK_FILL
from ipu.compiler.importer.aten.sentinels import NARROWED
from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.pytorch.borrowing import storage_of, tensors_in, written_by
from ipu.compiler.importer.pytorch.watching import Run, Tracker, current_line, name_of

_SAMPLED = 16  # elements that rule out most candidates
_RANKING = ("topk", "sort", "kthvalue", "median", "nanmedian", "mode")  # torch does not say which of equals wins


class Culprit(NamedTuple):
    op: str
    line: str
    is_tie: bool
    is_too_large: bool  # its integers outgrow 32 bits


def allowance(expected: np.ndarray, share: float) -> Any:
    """How far each element may be off: by `share` of itself, and a tenth of that of the tensor's largest."""
    if expected.dtype.kind != "f":
        return 0
    sizes = np.abs(expected.astype(np.float32))
    sizes = np.where(sizes < MASK_FILL, sizes, 0)
    return share * (sizes + sizes.max(initial=0) / 10) + 1e-30


def agree(expected: np.ndarray, found: np.ndarray, allowed: Any) -> np.ndarray:
    """Element by element."""
    for limit, narrow in NARROWED.items() if expected.dtype == np.int64 else ():
        expected = np.where((expected == limit) & (found == narrow), narrow, expected)
    wide: Any = np.float32 if expected.dtype.kind == "f" else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = expected.astype(wide, copy=False), found.astype(wide, copy=False)
        return (
            (a == b)
            | (np.abs(a - b) <= allowed)
            | ((a != a) & (b != b))
            | (np.minimum(a * np.sign(a), b * np.sign(a)) >= MASK_FILL)
        )


def meets_ties(op: str, args: Any) -> bool:
    return op in _RANKING and args[0].unique().numel() < args[0].numel()


class Follower(Tracker):
    """Keeps a run in step with the graph. `blamed` has the culprit behind each storage that has left it."""

    def __init__(
        self, run: Run, varying: Any, *, tensors: Iterable[np.ndarray], share: float, blamed: dict[int, Culprit]
    ) -> None:
        super().__init__(run, varying)
        self._share, self._blamed, self._ours = share, blamed, collections.defaultdict(list)
        for array in tensors:
            self._ours[array.size, array.dtype.kind == "f"].append(array.reshape(-1))

    def compute(self, op: Any, args: Any, kwargs: Any, varies: bool) -> Any:
        given = tensors_in((args, kwargs))
        before, named = tree_map(_copied, (args, kwargs)) if varies and written_by(op, args, kwargs) else (args, kwargs)
        result = op(*args, **kwargs)
        inherited = next((self._blamed[key] for key in map(storage_of, given) if key in self._blamed), None)
        for index, x in enumerate(tensors_in(result)):
            if getattr(op, "is_view", False) or not x.numel() or x.is_complex():
                continue
            is_whole = x.numel() * x.element_size() == x.untyped_storage().nbytes()
            if not varies or self._adopt(x, functools.partial(_spread, op, before, named, index)):
                self._blamed.pop(storage_of(x), None) if is_whole else None
            else:
                name = name_of(op)
                is_tie = not x.is_floating_point() and meets_ties(name, args)
                is_too_large = x.dtype == torch.int64 and int(x.abs().max()) >= 2**31
                self._blamed[storage_of(x)] = inherited or Culprit(name, current_line(), is_tie, is_too_large)
        return result

    def _adopt(self, x: Any, spread: Any) -> bool:
        expected = array_from(x).reshape(-1)
        candidates, allowed = self._ours[expected.size, expected.dtype.kind == "f"], allowance(expected, self._share)
        found = _nearest(expected, candidates, allowed)
        if found is None and candidates:
            found = _nearest(expected, candidates, allowed + spread(self._share / 1000))
        if found is not None:
            x.copy_(torch.from_numpy(np.array(found)).reshape(x.shape))
        return found is not None


def _copied(x: Any) -> Any:
    return x.clone() if isinstance(x, torch.Tensor) else x


def _nearest(expected: np.ndarray, candidates: list[np.ndarray], allowed: Any) -> np.ndarray | None:
    some = slice(None, None, max(expected.size // _SAMPLED, 1))
    allowed = np.broadcast_to(allowed, expected.shape)
    likely = (x for x in candidates if agree(expected[some], x[some], allowed[some]).all())
    with np.errstate(invalid="ignore", over="ignore"):
        matching = [x for x in likely if agree(expected, x, allowed).all()]
        return min(matching, key=lambda x: np.nansum(np.abs(x.astype(float) - expected)), default=None)


def _spread(op: Any, args: Any, kwargs: Mapping[str, Any], index: int, step: float) -> Any:
    """Ten times what one of an op's results moves by if its inputs are off by a few roundings."""
    generator, results = torch.Generator().manual_seed(0), []

    def jittered(size: float, x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return _copied(x)
        return (x * (1 + size * (2 * torch.rand(x.shape, generator=generator) - 1))).to(x.dtype)

    for size in (0, step, step, step, step):
        some, named = tree_map(functools.partial(jittered, size), (args, kwargs))
        results.append(array_from(tensors_in(op(*some, **named))[index]).reshape(-1).astype(np.float64))
    with np.errstate(invalid="ignore"):
        return 10 * np.nan_to_num(np.abs(np.array(results[1:]) - results[0]), posinf=0).max(0)
