"""The route through torch.export, whose ATen graph our own rules lower."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from contextlib import contextmanager
from typing import Any, Container, Iterator, Mapping

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ipu import builder as bF
from ipu.compiler.importer.aten.origins import line_of, record_line
from ipu.compiler.importer.aten.registry import rule_for
from ipu.compiler.importer.aten.selections import symbols
from ipu.compiler.importer.aten.tensors import dtype_of
from ipu.compiler.importer.aten.walk import Walk
from ipu.compiler.importer.model import Lowered, finished
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.parameters import Copies, Variables
from ipu.compiler.importer.pytorch.substitutes import substitute, substitute_layers
from ipu.compiler.importer.pytorch.watching import (
    READS,
    TESTS,
    Eager,
    Run,
    Site,
    current_line,
    current_origin,
    in_function,
    writes,
)
from ipu.compiler.importer.scope import Ledger
from ipu.compiler.importer.values import Known, Missing, output_tensor
from ipu.ir.names import PREFIX

_KEPT = ("aten::nonzero", "aten::empty", "aten::empty_like", "aten::sym_size", "aten::arange", "aten::linspace")
_KEPT += ("aten::eye", "aten::empty_strided", "aten::logspace")  # type: ignore[assignment]


@functools.lru_cache(maxsize=None)
def _decompositions() -> dict[Any, Any]:
    """torch's own, for each op that has no rule here."""
    table = {op: function for op, function in torch._decomp.decomposition_table.items() if op.namespace == "aten"}
    table.update(torch.export.default_decompositions().materialize())
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not (rule_for(op) or op._schema.is_mutable or op._schema.name in _KEPT)
    }


class Stand(TorchFunctionMode):  # type: ignore[misc]
    """Stands in for the values that torch.export lacks, and keeps what it would lose.

    Args:
        run: an eager run, whose reads are given again.
        insists: also give the numbers that vary, which otherwise stay tensors; and take no selection to be empty.
    """

    def __init__(self, run: Run, insists: bool) -> None:
        super().__init__()
        self._reads, self._insists = {site: collections.deque(reads) for site, reads in run.reads.items()}, insists
        self._masks: dict[int, tuple[Any, Any]] = {}
        self.baked: set[Site] = set()  # where a value that varies has become a constant
        self.is_dense = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in READS and (reads := self._reads.get(site := Site(current_line(), name))):
            read = reads.popleft()
            if not read.varies or (not self.is_dense and (self._insists or name in TESTS)):
                self.baked.update([site] * read.varies)
                return copy.copy(read.value)
        if name == "__get__" and function.__self__ is torch.Tensor.data:  # which torch.export cannot follow
            return args[0].detach()
        if not (torch.is_grad_enabled() or in_function() or (name.endswith("__") and name in ("__get__", "__set__"))):
            args, kwargs = _without_gradients(name, args, kwargs)
        if name == "unbind" and id(args[0]) in self._masks:  # a loop over the experts that got a token
            self.is_dense = True
            return tuple(map(torch.tensor, itertools.product(*map(range, self._masks[id(args[0])][1]))))
        with _noting_origins():
            result = substitute(function, args)(*args, **kwargs)
        if self._insists and name in ("nonzero", "where", "__getitem__") and symbols(result) - symbols(args):
            self._masks[id(result)] = (result, args[0].shape)
            for size in (result[0] if isinstance(result, tuple) else result).shape:
                if isinstance(size, torch.SymInt):
                    torch._check(size >= 1)
        return result


@contextmanager
def _noting_origins() -> Iterator[None]:
    """Give the nodes that are traced meanwhile the user's line, and the scopes that an exported program had."""
    mode = get_proxy_mode()
    count = len(mode.tracer.graph.nodes) if mode else 0
    yield
    if mode and (added := len(mode.tracer.graph.nodes) - count):
        line, modules = current_line(), current_origin().get("nn_module_stack") or {}
        for node in itertools.islice(reversed(mode.tracer.graph.nodes), added):
            record_line(node.meta, line)
            inner = {key: (PREFIX + path, kind) for key, (path, kind) in modules.items() if path}
            node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), **inner}


def _without_gradients(name: str, args: Any, kwargs: Any) -> Any:
    """Under `no_grad`, which the exported graph does not record."""
    if name in ("size", "dim", "numel", "detach", "is_floating_point", "requires_grad_") or name in READS:
        return args, kwargs
    kept = int(writes(name))
    detached = functools.partial(tree_map_only, torch.Tensor, lambda x: x.detach() if x.requires_grad else x)
    return (*args[:kept], *detached(args[kept:])), detached(kwargs)


def export(eager: Eager, run: Run, copies: Copies, *, insists: bool) -> tuple[Lowered, Stand]:
    call, stand, names = eager.call, Stand(run, insists), []  # type: ignore[var-annotated]

    def forward(tensors: Any) -> Any:
        before = [(held, key, held[key]) for held, key in call.slots(run.changed)]
        with stand:
            outputs = call(tensors)
        # torch.export loses some assignments, but no write in place.
        replaced = [(held, key, old, held[key]) for held, key, old in before if held[key] is not old]
        if replaced:
            outputs = {name: x.clone() for name, x in outputs.items()}
        for held, key, old, new in [(*slot[:3], slot[3].detach().clone()) for slot in replaced if slot[3] is not None]:
            held[key] = old.copy_(new) if (old.shape, old.dtype) == (new.shape, new.dtype) else new
        names[:] = outputs
        return outputs.values()

    with eager.borrowed() as loan, call.running(hollow=False), torch.enable_grad():
        substitute_layers(call.module)
        program = torch.export.export(call.flat(forward), tuple(call.examples()), strict=False)
        program = program.run_decompositions(_decompositions())
        targets = {spec.target[len(PREFIX) :] for spec in program.graph_signature.output_specs if spec.target}
        with bF.Graph() as graph:
            variables = Variables(call, copies, loan, targets, training=eager.training)
            return _lower(program, call, variables, names, graph, eager.training), stand


def _lower(
    program: Any, call: Call, variables: Variables, names: Container[str], graph: bF.Graph, training: bool
) -> Lowered:
    ledger, signature, nodes = (
        Ledger(keeps_loops=True, training=training),
        program.graph_signature,
        list(program.graph.nodes),
    )
    feeds: dict[str, Any] = dict.fromkeys(call.inputs, Missing())
    for name, example in call.inputs.items():
        with ledger.noting("Input", name):
            feeds[name] = bF.placeholder(dtype_of(example.dtype), example.shape, name)
    fed = iter([x if call.inputs[name].numel() else call.inputs[name] for name, x in feeds.items()])
    inputs: list[Any] = []
    for spec, node in zip(signature.input_specs, nodes):
        inputs.append(next(fed) if spec.kind.name == "USER_INPUT" else Missing())
        if spec.target and node.users:
            with ledger.noting("Weight", spec.target):
                inputs[-1] = _held(spec.target, program.constants, variables)
    walk = Walk(ledger, nodes)
    results = walk.run(program.graph_module, inputs)
    fetches, updates, supply = {}, [], iter(names)  # type: ignore[call-overload]
    for spec, node, value in zip(signature.output_specs, nodes[-1].args[0], results):
        is_output = spec.kind.name == "USER_OUTPUT"
        name = next(supply) if is_output else (spec.target or "")[len(PREFIX) :]
        if not isinstance(value, Missing) and (is_output or name in variables):
            with ledger.noting(f"The {'output' if is_output else 'buffer'} {name!r}", line_of(node)):
                tensor = walk.result(node, value)
                if is_output:
                    fetches[name] = output_tensor(tensor)
                else:
                    updates.append(variables.write(name, tensor.tensor() if isinstance(tensor, Known) else tensor))
    return finished(
        call.name, graph, fetches, {k: x for k, x in feeds.items() if isinstance(x, bF.Tensor)}, ledger, updates
    )


def _held(target: str, constants: Mapping[str, Any], variables: Variables) -> Any:
    name = target[len(PREFIX) :]
    if name not in variables:
        return constants[target]
    return variables.read(name) if variables.is_variable(name) else variables.constant(name)
