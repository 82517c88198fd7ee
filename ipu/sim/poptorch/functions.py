"""A user's autograd Functions. PopTorch meets only the ops of their `forward`, and PopART differentiates those."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

_inlining = threading.local()


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    inlined = getattr(_inlining, "names", None)
    if inlined is not None and function is CheckpointFunction:
        body, _, *inputs = args
        return body(*inputs)
    if inlined is None or function.__module__.partition(".")[0] in ("torch", "ipu"):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    inlined.add(function.__name__)
    if function.setup_context is not _SingleLevelFunction.setup_context:
        return function.forward(*args, **kwargs)
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(map(torch.is_tensor, args))
    return function.forward(context, *args, **kwargs)


@contextmanager
def inlining(names: set[str]) -> Iterator[None]:
    """Make plain calls of them, which the tracer can look into, and add their names to `names`."""
    before, _inlining.names = getattr(_inlining, "names", None), names
    first = "apply" not in vars(_SingleLevelFunction)
    _SingleLevelFunction.apply = classmethod(_apply)  # beneath Function.apply, which a script may have bound already
    try:
        yield
    finally:
        _inlining.names = before
        if first:
            del _SingleLevelFunction.apply
