"""torch's losses, from their values for each element. The tracing exporter lacks most of them."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch.nn import functional

from ipu.sim.poptorch.forms import FORMS, form, norm

_OTHERS = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
LOSSES = {getattr(functional, name) for name in dir(functional) if name.endswith("_loss") or name in _OTHERS}
_IMPOSSIBLE = -1e30  # as a logarithm. Infinity would make NaN of the gradients.


def reduced(x: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction == "batchmean":
        return x.sum() / (len(x) if x.dim() else 1)
    return x if reduction == "none" else getattr(x, reduction)()


def _reduction(reduction: str, options: dict[str, Any]) -> str:
    """The two older arguments, which this takes out of `options`, overrule it."""
    legacy = [options.pop(key, None) for key in ("size_average", "reduce")]
    return reduction if legacy == [None, None] else torch.nn._reduction.legacy_get_string(*legacy)


def _loss(name: str) -> Callable[[Any], None]:
    def register(each: Callable[..., Any]) -> None:
        def loss(f: Any, *args: Any, reduction: str = "mean", weight: Any = None, **options: Any) -> torch.Tensor:
            if f not in LOSSES:  # torch's own spelling, with a number for the reduction
                return f(*args, **options)
            reduction = _reduction(reduction, options)
            losses = each(*args, **options)
            return reduced(losses if weight is None else losses * weight, reduction)

        FORMS[name] = loss

    return register


def _softplus(x: Any) -> Any:
    return -FORMS["log_sigmoid"](None, -x)


def _log(x: Any) -> Any:
    """As in torch's losses, that of 0 is -100."""
    zero = (x == 0).to(x.dtype)
    return (x + zero).log() - 100 * zero


_loss("l1_loss")(lambda x, y: (x - y).abs())
_loss("mse_loss")(lambda x, y: (x - y) * (x - y))
_loss("binary_cross_entropy")(lambda x, y: (y - 1) * _log(1 - x) - y * _log(x))
_loss("soft_margin_loss")(lambda x, y: _softplus(-x * y))
_loss("margin_ranking_loss")(lambda a, b, y, margin: (margin - y * (a - b)).relu())
_loss("hinge_embedding_loss")(lambda x, y, margin: (margin - x).relu() * (y != 1) + x * (y != -1))
_loss("kl_div")(lambda x, y, log_target: y.exp() * (y - x) if log_target else y * (_log(y) - x))


@_loss("smooth_l1_loss")
def _smooth_l1(x: Any, y: Any, beta: float) -> Any:
    gap = (x - y).abs()
    return torch.where(gap < beta, gap * gap / (2 * beta), gap - beta / 2) if beta else gap


@_loss("binary_cross_entropy_with_logits")
def _with_logits(x: Any, y: Any, pos_weight: Any = None) -> Any:
    return (1 - y) * _softplus(x) + (y if pos_weight is None else y * pos_weight) * _softplus(-x)


@form("multilabel_soft_margin_loss")
def _multilabel(f: Any, x: Any, y: Any, *, weight: Any, **options: Any) -> Any:
    each = _softplus(x) - x * y
    rows = (each if weight is None else each * weight).mean(-1)
    return reduced(rows, _reduction(options["reduction"], options))


@_loss("poisson_nll_loss")
def _poisson(x: Any, y: Any, log_input: bool, full: bool, eps: float) -> Any:
    loss = x.exp() - y * x if log_input else x - y * (x + eps).log()
    safe = y.clamp(min=1)
    return loss + (y > 1) * (safe * safe.log() - safe + (2 * math.pi * safe).log() / 2) if full else loss


@_loss("cosine_embedding_loss")
def _cosine(a: Any, b: Any, y: Any, margin: float) -> Any:
    cosine = (a * b).sum(-1) / (((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)).sqrt()
    return (y == 1) * (1 - cosine) + (y == -1) * (cosine - margin).relu()


@_loss("triplet_margin_loss")
def _triplet(anchor: Any, positive: Any, negative: Any, margin: float, p: float, eps: float, swap: bool) -> Any:
    far = norm(anchor - negative + eps, p)
    far = torch.minimum(far, norm(positive - negative + eps, p)) if swap else far
    return (margin + norm(anchor - positive + eps, p) - far).relu()


@form("cross_entropy")
def _cross_entropy(f: Any, x: Any, y: Any, *, label_smoothing: float = 0, **options: Any) -> Any:
    if not (label_smoothing or y.is_floating_point()) and x.dim() > 1:
        return f(x, y.long(), **options)
    options["reduction"] = _reduction(options["reduction"], options)
    logs = x.log_softmax(axis := min(1, x.dim() - 1))
    if y.is_floating_point():
        each, counted = -(logs * y).sum(axis), torch.ones([], dtype=x.dtype)
    else:
        counted = y != options["ignore_index"]
        each = -logs.gather(axis, (y * counted).long().unsqueeze(axis)).squeeze(axis)
    each = ((1 - label_smoothing) * each - label_smoothing * logs.mean(axis)) * counted
    if options["reduction"] == "mean":
        return each.sum() / counted.to(x.dtype).expand(each.shape).sum()
    return reduced(each, options["reduction"])


@form("nll_loss")
def _nll(f: Any, x: Any, y: Any, **options: Any) -> Any:
    y = y.long()  # PopTorch's labels may be int32
    return f(x, y, **options) if x.dim() > 1 else f(x[None], y.reshape(1), **options).reshape([])


@form("ctc_loss")
def _ctc(f: Any, logs: Any, targets: Any, *lengths: Any, blank: int, reduction: str, zero_infinity: bool) -> Any:
    """The forward algorithm, over the targets with a blank around each."""
    logs = logs.float() if logs.dim() == 3 else logs.float()[:, None]
    steps, sizes = (torch.as_tensor(n).long().reshape(-1) for n in lengths)
    rows, targets = logs.shape[1], targets.long()
    if targets.dim() == 1:  # one after another
        places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(len(targets))
        targets = targets[places * (places < len(targets))]
    targets = torch.where(torch.arange(targets.shape[1]) < sizes[:, None], targets, blank)
    blanks = torch.full([rows, targets.shape[1] + 1], blank)
    labels = torch.stack([blanks, torch.cat([targets, blanks[:, :1]], 1)], 2).reshape(rows, -1)
    no_skip = (labels == torch.cat([labels[:, :2], labels[:, :-2]], 1)) * _IMPOSSIBLE
    emitted = logs.gather(2, labels.expand(len(logs), -1, -1)).unbind()

    def moved(x: Any, by: int) -> Any:
        return torch.cat([torch.full([rows, by], _IMPOSSIBLE), x[:, :-by]], 1)

    def log_sum(*terms: Any) -> Any:
        top = (stacked := torch.stack(terms)).amax(0)
        return top + (stacked - top).exp().sum(0).log()

    alpha = emitted[0] + (torch.arange(labels.shape[1]) > 1) * _IMPOSSIBLE
    for step in range(1, len(logs)):
        new = log_sum(alpha, moved(alpha, 1), moved(alpha, 2) + no_skip) + emitted[step]
        alpha = torch.where(step < steps[:, None], new, alpha)
    loss = -log_sum(*(x.gather(1, 2 * sizes[:, None])[:, 0] for x in (alpha, moved(alpha, 1))))
    loss = torch.where(loss > -_IMPOSSIBLE / 2, 0.0 if zero_infinity else math.inf, loss)
    return loss.sum() if reduction == "sum" else (loss / (sizes + (sizes == 0))).mean()
