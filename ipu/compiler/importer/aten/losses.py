"""The losses that torch cannot decompose."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import aten, wide

_NEVER = -1e30  # a log probability. With -inf, the gradient would be NaN.


@aten("ipu::ctc_loss")
def ctc_loss(
    scores: Tensor, targets: Tensor, steps: Any, lengths: Any, blank: int, reduction: int, zero_infinity: bool
) -> Tensor:
    """Graves' forward algorithm, over each target with blanks around its labels. `reduction` is none, mean or sum."""
    scores = wide(scores if scores.ndim == 3 else scores[:, None])
    steps, lengths = (bF.cast(x, "int32").reshape([-1, 1]) for x in (steps, lengths))
    targets, batch = bF.cast(targets, "int32"), scores.shape[1]
    if targets.ndim == 1:  # all targets, end to end
        places = bF.cumsum(lengths, 0, exclusive=True) + np.arange(min(targets.size, len(scores)))
        targets = bF.gather(targets, bF.minimum(places, targets.size - 1))
    targets = bF.where(lengths > np.arange(targets.shape[1]), targets, blank)
    labels = bF.pad(bF.stack([bF.full(targets.shape, blank), targets], 2).flatten(1), [(0, 0), (0, 1)], blank)

    def moved(x: Tensor, by: int, fill: float) -> Tensor:
        return bF.pad(x, [(0, 0), (by, 0)], fill)[:, :-by]

    may_skip = labels != moved(labels, 2, blank)
    alpha = bF.broadcast_to(np.where(np.arange(labels.shape[1]), _NEVER, 0), labels.shape)
    for time, chances in enumerate(bF.take_along_axis(scores, labels[None], 2)):
        ways = [alpha, moved(alpha, 1, _NEVER), bF.where(may_skip, moved(alpha, 2, _NEVER), _NEVER)]
        alpha = bF.where(steps > time, bF.logsumexp(bF.stack(ways), 0) + chances, alpha)
    ends = bF.take_along_axis(
        bF.pad(alpha, [(0, 0), (1, 0)], _NEVER), bF.minimum(2 * lengths + [0, 1], labels.shape[1]), 1
    )
    loss = -bF.logsumexp(ends, 1)
    loss = bF.where((loss > -_NEVER / 2) | (lengths[:, 0] > targets.shape[1]), 0 if zero_infinity else np.inf, loss)
    return (loss, bF.sum(loss / wide(bF.maximum(lengths[:, 0], 1))) / batch, bF.sum(loss))[reduction]
