"""`len`, `min` and `max` that keep a length in the traced graph, where Python's own would fix the example's."""

from __future__ import annotations

import builtins
import functools
import sys
from typing import Any, Callable, ContextManager
from unittest import mock

import torch

_LIBRARIES = ("torch", "torchvision", "numpy", "ipu")  # their code needs the real ones


def _length(x: Any) -> Any:
    return x.size(0) if isinstance(x, torch.Tensor) and x.ndim else None


def _extreme(choose: Callable[..., Any], *numbers: Any) -> Any:
    traced = [x for x in numbers if isinstance(x, torch.Tensor) and x.dtype == torch.int64 and not x.ndim]
    plain = [x for x in numbers if type(x) is int and abs(x) <= sys.maxsize]
    if not traced or not len(traced) + len(plain) == len(numbers) > 1:
        return None
    return functools.reduce(choose, [*traced, *map(torch.tensor, plain)])


def _replacing(builtin: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        is_users = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        result = traced(*args) if is_users and not options else None
        return builtin(*args, **options) if result is None else result

    return call


def traced_builtins() -> ContextManager[Any]:
    """For the exporter's own process."""
    return mock.patch.multiple(
        builtins,
        len=_replacing(len, _length),
        min=_replacing(min, functools.partial(_extreme, torch.minimum)),
        max=_replacing(max, functools.partial(_extreme, torch.maximum)),
    )
