"""Where folding cannot rely on ONNX Runtime's kernels."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import numpy as np

from ipu.compiler.importer.reading import SourceNode

# Ops that move, compare or do plain arithmetic, whose kernels are right for NaN and inf too.
_INDIFFERENT = re.compile(
    "Abs|Add|Cast|CastLike|Compress|Concat|Div|Equal|Exp|Gather.*|Greater.*|IsInf|IsNaN|Less.*|Log|Mul|Neg|NonZero|Pad|"
    "Slice|Split|Sub|Tile|Trilu|Where"
)
_SUMMING = re.compile("Arg.*|Einsum|Gemm|MatMul|Reduce.*")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Max": lambda *inputs: functools.reduce(np.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(np.minimum, inputs),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x.astype(np.float64))),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
}
_INTEGER_REDUCTIONS: dict[str, tuple[np.ufunc, Callable[..., Any]]] = {
    "ReduceL1": (np.add, np.abs),
    "ReduceMax": (np.maximum, np.asarray),
    "ReduceMin": (np.minimum, np.asarray),
    "ReduceProd": (np.multiply, np.asarray),
    "ReduceSum": (np.add, np.asarray),
    "ReduceSumSquare": (np.add, np.square),
}


def runtime_is_right(node: SourceNode, arrays: dict[str, np.ndarray]) -> bool:
    """If not, the op's rule computes it. Many kernels lose a NaN or an inf, and some go wrong on nothing."""
    if node.op == "LayerNormalization":  # whose variance a large mean cancels
        return False
    if _SUMMING.fullmatch(node.op):
        no_axes = not (node.attrs.get("axes") or np.size(arrays.get("x1", ())))
        if not arrays["x0"].size or (no_axes and node.attrs.get("noop_with_empty_axes")):
            return False
    return bool(_INDIFFERENT.fullmatch(node.op)) or all(np.isfinite(x).all() for x in arrays.values())


def in_numpy(node: SourceNode, arrays: dict[str, np.ndarray]) -> Any:
    """The result where ONNX Runtime's would be wrong, or else None.

    It takes integers through float64, saturates them, compares only half of an int64, and dies of some divisions.
    """
    x, other = arrays.get("x0"), arrays.get("x1")
    if x is None:
        return None
    with np.errstate(all="ignore"):
        if node.op in _ELEMENTWISE:
            return _ELEMENTWISE[node.op](*arrays.values())
        if node.op == "Clip" and not node.attrs:
            x = x if other is None else np.maximum(x, other)
            return np.minimum(x, arrays.get("x2", x))
        if x.dtype.kind not in "iu":
            return None
        if node.op in _INTEGER_REDUCTIONS and (x.size or node.op not in ("ReduceMax", "ReduceMin")):
            combine, each = _INTEGER_REDUCTIONS[node.op]
            axes = node.attrs.get("axes", []) if other is None else other.ravel().tolist()
            every = () if node.attrs.get("noop_with_empty_axes") else None
            return combine.reduce(each(x), tuple(axes) or every, x.dtype)
        if other is None or other.dtype.kind not in "iu":
            return None
        if node.op == "Pow":  # a negative power truncates to 0, unless x is 1 or -1
            power = np.power(x.astype(np.uint64), np.abs(other).astype(np.uint64))
            return np.where((other < 0) & (np.abs(x) != 1), np.uint64(0), power)
        if node.op not in ("Div", "Mod"):
            return None
        if not other.all():
            raise ZeroDivisionError("it divides an integer by zero")
        turned = other.astype(np.int64) == -1 if x.dtype.kind == "i" else False
        other = np.where(turned, np.ones_like(other), other)
        if node.op == "Mod":
            return (np.fmod if node.attrs.get("fmod") else np.mod)(x, other)
        return np.where(turned, -x, (x - np.fmod(x, other)) // other)
