"""Writes to tensors that share memory. A trace gives each tensor a value of its own, so the others would miss them."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary


@contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    if not state:
        yield
        return
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def _places(view: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Where each element of `view` is in the flattened `whole`."""
    with untraced():
        cells = torch.arange(whole.untyped_storage().nbytes() // whole.element_size())
        own, all_ = (cells.as_strided(x.shape, x.stride(), x.storage_offset()).flatten() for x in (view, whole))
        return torch.zeros_like(cells).scatter(0, all_, torch.arange(whole.numel()))[own]


def put(whole: torch.Tensor, places: torch.Tensor, values: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    """A copy of `whole`, with `values` at those places of its flattened form."""
    dtype = torch.int32 if whole.dtype == torch.bool else whole.dtype
    flat, values = whole.reshape(-1).to(dtype), values.reshape(-1).to(dtype)
    written = (flat.scatter_add if accumulate else flat.scatter)(0, places.reshape(-1), values)
    return written.reshape(whole.shape).to(whole.dtype)


def _stand_for(old: torch.Tensor, new: torch.Tensor) -> None:
    torch._C._set_value_trace(old, torch._C._get_value_trace(new))


class Views:
    def __init__(self) -> None:
        self._wholes = WeakIdKeyDictionary()  # for a view: what it is part of, and the version that the trace has

    def __contains__(self, x: torch.Tensor) -> bool:
        return x in self._wholes

    def note(self, results: Sequence[torch.Tensor], arguments: Sequence[torch.Tensor]) -> None:
        for result in (x for x in results if x._is_view() and not any(x is given for given in arguments)):
            for given in arguments:
                if given.untyped_storage()._cdata == result.untyped_storage()._cdata:
                    self._wholes[result] = (self._wholes.get(given, [given])[0], result._version)

    def refresh(self, tensors: Sequence[torch.Tensor]) -> None:
        for view in (x for x in tensors if x in self):
            whole, version = self._wholes[view]
            if version != view._version:
                _stand_for(view, whole.reshape(-1).index_select(0, _places(view, whole)).reshape(view.shape))
                self._wholes[view] = (whole, view._version)

    def assign(self, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """`target.copy_(value)`."""
        value = value.to(target.dtype).expand(target.shape).clone()
        if target in self:
            whole = self._wholes[target][0]
            _stand_for(whole, put(whole, _places(target, whole), value))
            self._wholes[target] = (whole, target._version + 1)
        with untraced(), torch.no_grad():
            target.copy_(value)
        _stand_for(target, value)
        return target
