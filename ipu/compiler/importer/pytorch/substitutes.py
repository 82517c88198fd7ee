"""Forms that torch.export can follow, for functions of torch's that it cannot, or gets wrong."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")


@torch.library.custom_op("ipu::ctc_loss", mutates_args=())
def _ctc_op(
    scores: torch.Tensor,
    targets: torch.Tensor,
    steps: torch.Tensor,
    lengths: torch.Tensor,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> torch.Tensor:
    return F.ctc_loss(scores, targets, steps, lengths, blank, _REDUCTIONS[reduction], zero_infinity)


_ctc_op.register_fake(lambda scores, *given: scores.new_empty(() if given[4] else scores.shape[1:-1]))


def _ctc_loss(scores: Any, targets: Any, *lengths: Any, blank: int, reduction: str, zero_infinity: bool) -> Any:
    return _ctc_op(scores, targets, *map(torch.as_tensor, lengths), blank, _REDUCTIONS.index(reduction), zero_infinity)


def _gaussian_loss(mean: Any, target: Any, variance: Any, *, full: bool, eps: float, reduction: str) -> Any:
    variance = torch.as_tensor(variance, dtype=mean.dtype)
    variance = variance[..., None] if variance.dim() == mean.dim() - 1 else variance
    variance = variance.detach().clamp(min=eps) + (variance - variance.detach())  # the limit stops no gradient
    loss = (variance.log() + (mean - target) ** 2 / variance + full * math.log(2 * math.pi)) / 2
    return loss if reduction == "none" else getattr(loss, reduction)()


def _narrow(x: Any, dim: int, start: Any, length: int) -> Any:
    if not isinstance(start, torch.Tensor):
        return torch.narrow(x, dim, start, length)
    return x.index_select(dim, start % x.shape[dim] + torch.arange(length, device=x.device))


def _margin_loss(scores: Any, target: Any, **options: Any) -> Any:
    loss = F.multilabel_margin_loss(scores, target, **options)
    return loss.reshape(()) if scores.dim() < 2 else loss


def _unchunked(*arguments: Any, **options: Any) -> Any:
    return F.linear_cross_entropy(*arguments, **{**options, "options": None})


def _adaptive_softmax(layer: Any, input_: Any, target_: Any) -> Any:
    """Every cluster is computed for every row."""
    scores = layer.log_prob(input_.reshape(-1, input_.shape[-1])).gather(1, target_.reshape(-1, 1))
    return torch.nn.modules.adaptive._ASMoutput(scores.reshape(target_.shape), -scores.mean())


def _across_maps(layer: Any, input: Any) -> Any:
    before = (layer.size - 1) // 2
    squares = F.pad(input * input, [0, 0, 0, 0, before, layer.size - 1 - before])
    return input * (layer.k + layer.alpha * squares.unfold(1, layer.size, 1).mean(-1)) ** -layer.beta


def _batch_norm(layer: Any, input: Any) -> Any:
    """Without a momentum, torch reads the count of batches to average over them all."""
    if not (layer.training and layer.momentum is None and layer.track_running_stats):
        return type(layer).forward(layer, input)
    axes, count = [0, *range(2, input.dim())], layer.num_batches_tracked.add_(1)
    for old, new in ((layer.running_mean, input.detach().mean(axes)), (layer.running_var, input.detach().var(axes))):
        old.add_((new - old) / count)
    return F.batch_norm(input, None, None, layer.weight, layer.bias, True, 0.0, layer.eps)


def _detach_in_place(x: Any) -> Any:
    return x.copy_(x.detach()) if x.grad_fn else x


def _cov(input: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    x = torch.atleast_2d(input if input.is_floating_point() else input.float())
    weights = math.prod((w for w in (fweights, aweights) if w is not None), start=x.new_ones(x.shape[1]))
    total = weights.sum()
    free = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    x = x - (x * weights).sum(1, keepdim=True) / total
    return (x @ (x * weights).T / free.clamp(min=0)).squeeze()


def _corrcoef(input: Any) -> Any:
    covariance = _cov(input)
    if not covariance.dim():
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


def _set_data(x: Any, value: Any) -> None:
    """`x.data = value`, after which the gradient goes where it went before."""
    with torch.enable_grad():
        x.copy_(value.detach() + torch.where(x.isfinite(), x - x.detach(), 0) if x.requires_grad else value.detach())


_LAYERS: dict[Any, Callable[..., Any]] = {
    torch.nn.AdaptiveLogSoftmaxWithLoss.forward: _adaptive_softmax,
    torch.nn.BatchNorm1d.forward: _batch_norm,  # which the other batch norms share
    torch.nn.CrossMapLRN2d.forward: _across_maps,
}
_FORMS: dict[Any, Callable[..., Any]] = {
    torch.Tensor.detach_: _detach_in_place,
    **dict.fromkeys((torch.cov, torch.Tensor.cov), _cov),
    **dict.fromkeys((torch.corrcoef, torch.Tensor.corrcoef), _corrcoef),
    F.ctc_loss: _ctc_loss,
    F.gaussian_nll_loss: _gaussian_loss,
    F.multilabel_margin_loss: _margin_loss,
    getattr(F, "linear_cross_entropy", None): _unchunked,
}


def substitute(function: Any, args: Any) -> Callable[..., Any]:
    if function in (torch.narrow, torch.Tensor.narrow) and len(args) == 4:
        return _narrow
    if function == torch.Tensor.data.__set__ and (args[0].grad_fn or not isinstance(args[0], torch.nn.Parameter)):
        return _set_data if (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype) else function
    return _FORMS.get(function, function)


def substitute_layers(module: Any) -> None:
    """Only for a module that is borrowed."""
    for part in module.modules():
        if form := _LAYERS.get(getattr(part.forward, "__func__", None)):
            part.forward = functools.partial(form, part)
