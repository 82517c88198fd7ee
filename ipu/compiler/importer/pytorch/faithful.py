"""Writing out, in ops that they get right, what torch's ONNX exporters drop or get wrong."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

from ipu.compiler.importer.pytorch.watching import in_function
from ipu.ir.graph import GRAPHCORE
from ipu.torch import traced_node

_GIVE_FLOATS = "exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal sigmoid erf sin cos tan asin acos atan tanh"


class Faithful(TorchFunctionMode):  # type: ignore[misc]
    """Also marks where gradients stop, if the exporter `traces`."""

    def __init__(self, *, traces: bool) -> None:
        super().__init__()
        self._traces = traces

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch.nn.functional.batch_norm and kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        if not self._traces:
            return function(*args, **kwargs)
        result = _FORMS[name](function, *args, **kwargs) if name in _FORMS and args else function(*args, **kwargs)
        stops = name == "detach" or not (torch.is_grad_enabled() or in_function() or name.endswith("_"))
        if stops and isinstance(result, torch.Tensor) and any(getattr(x, "requires_grad", False) for x in args):
            return _detached(result)
        return result


def _detached(x: Any) -> Any:
    return traced_node(GRAPHCORE, "Detach", {}, [x], lambda x: [x.clone()])[0] if x.is_floating_point() else x


def _batch_norm(
    x: Any, running_mean: Any, running_var: Any, *, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Any:
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    centred = x - (mean := x.mean(axes)).reshape(shape)
    variance = (centred * centred).mean(axes)
    if running_mean is not None:
        count = int(x.numel()) // int(x.shape[1])
        running_mean.mul_(1 - momentum).add_(mean * momentum)
        running_var.mul_(1 - momentum).add_(variance * (momentum * count / max(count - 1, 1)))
    y = centred * torch.rsqrt(variance + eps).reshape(shape)
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _embedding(function: Any, ids: Any, table: Any, *others: Any, **options: Any) -> Any:
    rows, padding = function(ids, table, *others, **options), options.get("padding_idx")
    return rows if padding is None else torch.where((ids == padding % len(table))[..., None], _detached(rows), rows)


def _of_floats(function: Any, x: Any, **options: Any) -> Any:
    return function(x if x.is_floating_point() else x.float(), **options)


def _floor_division(function: Any, x: Any, other: Any) -> Any:
    return torch.div(x, other, rounding_mode="floor")


def _layer_norm(function: Any, x: Any, shape: Any, weight: Any = None, bias: Any = None, *rest: Any, **eps: Any) -> Any:
    weight, bias = x.new_ones(shape) if weight is None else weight, x.new_zeros(shape) if bias is None else bias
    return function(x, shape, weight, bias, *rest, **eps)


def _group_norm(function: Any, x: Any, *others: Any, **options: Any) -> Any:
    """torch 2.0 exports it only with an axis after the channels."""
    return function(x, *others, **options) if x.dim() > 2 else function(x[..., None], *others, **options)[..., 0]


def _distances(function: Any, x1: Any, x2: Any, p: float = 2, compute_mode: Any = None) -> Any:
    gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p in (0, math.inf):
        return gaps.max(-1).values if p else gaps.sign().sum(-1)
    return (gaps**p).sum(-1) ** (1 / p)


def _index_add(function: Any, x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    places = index.reshape([-1] + [1] * (x.dim() - 1 - dim % x.dim())).expand_as(source)
    total = x.scatter_add(dim, places.long(), source * alpha)
    return x.copy_(total) if function.__name__.endswith("_") else total


def _extreme(function: Any, x: Any, dim: Any = (), keepdim: bool = False) -> Any:
    """No axes means all, which torch 2.0 cannot export."""
    return function(x, tuple(range(x.dim())) if dim in ((), []) else dim, keepdim) if x.dim() else x.clone()


def _angle(function: Any, y: Any, x: Any) -> Any:
    turn = torch.where(y.reciprocal() < 0, -math.pi, math.pi)  # also for -0
    upright = (x == 0) & (y != 0)
    return torch.where(upright, turn / 2, (y / (x + (x == 0))).atan() + turn * (x.reciprocal() < 0))


# By the name of a function. Each takes the function, and then its arguments.
_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_GIVE_FLOATS.split(), _of_floats),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_division),
    **dict.fromkeys(("index_add", "index_add_"), _index_add),
    "__rfloordiv__": lambda function, x, other: _floor_division(function, torch.as_tensor(other), x),
    "log_sigmoid": lambda function, x: x.clamp(max=0) - (-x.abs()).exp().log1p(),
    **dict.fromkeys(("amax", "amin"), _extreme),
    "atan2": _angle,
    "cdist": _distances,
    "embedding": _embedding,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
}
