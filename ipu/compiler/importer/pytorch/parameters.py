"""A module's parameters and buffers as variables, each with its identity, its name and its layout."""

from __future__ import annotations

from typing import Any, Container

import numpy as np
import torch

from ipu import builder as bF
from ipu.compiler.importer.aten.tensors import dtype_of
from ipu.compiler.importer.pytorch.borrowing import Loan, held_tensors, storage_of
from ipu.compiler.importer.pytorch.calling import Call
from ipu.ir.dtypes import Info
from ipu.ir.names import PREFIX
from ipu.ir.weights import Absent, InMemory, Weight, as_weight, from_bfloat16, spill

LARGE_BYTES = 2**30  # of parameters. Above it, their copy goes to a temporary file.


class Copies:
    """The module may change after the import, so each tensor is copied, once for all the graphs made from it."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._weights: dict[int, Weight] = {}

    def of(self, tensor: Any, name: str, loan: Loan) -> Weight:
        meta = self._call.meta
        if meta and meta.origin(tensor):
            return Absent(Info(tuple(tensor.shape), dtype_of(tensor.dtype)), name)
        if storage_of(tensor) in loan.saved:  # as when `eval` merges an adapter into a weight
            return _weight(InMemory(_bits(tensor).copy()), tensor, name)
        if not self._weights and not meta:
            self._spill(loan)
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = _weight(InMemory(_bits(tensor).copy()), tensor, name)
        return self._weights[id(tensor)]

    def _spill(self, loan: Loan) -> None:
        named = [(name, x) for name, x in self._call.module.named_parameters() if storage_of(x) not in loan.saved]
        if sum(x.numel() * x.element_size() for _, x in named) > LARGE_BYTES:
            stored = spill([InMemory(_bits(x)) for _, x in named])
            self._weights.update((id(x), _weight(weight, x, name)) for (name, x), weight in zip(named, stored))


def _bits(tensor: Any) -> np.ndarray:
    dtype_of(tensor.dtype)
    data = tensor.detach().cpu()
    return data.view(torch.int16).numpy().view(np.uint16) if data.dtype == torch.bfloat16 else data.numpy()


def _weight(bits: Weight, tensor: Any, name: str) -> Weight:
    return from_bfloat16(bits) if tensor.dtype == torch.bfloat16 else as_weight(bits, what=f"the weight {name!r}")


def _trained(call: Call) -> list[tuple[str, Any]]:
    named = () if call.meta else call.module.named_parameters()
    return [(name, x) for name, x in named if x.requires_grad and x.layout == torch.strided and x.numel()]


def _place(x: Any) -> tuple[Any, ...]:
    return storage_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def overlapping(call: Call) -> tuple[str, str] | None:
    """Two parameters that are different views of the same numbers, which torch trains together."""
    starts: dict[tuple[Any, ...], tuple[str, Any]] = {}
    for name, x in _trained(call):
        first, other = starts.setdefault(_place(x)[:2], (name, x))
        if _place(other) != _place(x):
            return first, name
    return None


class Variables:
    """Adds the variables of a borrowed module to the open graph, as they are asked for.

    Args:
        changed: the names of the tensors that `forward` writes to.
    """

    def __init__(self, call: Call, copies: Copies, loan: Loan, changed: Container[str], *, training: bool) -> None:
        module = call.module
        self._call, self._copies, self._loan, self._training = call, copies, loan, training
        self._names = {id(x): name for name, x in reversed(list(held_tensors(module)))}
        self._tensors = dict(
            [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        )
        firsts: dict[tuple[Any, ...], Any] = {}  # `a.data = b.data` ties two parameters too
        tied = {id(x): firsts.setdefault(_place(x), x) for _, x in _trained(call)}
        self._tensors = {name: tied.get(id(x), x) for name, x in self._tensors.items()}
        self._changed = {id(x) for name, x in self._tensors.items() if name in changed}
        self._saved = {id(x) for x in (*module.parameters(), *module.state_dict(keep_vars=True).values())}
        self._made: dict[int, bF.Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def constant(self, name: str) -> Any:
        """A torch tensor, on the meta device if it has no values."""
        x, meta = self._tensors[name].detach(), self._call.meta
        return x.to("meta") if meta and meta.origin(x) else x

    def is_variable(self, name: str) -> bool:
        """Any other is a constant: an integer, or a buffer that `state_dict` leaves out."""
        x = self._tensors[name]
        is_weight = x.is_floating_point() and id(x) in self._saved
        return x.numel() > 0 and x.layout == torch.strided and (is_weight or id(x) in self._changed)

    def variable(self, name: str) -> bF.Tensor:
        x = self._tensors[name]
        if id(x) not in self._made:
            name = self._names[id(x)]
            weight = self._copies.of(x, name, self._loan)
            if self._training and id(x) in self._changed:
                weight = (
                    weight if weight.dtype.kind == "f" else weight.astype(np.float32)
                )  # all that PopART trains with
            own = PREFIX + name if name in self._call.inputs else name
            self._made[id(x)] = bF.variable(weight, own, trainable=x.requires_grad)
        return self._made[id(x)]

    def read(self, name: str) -> bF.Tensor:
        return bF.cast(self.variable(name), dtype_of(self._tensors[name].dtype))

    def write(self, name: str, value: bF.Tensor) -> bF.Tensor:
        variable = self.variable(name)
        if value.shape != variable.shape:
            raise ValueError(f"its shape changes from {list(variable.shape)} to {list(value.shape)}")
        return bF.assign(variable, bF.cast(bF.detach(value) if value.dtype.kind == "f" else value, variable.dtype))
