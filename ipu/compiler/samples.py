"""From what a user gives as `calibration` to checked arrays for the inputs of each entry point."""

from __future__ import annotations

import warnings
from typing import Any, Dict, Iterable, Iterator, Mapping

import numpy as np

from ipu.builder.tensor import Tensor
from ipu.compiler.bundle.subgraph import Signature
from ipu.errors import DataError, ShapeError
from ipu.ir.dtypes import convert
from ipu.ir.graph import Module, Value
from ipu.nested import leaves

Arrays = Dict[str, np.ndarray]


class NamedFeeds(Dict[str, Any]):
    """Feeds that errors call by the name of their file."""

    def __init__(self, name: str, feeds: Mapping[str, Any]) -> None:
        super().__init__(feeds)
        self.name = name


def read_samples(
    calibration: Any, module: Module, signatures: Mapping[str, Signature], unused: Iterable[str]
) -> dict[str, list[Arrays]]:
    """A sample goes to each entry point whose inputs it has. `unused` may be fed, though nothing reads them."""
    inputs = {value.name: value for graph in module.entries.values() for value in graph.inputs}
    paths = {path: name for signature in signatures.values() for path, name in leaves(signature.feeds) if name}
    names = {**{name: name for name in (*unused, *paths.values(), *inputs)}, **paths}
    samples: dict[str, list[Arrays]] = {name: [] for name in module.entries}
    for label, feeds in _each(calibration):
        arrays = {}
        for key, data in _by_name(feeds):
            if key not in names:
                raise DataError(f"{label}: the model has no input {key!r}. It takes {_listed(inputs.values())}.")
            if names[key] in inputs:
                arrays[names[key]] = _array(data, inputs[names[key]], f"{label}: the feed {key!r}")
        missing = {name: [x for x in graph.inputs if x.name not in arrays] for name, graph in module.entries.items()}
        lacks = [values for name, values in missing.items() if module.entries[name].inputs]
        if lacks and all(lacks):
            fewest = min(lacks, key=len)
            raise DataError(f"{label} has nothing for {_listed(fewest)}.")
        for name in (name for name, values in missing.items() if not values):
            samples[name].append(arrays)
    if not any(samples.values()):
        raise DataError("calibration is empty. Give it the feeds of at least one micro-batch, or leave it out.")
    for name in (name for name, found in samples.items() if not found):
        warnings.warn(
            f"No calibration sample has all the inputs of the subgraph {name!r}, which are "
            f"{_listed(module.entries[name].inputs)}, so it is converted without data.",
            stacklevel=4,
        )
    return {name: found for name, found in samples.items() if found}


def _each(calibration: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    remedy = "Give a list of feeds, each a mapping from the inputs' names to the arrays of one micro-batch."
    if isinstance(calibration, (str, bytes)) or not isinstance(calibration, Iterable):
        raise DataError(f"calibration is a {type(calibration).__name__}. {remedy}")
    for index, feeds in enumerate([calibration] if isinstance(calibration, Mapping) else calibration):
        label = feeds.name if isinstance(feeds, NamedFeeds) else f"calibration sample {index}"
        if not isinstance(feeds, Mapping):
            raise DataError(f"{label} is a {type(feeds).__name__}. {remedy}")
        yield label, feeds


def _by_name(feeds: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, data in feeds.items():
        name = key.name if isinstance(key, Tensor) else f"{prefix}{key}"
        yield from _by_name(data, f"{name}.") if isinstance(data, Mapping) else [(name, data)]


def _array(data: Any, value: Value, what: str) -> np.ndarray:
    if hasattr(data, "detach") and not isinstance(data, Tensor):  # torch's, which may be bfloat16 or need a gradient
        data = (data.float() if data.is_floating_point() else data).detach().cpu()
    array = np.array(convert(data, value.info.dtype, what), order="C")  # a generator may fill one buffer again
    if array.shape != value.info.shape:
        raise ShapeError(
            f"{what} has shape {list(array.shape)}, but the model is compiled for {list(value.info.shape)}. Give "
            "each micro-batch as a sample of its own."
        )
    if np.isnan(array).any():
        raise DataError(f"{what} holds NaN, which would hide the ranges of all that follows it. Leave that sample out.")
    return array


def _listed(values: Iterable[Value]) -> str:
    return ", ".join(f"{value.name!r} ({value.info})" for value in values) or "no input"
