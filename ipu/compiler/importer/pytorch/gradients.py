"""Checking the gradients of a module that has a backward pass of its own, which no exporter records."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch

from ipu import builder as bF
from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.pytorch.blame import agree
from ipu.compiler.importer.pytorch.watching import Eager, Run
from ipu.engine import Probe
from ipu.errors import CompileError, Error


def own_gradients(eager: Eager, run: Run) -> list[str]:
    """Where the module may change its gradients."""
    module = eager.call.module
    hooked = [
        name for name, x in (*module.named_modules(), *module.named_parameters()) if getattr(x, "_backward_hooks", None)
    ]
    return [
        *(f"{cls.__name__} at {line}" for cls, line in run.functions.items()),
        *(f"a hook on {x!r}" for x in hooked),
    ]


def refusal(eager: Eager, run: Run, graph: bF.Graph) -> CompileError | None:
    """The error for a Session that would train the graph, if the example shows that its gradients are not torch's."""
    places = own_gradients(eager, run)
    if not places or eager.call.meta or run.uncomputed:
        return None
    with suppress(Error):  # an op without a gradient, which a Session names itself
        for name in _differing(eager, graph):
            return CompileError(
                f"{eager.call.name} cannot be trained as in torch: the gradient of {name!r} differs, since an import "
                f"keeps only the forward pass of {', '.join(places)}. Write that with ordinary ops and `detach`, as in "
                "`x + (x.round() - x).detach()`."
            )
    return None


def _differing(eager: Eager, graph: bF.Graph) -> list[str]:
    call, generator, names = eager.call, torch.Generator().manual_seed(0), {x.name for x in graph.module.variables}
    with eager.borrowed() as loan, loan, torch.enable_grad():
        trained = {name: x for name, x in call.module.named_parameters() if x.requires_grad and name in names}
        outputs = {name: y for name, y in call(call.examples()).items() if y.requires_grad}
        seeds = {name: torch.randn(y.shape, generator=generator) for name, y in outputs.items()}
        total = sum((y.float() * seeds[name]).sum() for name, y in outputs.items())
        found = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
    expected = [np.zeros(x.shape, "f") if dx is None else array_from(dx) for x, dx in zip(trained.values(), found)]
    with graph.copy() as twin:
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
