"""What is called before and after the forward pass that compiles a model."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from typing import Callable, ClassVar, Iterator

import torch
from torch.utils.hooks import RemovableHandle

from ipu.sim.poptorch.errors import Misused, require

_before: dict[int, Callable[[], None]] = OrderedDict()
_after: dict[int, Callable[[], None]] = OrderedDict()


def _registered(hooks: dict[int, Callable[[], None]], hook: Callable[[], None]) -> RemovableHandle:
    require(callable(hook), f"Pre- and post-compile hook must be callable, not {hook!r}", Misused)
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _registered(_before, hook)


def registerPostCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _registered(_after, hook)


class Substitutions:
    """Classes with `replace` and `restore`, by which PopTorch Geometric swaps functions for ones of fixed shape."""

    kinds: ClassVar[list[type]] = []

    @classmethod
    def registerSubsitutionManager(cls, kind: type) -> None:  # PopTorch's spelling
        if kind not in cls.kinds:
            cls.kinds.append(kind)


@contextmanager
def compiling() -> Iterator[None]:
    distribution = torch.distributions.Distribution
    with ExitStack() as undo:
        for hook in reversed(list(_after.values())):
            undo.callback(hook)
        # A distribution would read its arguments to check them, so PopTorch turns that off.
        undo.callback(distribution.set_default_validate_args, distribution._validate_args)
        distribution.set_default_validate_args(False)
        for manager in (kind() for kind in Substitutions.kinds):
            manager.replace()
            undo.callback(manager.restore)
        for hook in _before.values():
            hook()
        yield
