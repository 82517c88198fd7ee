"""Converting a float32 module to float16: choosing what stays in float32, and recording why."""

from __future__ import annotations

from fnmatch import fnmatchcase

from ipu.compiler.passes.calibration import calibrate
from ipu.compiler.passes.halving import halve, is_convertible
from ipu.compiler.passes.hazards import find_hazards, followers
from ipu.compiler.passes.names import make_names_unique
from ipu.compiler.passes.target import Target
from ipu.errors import CompileError
from ipu.ir.graph import Module, Node
from ipu.ir.names import PREFIX, module_path


def to_float16(module: Module, target: Target) -> Module:
    if not target.float16:
        return module
    kept = _named(make_names_unique(module, target), target)  # the plan lists nodes by name
    kept = calibrate(module, kept, target) if target.calibration else {**find_hazards(module), **kept}
    nodes = {name: list(filter(is_convertible, graph.walk())) for name, graph in module.entries.items()}
    kept.update(halve(module, kept, target.training))
    for name, found in nodes.items():
        target.float32[name] = {node.label: kept[node] for node in found if node in kept}
    return module


def _named(module: Module, target: Target) -> dict[Node, str]:
    nodes, keep = [node for graph in module.entries.values() for node in graph.walk()], target.keep_float32
    kept: dict[Node, str] = {}
    for pattern in [keep] if isinstance(keep, str) else keep:
        found = {inner for node in nodes if _matches(node, pattern) for inner in node.walk()}
        if not found:
            raise CompileError(f"keep_float32: no node is named {pattern!r} or lies in a scope of that name.")
        kept.update(dict.fromkeys(found, "keep_float32 names it"))
    after = list(followers(nodes, kept)) if kept else []
    return {**dict.fromkeys(after, "it is arithmetic after a node that keep_float32 names"), **kept}


def _matches(node: Node, pattern: str) -> bool:
    scope = pattern.strip("/")  # the importer drops the slash that exporters begin a name with
    if pattern in (node.name, *(value.name for value in node.outputs)):
        return True
    path = module_path(node.name)
    return any(
        fnmatchcase(name, glob)
        for name in (node.name, path, path.partition(PREFIX)[2])
        for glob in (scope, f"{scope}[./]*")
    )
