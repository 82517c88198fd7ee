"""Trained weights stay on the device until something looks at them on the host, as in PopTorch."""

from __future__ import annotations

from typing import Any, Callable, Iterable
from weakref import WeakSet

import torch

_all: WeakSet[StaleWeights] = WeakSet()


class StaleWeights:
    """A tensor that is out of date has a class of its own, until its first use calls `fetch`."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self._marked: list[tuple[torch.Tensor, type]] = []
        self._classes: dict[type, type] = {}
        _all.add(self)

    def __bool__(self) -> bool:
        return bool(self._marked)

    def _watching(self, kind: type) -> type:
        def attribute(tensor: Any, name: str) -> Any:  # torch asks each argument for its __torch_function__
            self.refresh()
            return kind.__getattribute__(tensor, name)  # type: ignore[call-arg]

        def identity(tensor: Any) -> int:  # which a module takes to list its parameters
            self.refresh()
            return id(tensor)

        if kind not in self._classes:
            self._classes[kind] = type(kind.__name__, (kind,), {"__getattribute__": attribute, "__hash__": identity})
        return self._classes[kind]

    def mark(self, tensors: Iterable[torch.Tensor]) -> None:
        self._marked = [(tensor, tensor.__class__) for tensor in tensors]
        for tensor, kind in self._marked:
            tensor.__class__ = self._watching(kind)

    def forget(self) -> None:
        """The host keeps the values that it has."""
        marked, self._marked = self._marked, []
        for tensor, kind in marked:
            tensor.__class__ = kind

    def refresh(self) -> bool:
        if stale := bool(self):
            self.forget()
            self._fetch()
        return stale


def refresh_all() -> None:
    """Before a trace, which would record the copies."""
    for weights in list(_all):
        weights.refresh()
