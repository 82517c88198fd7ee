"""Training states of a torch module that were saved under the names of torch's tracing exporter.

That exporter puts "model." before each name, and merges tensors that start equal. What it computes from parameters is
named after its reader and numbered in order, as in onnx::MatMul_9, or after its node, as in /model/p/Gather_output_0.
Tensors of 8 elements or fewer were not trained.

`load_state` matches them by op, order and shape, given the same module with the same starting weights:

- A parameter in another layout, as of a linear or recurrent layer, attention, a group norm or PReLU, loads with its
  optimizer state.
- Rows of a table at constant positions load, and the other rows are the module's.
- One tensor for parameters that started equal goes to each, and each is trained by itself from then on.
- A convolution with its batch norm folded in loads so that the two compute the same in evaluation mode. Their optimizer
  state starts afresh, and a warning says that training will differ.
- Copies of one weight that have grown apart, as of a tied embedding and output layer, are an error. Give the output
  layer a clone of the weight, and both load.
- Any other function of a parameter, such as `w.exp()`, is an error.
"""

from __future__ import annotations

import hashlib
import re
import warnings
from typing import Any, Container, Iterable, Mapping, Sequence

import numpy as np

from ipu.errors import DataError
from ipu.ir.graph import Module, Value
from ipu.ir.names import PREFIX
from ipu.runtime.older_layouts import Arrays, Layout, layouts

_BY_READER = re.compile(r"onnx::(\w+)_(\d+)")
_BY_NODE = re.compile(r"/(model/(?:.*/)?)([A-Za-z]+)(?:_(\d+))?_output_0")
_OPS = {"PRelu": "Mul", "Gemm": "MatMul", "Unsqueeze": "Reshape", "Squeeze": "Reshape"}  # the exporter's, to ours
_LARGEST_UNTRAINED = 8
_CANNOT = "The state has the names of an earlier release, and cannot be matched with this model: "


def is_older(state: Mapping[str, np.ndarray], source: Module) -> bool:
    strangers = _saved(state).keys() - {value.name for value in source.variables}
    return any(name.startswith((PREFIX, "onnx::", "/model/")) for name in strangers)


def renamed(
    state: Mapping[str, np.ndarray], source: Module, trained: Container[str], starts: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The state under the names of `source`. What it lacks comes from `starts`, the state before the first step."""
    saved = _saved(state)
    first = {x: x.weight.read() for node in source.graph.walk() for x in node.inputs if x.is_variable}
    named = {x: name for x in first for name in (x.name, PREFIX + x.name) if name in saved}
    candidates, folds = layouts(source.graph, named)
    whole, parts = _matched(saved, first, named, candidates, trained)
    folded = {x for fold in folds for x in fold.variables}
    moved = [(layout, name) for layout, name in parts if folded.isdisjoint(layout.variables)]

    weights = {x: saved[name] for x, name in whole.items()}
    weights.update((x, np.array(weights.get(x, first[x]), np.float32)) for y, _ in parts for x in y.variables)
    for layout, name in moved:
        layout.write(saved[name], weights)
    _check_agreement(saved, weights, whole, moved)
    unfolded = [fold for fold in folds if fold.weight in weights]
    for fold in unfolded:
        stored = ((x.compute(first), next((saved[name] for y, name in parts if y is x), None)) for x in folds[fold])
        weight, bias = (start if array is None else array.reshape(start.shape) for start, array in stored)
        fold.write(weight, bias, weights)

    result, variables = dict(state), {x.name: x for x in first}
    for key, start in starts.items():
        kind, name = key.split("/", 1)
        name, slot = name.rsplit("/", 1) if kind == "optimizer" else (name, "")
        value: Any = variables.get(name)
        array = _slot(state, value, slot, start, whole, moved) if slot else weights.get(value, start)
        if array is None:
            result.pop(key, None)  # it was saved with another optimizer, which the caller reports
        else:
            result[key] = np.array(array, start.dtype)
    if unfolded:
        warnings.warn(
            "The state is from a release that folded each batch norm into its convolution, as for "
            f"{_listed([fold.weight.name for fold in unfolded])}. They are taken apart again, and compute the same in "
            "evaluation mode. Training will go on differently: each is now trained by itself, and their optimizer "
            "state starts afresh.",
            stacklevel=4,
        )
    return result


def _saved(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key.split("/", 1)[1]: np.asarray(state[key]) for key in state if key.startswith("weights/")}


def _slot(
    state: Mapping[str, np.ndarray],
    value: Value,
    slot: str,
    start: np.ndarray,
    whole: Mapping[Value, str],
    moved: Sequence[tuple[Layout, str]],
) -> np.ndarray | None:
    sources: list[Any] = [(None, whole[value])] if value in whole else [x for x in moved if value in x[0].variables]
    array = np.array(start)
    for layout, name in sources:
        if (key := f"optimizer/{name}/{slot}") not in state:
            return start if slot == "accumulator" else None
        if layout is None or start.shape != value.info.shape:
            return state[key]
        if np.size(state[key]) != np.size(state[f"weights/{name}"]):
            return None
        layout.write(np.asarray(state[key]), {value: array})
    return array


def _matched(
    saved: Mapping[str, np.ndarray],
    first: Arrays,
    named: Mapping[Value, str],
    candidates: Sequence[Layout],
    trained: Container[str],
) -> tuple[dict[Value, str], list[tuple[Layout, str]]]:
    """The names that were saved: of variables as they are, and of layouts."""
    identities = {x: _identity(array) for x, array in first.items() if array.size > _LARGEST_UNTRAINED}
    kept = {identities[x]: name for x, name in reversed(list(named.items())) if x in identities}
    copied = {**{x: kept[key] for x, key in identities.items() if key in kept}, **named}
    keyed = [(layout, _identity(layout.compute(first))) for layout in candidates]
    large = [(layout, key) for layout, key in keyed if np.prod(key[0]) > _LARGEST_UNTRAINED]

    def doubt(layout: Layout, key: Any) -> int:
        """Whether the state has these values under a name too, and if so whether that is likely to be all."""
        return (key in kept or all(x in copied for x in layout.variables)) * (1 + layout.is_product)

    found: dict[Any, str] = {}
    for (scope, op, shape), names in _groups(saved.keys() - set(named.values()), saved):
        fitting = [x for x in large if x[1] not in found and _squeezed(x[1][0]) == shape and _fits(x[0], scope, op)]
        for most in range(3):
            keys = dict.fromkeys(key for layout, key in fitting if doubt(layout, key) <= most)
            if len(keys) == len(names):
                found.update(zip(keys, names))
                break
    parts = [(layout, found[key]) for layout, key in large if key in found]
    others = [(layout, key) for layout, key in large if key not in found]
    # A variable that only starts like another is that other only where no layout of its own was saved.
    covered = {x for y, _ in parts for x in y.variables} - {x for y, _ in others for x in y.variables}
    covered |= {x for layout in candidates if layout.reader == "Conv" for x in layout.variables}
    whole = {x: name for x, name in copied.items() if x in named or x not in covered}
    others = [(layout, key) for layout, key in others if not all(x in whole for x in layout.variables)]
    parts += [(layout, kept[key]) for layout, key in others if key in kept]

    lacking = {x for layout, key in others if key not in kept for x in layout.variables}
    lacking |= identities.keys() - whole.keys() - {x for layout in candidates for x in layout.variables}
    missing = [x.name for x in first if x in lacking and x.name in trained]
    strangers = sorted(saved.keys() - {*named.values(), *found.values()})
    if strangers or missing:
        raise DataError(
            _CANNOT
            + f"no variable is known to be {_listed(strangers)}. " * bool(strangers)
            + f"It has nothing for {_listed(missing)}. " * bool(missing)
            + "That release computed all that it could from the parameters, such as `w.exp()`, and trained the result. "
            "If the module is the same, load the state with that release, or train again from the module."
        )
    return whole, parts


def _groups(names: Iterable[str], saved: Mapping[str, np.ndarray]) -> list[tuple[Any, list[str]]]:
    """The names that only their order tells apart, by scope, op and shape. The narrowest scopes come first."""
    groups: dict[Any, list[tuple[int, str]]] = {}
    for name in names:
        if match := _BY_NODE.fullmatch(name) or _BY_READER.fullmatch(name):
            scope, op, number = ("", *match.groups())[-3:]
            key = scope, _OPS.get(op, op), _squeezed(saved[name].shape)
            groups.setdefault(key, []).append((int(number or 0), name))
    return [(key, [name for _, name in sorted(groups[key])]) for key in sorted(groups, reverse=True)]


def _fits(layout: Layout, scope: str, op: str) -> bool:
    if not scope:
        return layout.reader == op
    return any(step.op == op and step.label.lstrip("/").startswith(scope) for step in layout.steps)


def _check_agreement(
    saved: Mapping[str, np.ndarray], weights: Arrays, whole: Mapping[Value, str], moved: Sequence[tuple[Layout, str]]
) -> None:
    """Numbers that were trained as several copies can be one again only if the copies are still equal."""
    for layout, name in moved:
        pairs = [(layout.compute(weights), name), *((weights[x], whole[x]) for x in layout.variables if x in whole)]
        if not all(np.array_equal(ours.ravel(), saved[old].ravel(), equal_nan=True) for ours, old in pairs):
            value = layout.variables[0]
            copies = {*(old for _, old in pairs), *(old for other, old in moved if value in other.variables)}
            raise DataError(
                f"{_CANNOT}that release trained several copies of the values of {value.name!r}, in "
                f"{_listed(sorted(copies))}, and they now differ. Give each use a parameter of its own, as with "
                "`head.weight = torch.nn.Parameter(embedding.weight.detach().clone())` for a tied output layer, and "
                "load the state into that module."
            )


def _identity(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """Equal for arrays that the exporter would merge. Adding zero drops the sign of a zero."""
    return array.shape, hashlib.sha256((np.ascontiguousarray(array, np.float32) + np.float32(0)).data).digest()


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
