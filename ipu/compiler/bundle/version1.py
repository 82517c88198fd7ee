"""Opening a bundle of format 1, which holds each subgraph split over IPUs, with its weights inside its ONNX."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, NoReturn

import onnx

from ipu.compiler.bundle.graphs import Read, read_module, read_signature
from ipu.compiler.bundle.subgraph import Subgraph
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.plan import Plan
from ipu.ir.dtypes import FLOAT32, onnx_code
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import assignments


def _no_external_data(tensor: onnx.TensorProto, location: str) -> NoReturn:
    raise ValueError(f"{tensor.name} keeps its data in another file")


def read_subgraphs(fields: Mapping[str, Any], read: Read, target: Target) -> dict[str, Subgraph]:
    """Each is taken back to its source, and will be compiled again with the stages that it has."""
    source, modules, subgraphs = Module({}), [], {}
    for record in fields["subgraphs"]:
        module, name = read_module(record, read, _no_external_data), record["name"]
        graph = source.entries[name] = module.graph
        modules.append({value.name: value for value in module.variables})
        for value in [value for value in graph.inputs if value.name in record["shared"]]:
            index, stored = record["shared"][value.name]
            value.weight, value.is_variable = modules[index][stored].weight, True
            if value.weight.info != value.info:
                raise ValueError(f"the files disagree about the tensor {value.name}")
            graph.inputs.remove(value)
        places = {node.label: node.place for node in graph.nodes if node.place}
        _undo_placement(module, record["by_hand"])
        subgraph = Subgraph(source, {name: read_signature(record, graph)}, replace(target, places=places))
        plan = Plan.from_json(record["plan"])
        if not assignments(graph):  # or else the program gains the nodes that guard its updates
            subgraph.plan = plan
        subgraphs[name] = subgraph
    _share_variables(source)
    return subgraphs


def _undo_placement(module: Module, by_hand: bool) -> None:
    graph = module.graph
    graph.substitute({value: value.origin for value in graph.values() if value.origin})
    graph.prune()
    for node in () if by_hand else graph.nodes:
        node.attrs = {key: value for key, value in node.attrs.items() if key not in node.place}


def _share_variables(source: Module) -> None:
    """In float16, one subgraph may hold as float16 a variable that another assigns to as float32."""
    assigned = {value.name: value for graph in source.entries.values() for value in assignments(graph)}
    shared: dict[Any, Value] = {(value.name, value.info): value for value in assigned.values()}
    for graph in source.entries.values():
        for value in [value for value in graph.values() if value.is_variable]:
            wide = assigned.get(value.name, value)
            if wide.info != value.info and wide.info.dtype == FLOAT32:
                value.name, value.weight, value.is_variable = f"{value.name}/float16", None, False
                graph.nodes.insert(
                    0, Node("Cast", [wide], [value], {"to": onnx_code(value.info.dtype)}, name=value.name)
                )
            elif shared.setdefault((value.name, value.info), value) is not value:
                graph.substitute({value: shared[value.name, value.info]})
    source.variables = list(shared.values())
