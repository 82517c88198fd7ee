"""Loops, branches and slices that depend on a tensor."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ipu.engine.errors import NotSimulated
from ipu.sim.poptorch.errors import BadValue, require
from ipu.sim.poptorch.tracing import active


def _listed(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _require_alike(what: str, first: list[torch.Tensor], second: list[torch.Tensor]) -> None:
    shapes = [[list(x.shape) for x in tensors] for tensors in (first, second)]
    require(shapes[0] == shapes[1], f"{what} must have the same shapes, not {shapes[0]} and {shapes[1]}")


def for_loop(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Outside a wrapped model the body runs once, as in PopTorch."""
    expected = "poptorch.for_loop expects input tensors (inputs) to be a list of tensors."
    require(isinstance(inputs, list), f"{expected} (Object is not list)", BadValue)
    for index, x in enumerate(inputs):
        require(
            torch.is_tensor(x), f"{expected} (Object contained in list at index {index} is not torch.tensor)", BadValue
        )
    values = [x.clone() for x in inputs]
    trace = active.get()
    if not trace:
        return _listed(body(*values))
    require(not trace.training, "poptorch.for_loop() is only supported in inference. Train with a Python loop.")
    for _ in range(count):
        values = _listed(body(*values))
        _require_alike("The inputs and the results of a poptorch.for_loop", inputs, values)
    return values


def cond(
    condition: torch.Tensor,
    then_body: Callable[..., Any],
    then_inps: list[Any],
    else_body: Callable[..., Any],
    else_inps: list[Any],
) -> list[torch.Tensor]:
    """Both branches are computed, and the results of one are chosen."""
    lists = isinstance(then_inps, list) and isinstance(else_inps, list)
    require(lists, "poptorch.cond expects then_inps and else_inps tensors to be a list of tensors.", BadValue)
    trace = active.get()
    if not trace:
        return _listed(then_body(*then_inps) if condition else else_body(*else_inps))
    require(not trace.training, "poptorch.cond() is only supported in inference. Train with torch.where.")
    chosen, before = condition.reshape([]).bool(), trace.writes()
    branches = [_listed(body(*inputs)) for body, inputs in ((then_body, then_inps), (else_body, else_inps))]
    if trace.writes() != before:
        raise NotSimulated("A branch of poptorch.cond that changes an input or a buffer is not simulated. Return it.")
    _require_alike("The results of the branches of a poptorch.cond", *branches)
    return [torch.where(chosen, *pair) for pair in zip(*branches)]


def _places(name: str, tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int = 1) -> torch.Tensor:
    require(torch.is_tensor(tensor), f"{name} must take a torch.tensor input. {type(tensor)} is not supported.")
    require(isinstance(dim, int), "Dimension must be an integer.")
    require(torch.is_tensor(start), f"Slice start argument to {name} must be a torch.tensor, not {type(start)}.")
    require(isinstance(size, int), "Size must be an integer.")
    require(isinstance(step, int), "Step must be an integer.")
    require(step >= 1, "Slicing step must be at least 1")
    require(size != 0, "The start and end of a slice must be different.")
    require(size > 0, "Taking a slice of a tensor with the end less than the start is not supported.")
    require(
        not active.get() or name == "dynamic_update" or tensor.shape[dim] % size == 0,
        f"The size of the slice ({size}) must be a factor of the slicing dimension ({tensor.shape[dim]}).",
    )
    return (start.reshape(-1)[:1].long() + torch.arange(0, size, step)) % tensor.shape[dim]  # Poplar wraps around


def dynamic_slice(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int) -> torch.Tensor:
    places = _places("dynamic_slice", tensor, dim, start, size, step)
    return tensor.index_select(dim, places)


def dynamic_update(input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> torch.Tensor:
    places = _places("dynamic_update", input, dim, start, size)
    require(torch.is_tensor(src), f"Src argument to dynamic_update must be a torch.tensor, not {type(src)}.")
    require(
        input.dim() == src.dim(),
        f"input and src tensors must have same dimensionality. ({input.dim()}) vs ({src.dim()})",
    )
    require(input.dtype == src.dtype, f"input and src tensor must have same dtype. ({input.dtype} vs {src.dtype})")
    return input.scatter(dim, places.reshape([-1] + [1] * (src.dim() - 1 - dim % src.dim())).expand(src.shape), src)
