"""Training states of a torch module that were saved under the names of torch's tracing exporter.

That exporter puts "model." before each name, merges parameters that start equal, and stores a matrix that it has
transposed as onnx::MatMul_N, numbered in the order of use. Parameters of 8 elements or fewer were not trained.
"""

from __future__ import annotations

import re
from typing import Container, Mapping

import numpy as np

from ipu.errors import DataError
from ipu.ir.graph import Module, Value
from ipu.ir.names import PREFIX

_TRANSPOSED = re.compile(r"onnx::MatMul_(\d+)")
_LARGEST_UNTRAINED = 8


def is_older(state: Mapping[str, np.ndarray], source: Module) -> bool:
    strangers = _saved(state) - {value.name for value in source.variables}
    return any(name.startswith((PREFIX, "onnx::")) for name in strangers)


def renamed(
    state: Mapping[str, np.ndarray], source: Module, trained: Container[str], starts: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The state under the names of `source`. What it lacks comes from `starts`, the state before the first step."""
    names, result = _matched(_saved(state), state, source, trained), dict(state)
    for key, start in starts.items():
        kind, name = key.split("/", 1)
        name, slot = name.rsplit("/", 1) if kind == "optimizer" else (name, "")
        old = f"{kind}/{names.get(name)}/{slot}".rstrip("/")
        array = np.asarray(state[old]) if old in state else start
        result[key] = np.array(array.T if old in state and _TRANSPOSED.search(old) else array, start.dtype)
        if name in names and old not in state and slot != "accumulator":
            del result[key]  # it was saved with another optimizer, which the caller reports
    return result


def _saved(state: Mapping[str, np.ndarray]) -> set[str]:
    return {key.split("/", 1)[1] for key in state if key.startswith("weights/")}


def _matched(
    saved: set[str], state: Mapping[str, np.ndarray], source: Module, trained: Container[str]
) -> dict[str, str]:
    """Each variable's name, to the one that it was saved under."""
    used = list(dict.fromkeys(value for node in source.graph.walk() for value in node.inputs if value.is_variable))
    found = {x: name for x in used for name in (x.name, PREFIX + x.name) if name in saved}
    matrices = sorted((int(match[1]), match[0]) for match in map(_TRANSPOSED.fullmatch, saved) if match)
    lacking = []
    for value in (x for x in used if x not in found and x.info.size > _LARGEST_UNTRAINED):
        twin = next((other for other in found if _start_alike(value, other)), None)
        if twin is not None:
            found[value] = found[twin]
        elif (
            matrices
            and _is_transposed(value)
            and np.shape(state[f"weights/{matrices[0][1]}"])[::-1] == value.info.shape
        ):
            found[value] = matrices.pop(0)[1]
        elif value.name in trained:
            lacking.append(value.name)
    strangers = sorted(saved - set(found.values()))
    if strangers or lacking:
        raise DataError(
            f"The state has the names of an earlier release, and cannot be matched with this model: "
            f"{_listed(strangers, 'no variable is known to be')}{_listed(lacking, 'it has nothing for')}"
            "That release folded some parameters into others, such as a batch norm into its convolution, and trained "
            "the result. Load the state with that release, or train again from the module."
        )
    return {value.name: name for value, name in found.items()}


def _is_transposed(value: Value) -> bool:
    readers = [x for node in value.uses for x in (node.outputs[0].uses if node.op == "Cast" else [node])]
    return all(node.op == "Transpose" for node in readers)


def _start_alike(a: Value, b: Value) -> bool:
    return a.info == b.info and all(map(np.array_equal, a.weight.chunks(), b.weight.chunks()))


def _listed(names: list[str], lead: str) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{lead} {', '.join(map(repr, names[:3]))}{more}. " if names else ""
