"""A user's autograd Functions. PopTorch meets only the ops of their `forward`, and PopART differentiates those.

The exporter opens a Function too, but loses the blocks and PopART's ops inside it. So wherever it can be, a Function
is made a plain call.
"""

from __future__ import annotations

import threading
import traceback
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from ipu.torch import traced_node


def _users_functions() -> list[Any]:
    found: list[Any] = [Function]
    for function in found:
        found += function.__subclasses__()
    return [each for each in set(found) if each.__module__.partition(".")[0] not in ("torch", "ipu")]


def _has_own_apply(function: Any) -> bool:
    return next(base for base in function.__mro__ if "apply" in vars(base)) is not Function


@contextmanager
def inlining(names: set[str]) -> Iterator[None]:
    """Make plain calls of them in this thread, and add the name of each that is called to `names`."""
    thread = threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return vars(Function)["apply"].__get__(None, function)(*args, **kwargs)
        if function is CheckpointFunction:
            body, _, *inputs = args
            return body(*inputs)
        names.add(function.__name__)
        if function.setup_context is not Function.setup_context:
            return function.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = tuple(map(torch.is_tensor, args))
        return function.forward(context, *args, **kwargs)

    plain = [each for each in (CheckpointFunction, *_users_functions()) if not _has_own_apply(each)]
    for function in plain:
        function.apply = classmethod(apply)
    try:
        yield
    finally:
        for function in plain:
            del function.apply


def not_inlined() -> str:
    """Within a Function, its name if it is the user's: one whose `apply` was looked up before the trace."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    if any(frame.f_code is traced_node.__code__ for frame in frames):
        return ""
    contexts: Any = (x for frame in frames for x in frame.f_locals.values() if isinstance(x, FunctionCtx))
    return next((x._forward_cls.__name__ for x in contexts if hasattr(x, "_forward_cls")), "an autograd Function")
