"""Using a module and leaving it as it was."""

from __future__ import annotations

import collections
import copy
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from ipu.compiler.importer.aten.tensors import same_values

_CONTAINERS = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)


def held_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters, buffers and the tensors in plain attributes, with their names."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, part in module.named_modules():
        for key, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{key}".lstrip("."), value


def tensors_in(values: Any) -> list[Any]:
    """Those that lie in a storage."""
    return [x for x in tree_flatten(values)[0] if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def storage_of(tensor: Any) -> int:
    """The same number for a tensor and its views."""
    return int(tensor.untyped_storage()._cdata)


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    declared = op._schema.arguments if hasattr(op, "_schema") and op._schema.is_mutable else ()
    given = [args[n] if n < len(args) else kwargs.get(x.name) for n, x in enumerate(declared)]
    return tensors_in([value for value, x in zip(given, declared) if x.alias_info and x.alias_info.is_write])


class Loan(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, it keeps a copy of each tensor from before that is about to be written to."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Any, Any]] = {}
        self.written: set[int] = set()
        self._made: set[int] = set()

    def save(self, tensor: Any) -> None:
        if storage_of(tensor) not in self.saved:
            whole = tensor.detach().new_empty(0).set_(tensor.untyped_storage())
            self.saved[storage_of(tensor)] = (whole, whole.clone())

    def has_changed(self, tensor: Any) -> bool:
        return storage_of(tensor) in self.saved and not same_values(*self.saved[storage_of(tensor)])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_by(op, args, kwargs or {}):
            if storage_of(tensor) not in self._made:
                self.save(tensor)
                self.written.add(storage_of(tensor))
        result = op(*args, **(kwargs or {}))
        self._made.update({*map(storage_of, tensors_in(result))} - {*map(storage_of, tensors_in((args, kwargs)))})
        return result


@contextmanager
def borrowed(module: Any, *, training: bool, has_values: bool = True) -> Iterator[Loan]:
    """The module in its own mode if `training`, and else in evaluation mode.

    Afterwards it has its attributes and buffers back, and whatever was written to inside the Loan. So has torch's
    random generator. A copy would not do: hooks and closures would go on using the original.
    """
    loan, parts = Loan(), [(part, part.training, dict(vars(part))) for part in module.modules()]
    containers = [(x, copy.copy(x)) for *_, held in parts for x in held.values() if type(x) in _CONTAINERS]
    tensors = [(x, x.data) for _, x in held_tensors(module) if x.layout == torch.strided]
    scripted = [
        (part, *item)
        for part, *_ in parts
        if isinstance(part, torch.jit.ScriptModule)
        for item in part._buffers.items()
    ]
    for x in tensors_in([x for x, _ in (*tensors, *containers)]) if has_values else ():
        if not isinstance(x, torch.nn.Parameter):
            loan.save(x)  # a batch norm does not declare that it writes, and an exporter runs outside the Loan
    try:
        with torch.random.fork_rng(devices=[]):
            if not training:
                with loan, suppress(NotImplementedError):  # an exported program has no modes
                    module.eval()
            yield loan
    finally:
        for part, mode, held in parts:
            vars(part).clear()
            vars(part).update(held)
            part.training = mode
        for part, key, buffer in scripted:
            setattr(part, key, buffer)
        for container, contents in containers:
            container.clear()
            (container.extend if hasattr(container, "extend") else container.update)(contents)
        for tensor, data in tensors:
            if storage_of(tensor) != storage_of(data):
                tensor.data = data
        for whole, before in loan.saved.values():
            if not same_values(whole, before):
                whole.copy_(before)
