"""What stands in for those of ONNX Runtime's kernels that lose a NaN or an inf. See `Guard`."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ipu.builder.records.kernels import Draft, Guard, floats, longs
from ipu.ir.dtypes import FLOAT32

Same = Callable[..., Any]
_NAN, _ZERO = floats(np.nan), floats(0)


def _nans(t: Draft, x: str) -> str:
    return t.cast(t("IsNaN", x), FLOAT32)


def extreme(sign: int) -> Guard:
    """For the greatest (1) or the least (-1) of some values. The kernels skip NaN, and start from a finite value."""

    def careful(t: Draft, same: Same, x: str) -> str:
        start = floats(-sign * np.inf)
        ranks = t("Add", t.cast(t("Not", t("Equal", x, start)), FLOAT32), _nans(t, x))
        best = t("Abs", same(t("Mul", ranks, floats(sign))))
        return t("Where", t("Equal", best, floats(2)), _NAN, t("Where", t("Equal", best, _ZERO), start, same(x)))

    return Guard(careful)


def _ordered(t: Draft, x: str, sign: int) -> str:
    """float64 in the order of `x`, with NaN beyond the infinity of that sign."""
    finite = t("Clip", t.cast(x, np.float64), np.array(-1e100), np.array(1e100))
    return t("Where", t("IsNaN", x), np.array(sign * 1e200), finite)


def position(sign: int) -> Guard:
    """For the place of the greatest (1) or the least (-1) value, which is that of the first NaN."""
    return Guard(lambda t, same, x: same(_ordered(t, x, sign)))


def top(axis: int) -> Guard:
    """For TopK, where NaN is the greatest value."""

    def careful(t: Draft, same: Same, x: str, k: str) -> list[str]:
        _, indices = same(_ordered(t, x, 1), k)
        return [t("GatherElements", x, indices, axis=axis), indices]

    return Guard(careful)


def scattered_extreme(axis: int) -> Guard:
    def careful(t: Draft, same: Same, start: str, indices: str, values: str) -> str:
        count = t("ScatterElements", _nans(t, start), indices, _nans(t, values), axis=axis, reduction="add")
        return t("Where", t("Greater", count, _ZERO), _NAN, same(start, indices, values))

    return Guard(careful, reads=(0, 2))


def recurrence(steps: int, reads: tuple[int, ...]) -> Guard:
    """For LSTM and GRU, whose gates clip a NaN away. A sample's whole state is NaN once one has entered."""

    def careful(t: Draft, same: Same, x: str, w: str, r: str, *rest: str) -> list[str]:
        bias, lengths, *states = (*rest, "", "")
        shares = t("MatMul", x, t("Transpose", w, perm=[0, 2, 1]))
        counts = [t("ReduceSum", _nans(t, each), longs([2])) for each in (shares, *filter(None, states))]
        counts += [t("ReduceSum", _nans(t, weight), keepdims=0) for weight in (r, bias) if weight]
        times = np.arange(steps, dtype=np.int32).reshape(-1, 1, 1)
        live = t.cast(t("Less", times, t.reshape(lengths, [-1, 1])), FLOAT32) if lengths else floats(1)
        so_far = t("CumSum", t("Mul", t("Sum", *counts), live), longs(0))  # [steps, batch, 1]
        spoilt = [t("Unsqueeze", t("Mul", so_far, live), longs([1])), *[t("Gather", so_far, longs([-1]))] * 2]
        return [t("Where", t("Greater", count, _ZERO), _NAN, y) for count, y in zip(spoilt, same(x, w, r, *rest))]

    return Guard(careful, reads)


KEEPS_NAN = Guard(lambda t, same, x: t("Where", t("IsNaN", x), x, same(x)))
MASKING = Guard(lambda t, same, x, mask: t("Where", t("Greater", mask, _ZERO), x, _ZERO))  # for a product with 0 or 1
