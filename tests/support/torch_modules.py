"""Running torch modules as imported. Import it only after torch is known to be there."""

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import ipu
from ipu import builder as bF
from ipu.compiler.importer import import_torch
from ipu.engine import Probe


class Calls(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(x)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


def run_imported(module, example, *inputs, **options):
    """The only output for each of `inputs`, in one session."""
    bundle = ipu.compile(module, example, **options)
    (name,) = bundle.subgraph().feeds
    with ipu.Session(bundle, device="sim") as session:
        return [session.run({name: x.numpy()})["output"] for x in inputs]


class Applied(torch.nn.Module):
    """Calls of a function, with the tensors among their nested arguments as its inputs."""

    def __init__(self, function, calls):
        super().__init__()
        self.function = function
        self.leaves, self.structure = tree_flatten([(list(args), dict(kwargs)) for args, kwargs in calls])

    def examples(self):
        return tuple(x.detach().contiguous().clone() for x in self.leaves if torch.is_tensor(x))

    def forward(self, *tensors):
        supply = iter(tensors)
        calls = tree_unflatten([next(supply) if torch.is_tensor(x) else x for x in self.leaves], self.structure)
        results = [self.function(*args, **kwargs) for args, kwargs in calls]
        return tuple(x for x in tree_flatten(results)[0] if torch.is_tensor(x))


def assert_as_in_torch(module, *, gradients=False):
    """An Applied gives torch's values, with the self-check off so that the rules alone are judged."""
    inputs = module.eval().examples()
    graph = import_torch(module, inputs, check=False)
    outputs, feeds = (list(group.values()) for group in graph.subgraphs["default"])
    leaves = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    expected = list(module(*(x.clone() for x in leaves)))
    assert len(expected) == len(outputs)
    seeds = {n: normal(*y.shape) for n, y in enumerate(expected) if gradients and y.requires_grad and y.numel()}
    if seeds:
        wanted = [n for n, x in enumerate(leaves) if x.requires_grad and x.numel()]
        total = sum((expected[n] * seed).sum() for n, seed in seeds.items())
        found = torch.autograd.grad(total, [leaves[n] for n in wanted], allow_unused=True)
        expected += [torch.zeros_like(leaves[n]) if dx is None else dx for n, dx in zip(wanted, found)]
        with graph:
            total = bF.sum(bF.stack([bF.sum(outputs[n] * seed.numpy()) for n, seed in seeds.items()]))
            outputs += bF.gradients(total, [feeds[n] for n in wanted])
    ours = Probe(graph.module.graph, [y.ir for y in outputs])({x.name: v.numpy() for x, v in zip(feeds, inputs)})
    for number, (y, value) in enumerate(zip(outputs, expected)):
        assert ours[y.ir].shape == value.shape
        np.testing.assert_allclose(ours[y.ir], value.detach().numpy(), rtol=2e-3, atol=3e-4, err_msg=f"result {number}")
