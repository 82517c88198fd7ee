"""Tracing a module whose weights are on the meta device, which torch's tracer cannot mix with real tensors.

Each such weight gets a stand-in on the CPU whose memory is never touched, and so never paid for. The tracer records
what it would for the real module. Below it, an op that reads a stand-in only works out its result's shape.
"""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ipu.compiler.importer.pytorch.borrowing import held_tensors

_ATEN = torch.ops.aten


class WithoutValues(TorchDispatchMode):
    """Computes only the shapes of whatever depends on a stand-in, and everything else as usual."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()  # by storage, so that views are stand-ins too
        self._results: dict[Any, torch.Tensor] = {}  # on the meta device, where many an op is slow Python

    def origin(self, tensor: torch.Tensor) -> str | None:
        """The name of a weight without values that the tensor depends on, if there is one."""
        return self._origins.get(tensor.untyped_storage())

    def stand_in(self, module: torch.nn.Module) -> torch.nn.Module:
        """A copy of the module that shares its real tensors, and has stand-ins for the others."""
        replacements: dict[int, Any] = {}
        for name, tensor in held_tensors(module):
            new = self._hollow(tensor, name) if tensor.is_meta else tensor
            if tensor.is_meta and isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            replacements.setdefault(id(tensor), new)
        twin = copy.deepcopy(module, replacements)
        for part in twin.modules():  # an exporter would copy a plain attribute into the graph
            for key, value in list(vars(part).items()):
                if isinstance(value, torch.Tensor) and self.origin(value):
                    delattr(part, key)
                    part.register_buffer(key, value, persistent=False)
        return twin

    def _hollow(self, like: torch.Tensor, origin: str) -> torch.Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        self._origins[tensor.untyped_storage()] = origin
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _ATEN.convolution.default and torch._C._get_tracing_state():
            with self, _tracer_allowed():  # the tracer skips this op and records the one that its kernel calls
                return _ATEN._convolution.default(*args, False, False, True, True)
        if func is _ATEN._convolution.default:
            func, args = _ATEN.convolution.default, args[:9]
        with _untraced():
            return self._compute(func, _rewrapped(func, args), kwargs or {})

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        origin = next(filter(None, map(self.origin, tensors)), None)
        if origin is None or _reads_no_values(func):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"it reads a value that depends on {origin!r}, which is on the meta device")
        metas = {id(x): torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: metas[id(x)], (args, kwargs))
        given = {id(metas[id(x)]): x for x in tensors}

        def on_cpu(result: torch.Tensor) -> torch.Tensor:
            if id(result) not in given:
                return self._hollow(result, origin)
            self._origins.setdefault(given[id(result)].untyped_storage(), origin)  # it was written in place
            return given[id(result)]

        device = {"device": torch.device("meta")} if "device" in kwargs else {}
        key = (func, torch.get_default_dtype(), repr(tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        result = self._results[key] if key in self._results else func(*args, **{**kwargs, **device})
        if isinstance(result, torch.Tensor) and id(result) not in given and not func._schema.is_mutable:
            self._results[key] = result
        return tree_map_only(torch.Tensor, on_cpu, result)


def _layout(x: torch.Tensor) -> str:
    return f"{x.shape} {x.stride()} {x.dtype}"


def _tracer_allowed() -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C._parse_dispatch_key("Tracer"), False)


@contextmanager
def _untraced() -> Iterator[None]:
    """Below the tracer ops are not recorded, but reading a shape still is, which corrupts the trace."""
    state = torch._C._get_tracing_state()
    with _tracer_allowed():
        torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        with _tracer_allowed():
            torch._C._set_tracing_state(state)


def _rewrapped(func: Any, args: Any) -> list[Any]:
    """A trace's scalar constants arrive as Python numbers, even where the op takes only a tensor."""
    if torch._C._should_allow_numbers_as_tensors(func.overloadpacket.__name__):
        return list(args)
    return [
        torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
        if isinstance(x, (int, float)) and isinstance(declared.type, torch.TensorType)
        else x
        for x, declared in zip(args, func._schema.arguments)
    ]


def _reads_no_values(func: Any) -> bool:
    name = func.overloadpacket.__name__
    makes = name in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
    return makes or func.is_view or torch.Tag.inplace_view in func.tags
