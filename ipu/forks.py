"""What a forked child must leave alone."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_parents: weakref.WeakSet[Any] = weakref.WeakSet()


def parent_only(thing: T) -> T:
    """Keep a child from ever destroying `thing`, which would wait for threads it lacks, or free its parent's IPUs."""
    _parents.add(thing)
    return thing


def _leak() -> None:
    for thing in _parents:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))  # a list would be emptied when the child exits


os.register_at_fork(after_in_child=_leak)
