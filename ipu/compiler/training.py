"""Compiling a graph for a session that trains it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable

from ipu.builder.autodiff.walk import backward_path
from ipu.builder.graph import Graph
from ipu.builder.optimizers import EGDD, Accumulator
from ipu.builder.tensor import Tensor
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.compilation import prepare
from ipu.compiler.entries import find
from ipu.compiler.modes import in_training
from ipu.compiler.planning.training import Training
from ipu.errors import CompileError
from ipu.ir.graph import Module, Value
from ipu.ir.names import resolve
from ipu.ir.record import assignments
from ipu.nested import leaves

SCALAR_SLOTS = ("counter", "lr_scale")


def compile_training(
    source: Graph | Bundle, fetches: Any, name: str, loss: Any, optimizer: Accumulator, recompute: bool, **options: Any
) -> Subgraph:
    """Its fetches are a pair: those given, and the loss. `options` are for `prepare`."""
    compiler = _from_bundle if isinstance(source, Bundle) else _from_graph
    subgraph = compiler(source, fetches, name, loss, optimizer, recompute, options)  # type: ignore[arg-type]
    training: Any = subgraph.target.training
    variables = subgraph.module.variables  # what is wrong with the graph comes first
    if not any(training.changes(value) and not value.role for value in variables):
        raise CompileError(f"The loss {training.loss!r} depends on no variable that can be trained.")
    return subgraph


def _from_graph(
    graph: Graph, fetches: Any, name: str, loss: Any, optimizer: Accumulator, recompute: bool, options: Any
) -> Subgraph:
    if not isinstance(loss, Tensor) or loss.size != 1 or loss.dtype.kind != "f":
        raise CompileError(f"The loss must be a float tensor with one element, not {loss!r}. Try bF.mean.")
    if fetches is None and name != "default" and name not in graph.subgraphs:
        raise CompileError(f"The graph has no subgraph {name!r}. It has: {', '.join(map(repr, graph.subgraphs))}.")
    graph = in_training(graph)
    fetches, feeds = graph.subgraphs.get(name, ({}, None)) if fetches is None else (fetches, None)
    training = _training(graph.module, find(graph, loss), graph.frozen, optimizer, recompute)
    offered = {"default": ((fetches, loss), feeds)}
    return prepare(graph, offered=offered, training=training, optimizer=optimizer, **options).subgraph()


def _from_bundle(
    bundle: Bundle, fetches: Any, name: str, loss: Any, optimizer: Accumulator, recompute: bool, options: Any
) -> Subgraph:
    """It keeps its stages, its settings and its recomputation."""
    own = bundle.subgraph(name)
    planned, module, signature = own.target.training, own.source.copy([name]), own.signatures[name]
    if planned is None:
        raise CompileError("Training needs a Graph, or a Bundle that was compiled with `training=` or --train.")
    keys = [path for path, fetch in leaves(signature.fetches) if fetch == planned.loss and path]
    is_fetched = keys or signature.fetches == planned.loss
    if not is_fetched or getattr(loss, "name", loss) not in (planned.loss, *keys):
        raise CompileError(
            f"The bundle was compiled to train on {(keys or [planned.loss])[0]!r}. "
            "That must be among its fetches, and `loss` its name."
        )
    value: Any = module.graph.find(planned.loss)
    frozen = planned.frozen & {variable.name for variable in module.variables}
    training = _training(module, value, frozen, optimizer, recompute or planned.recompute)
    subgraph = prepare(bundle, fetches, training=training, optimizer=optimizer, **options).subgraph(name)
    return replace(subgraph, signatures={name: signature._replace(fetches=(signature.fetches, planned.loss))})


def _training(module: Module, loss: Value, frozen: Iterable[str], optimizer: Accumulator, recompute: bool) -> Training:
    variables = {value.name: value for value in module.variables}
    listed = {resolve(name, variables) for name in frozen}
    undecayed = {resolve(name, variables) for name in getattr(optimizer.optimizer, "no_decay", ())}
    for unknown in sorted((listed | undecayed) - variables.keys()):
        raise CompileError(f"{unknown!r} is listed as frozen or in no_decay, but is not a variable of the graph.")
    assigned = assignments(module.graph)
    free = [x for x in variables.values() if x.is_float and x.name not in listed and x not in assigned]
    trained = backward_path(module.graph, [loss], free).values.intersection(free)
    states = sum(slot not in SCALAR_SLOTS for slot in optimizer.optimizer.slots)
    untrained = {name for name, value in variables.items() if value not in trained}
    steps = None if isinstance(optimizer.optimizer, EGDD) else optimizer.accum_steps  # EGDD's stages are no pipeline
    return Training(loss.name, states, optimizer.accum_steps > 1, recompute, untrained, steps)
