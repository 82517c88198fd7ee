"""Checking the gradients of a module that has a backward pass of its own, which no exporter records."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ipu import builder as bF
from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.pytorch.blame import agree
from ipu.compiler.importer.pytorch.borrowing import storage_of
from ipu.compiler.importer.pytorch.watching import Eager, Run, current_line, in_function, writes
from ipu.engine import Probe
from ipu.errors import CompileError, Error
from ipu.ir.record import record_of
from ipu.ir.weights import InMemory

_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Notes the hooks that `forward` puts on tensors, and the writes that it hides from autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self._aliases: list[Any] = []  # of results that have a gradient

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if not (args and isinstance(args[0], torch.Tensor)) or args[0].layout != torch.strided or in_function():
            return result
        x, is_data = args[0], getattr(function, "__self__", None) is torch.Tensor.data
        if x.grad_fn and (name == "detach" or (is_data and name == "__get__")):
            self._aliases.append(result)
        elif x.grad_fn and is_data and name == "__set__":
            self.places.append(f"a write at {current_line()}")
        elif name == "register_hook":
            self.places.append(f"a hook at {current_line()}")
        elif writes(name) and name != "requires_grad_":
            is_hidden = x.grad_fn and not torch.is_grad_enabled()
            if is_hidden or (not x.requires_grad and storage_of(x) in map(storage_of, self._aliases)):
                self.places.append(f"a write at {current_line()}")
        return result


def own_gradients(eager: Eager, run: Run) -> list[str]:
    """Where the module may change its gradients."""
    if eager.call.meta or run.uncomputed:
        return []
    module, watcher = eager.call.module, _Watcher()
    # Keeping nothing for a backward pass, this takes no more memory than inference.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
    with eager.borrowed() as loan, loan, torch.enable_grad(), suppress(Exception), forgetting, watcher:
        eager.call(eager.call.examples())
    held = (*module.named_modules(), *module.named_parameters())
    return [
        *(f"{cls.__name__} at {line}" for cls, line in run.functions.items() if cls is not CheckpointFunction),
        *(f"a hook on {name!r}" for name, x in held if any(getattr(x, kind, None) for kind in _HOOKS)),
        *dict.fromkeys(watcher.places),
    ]


def refusal(eager: Eager, graph: bF.Graph, places: list[str], doubts: list[str]) -> CompileError | None:
    """The error for a Session that would train the graph, if the example shows that its gradients are not torch's."""
    if not places:
        return None
    lost = f"an import keeps only the forward pass of {', '.join(places)}"
    if any(record_of(node).random for node in graph.module.graph.walk()):
        doubts.append(f"{lost}, and random numbers prevent a comparison of the gradients")
        return None
    try:
        differing = _differing(eager, graph)
    except Error:  # an op without a gradient, which a Session names itself
        return None
    except Exception as error:  # the backward pass is the user's code, and may raise anything
        doubts.append(f"{lost}, and torch gives no gradients to compare with: {str(error).split('. ')[0]}")
        return None
    for name in differing:
        return CompileError(
            f"{eager.call.name} cannot be trained as in torch: the gradient of {name!r} differs, since {lost}. Write "
            "that with ordinary ops and `detach`, as in `x + (x.round() - x).detach()`."
        )
    return None


def _differing(eager: Eager, graph: bF.Graph) -> list[str]:
    call, generator, names = eager.call, torch.Generator().manual_seed(0), {x.name for x in graph.module.variables}
    with eager.borrowed() as loan, loan, torch.enable_grad():
        trained = {name: x for name, x in call.module.named_parameters() if x.requires_grad and name in names}
        # A weight that starts at zero, as an adapter's does, would hide the gradients before it.
        moved = {name: torch.randn(x.shape, generator=generator) / 10 for name, x in trained.items() if not x.any()}
        for name, value in moved.items():
            trained[name].data = value.to(trained[name].dtype)
        outputs = {name: y for name, y in call(call.examples()).items() if y.requires_grad}
        if not (trained and outputs):
            return []
        seeds = {name: torch.randn(y.shape, generator=generator) for name, y in outputs.items()}
        total = sum((y.float() * seeds[name]).sum() for name, y in outputs.items())
        found = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
    expected = [np.zeros(x.shape, "f") if dx is None else array_from(dx) for x, dx in zip(trained.values(), found)]
    with graph.copy() as twin:
        for name, value in moved.items():
            variable = twin.builder.typed(name)
            variable.hold(InMemory(value.numpy().astype(variable.info.dtype)))
        fetches = graph.subgraphs["default"][0]
        total = bF.sum(
            bF.stack(
                [bF.sum(bF.Tensor(fetches[name].name).cast("float32") * seed.numpy()) for name, seed in seeds.items()]
            )
        )
        gradients = [x.ir for x in bF.gradients(total, [bF.Tensor(name) for name in trained])]
    ours = Probe(twin.module.graph, gradients)(call.arrays())
    floor = 1e-4 * max(np.abs(dx).max() for dx in expected)
    return [
        name
        for name, dx, value in zip(trained, expected, gradients)
        if not agree(dx, ours[value], 0.05 * np.abs(dx).max() + floor).all()
    ]
