"""Compiling a graph for a session that trains it."""

from __future__ import annotations

from typing import Any

from ipu.builder.autodiff.walk import backward_path
from ipu.builder.graph import Graph
from ipu.builder.optimizers import Accumulator
from ipu.builder.tensor import Tensor
from ipu.compiler.bundle import Subgraph
from ipu.compiler.compilation import prepare
from ipu.compiler.entries import find
from ipu.compiler.modes import in_training
from ipu.compiler.planning.training import Training
from ipu.errors import CompileError
from ipu.ir.names import resolve
from ipu.ir.record import assignments

SCALAR_SLOTS = ("counter", "lr_scale")


def compile_training(
    graph: Any, fetches: Any, name: str, loss: Any, optimizer: Accumulator, recompute: bool, **options: Any
) -> Subgraph:
    """Its fetches are a pair: those given, and the loss. `options` are for `prepare`."""
    if not isinstance(graph, Graph):
        raise CompileError("Training needs a Graph, since a Bundle is planned without a backward pass.")
    if not isinstance(loss, Tensor) or loss.size != 1 or loss.dtype.kind != "f":
        raise CompileError(f"The loss must be a float tensor with one element, not {loss!r}. Try bF.mean.")
    if fetches is None and name != "default" and name not in graph.subgraphs:
        raise CompileError(f"The graph has no subgraph {name!r}. It has: {', '.join(map(repr, graph.subgraphs))}.")
    graph = in_training(graph)
    fetches, feeds = graph.subgraphs.get(name, ({}, None)) if fetches is None else (fetches, None)
    whole, variables = graph.module.graph, {value.name: value for value in graph.module.variables}
    listed = {resolve(name, variables) for name in graph.frozen}
    undecayed = {resolve(name, variables) for name in getattr(optimizer.optimizer, "no_decay", ())}
    for unknown in sorted((listed | undecayed) - variables.keys()):
        raise CompileError(f"{unknown!r} is listed as frozen or in no_decay, but is not a variable of the graph.")
    assigned = assignments(whole)
    free = [x for x in variables.values() if x.is_float and x.name not in listed and x not in assigned]
    trained = backward_path(whole, [find(graph, loss)], free).values.intersection(free)
    states = sum(slot not in SCALAR_SLOTS for slot in optimizer.optimizer.slots)
    frozen = {name for name, value in variables.items() if value not in trained}
    training = Training(loss.name, states, optimizer.accum_steps > 1, recompute, frozen)
    offered = {"default": ((fetches, loss), feeds)}
    subgraph = prepare(graph, offered=offered, training=training, optimizer=optimizer, **options).subgraph()
    subgraph.program  # noqa: B018  (what is wrong with the graph comes first)
    if not trained:
        raise CompileError(f"The loss {loss.name!r} depends on no variable that can be trained.")
    return subgraph
