"""From what a user feeds to the arrays that a model's inputs take."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from ipu.builder.tensor import Tensor
from ipu.errors import DataError, ShapeError
from ipu.ir.dtypes import Info, convert
from ipu.nested import leaves


def by_name(feeds: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Feeds keyed by tensors, names or nested names, as (name or dotted path, value)."""
    if not isinstance(feeds, Mapping):
        raise DataError(f"Feeds are a mapping from names or tensors to arrays, not a {type(feeds).__name__}")
    for key, value in feeds.items():
        name = key.name if isinstance(key, Tensor) else f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from by_name(value, f"{name}.")
        else:
            yield name, value


class Feeder:
    """Checks one micro-batch: every input present, of its exact shape, and with values that fit its dtype."""

    def __init__(self, inputs: Mapping[str, Info], paths: Any, unused: Iterable[str] = ()) -> None:
        self.inputs = inputs
        named = {path: name for path, name in leaves(paths) if name}
        self.known = {**{name: name for name in (*unused, *named.values(), *self.inputs)}, **named}
        self._exact = {name: info for name, info in inputs.items() if self.known[name] == name}

    def __call__(self, feeds: Any) -> dict[str, np.ndarray]:
        if type(feeds) is dict and len(feeds) == len(self.inputs):
            for key, value in feeds.items():
                if type(value) is not np.ndarray or (value.shape, value.dtype) != self._exact.get(key):
                    break
            else:
                return feeds
        arrays = {}
        for key, value in by_name(feeds):
            if key not in self.known:
                raise DataError(f"The model has no input {key!r}. Its inputs are {self._describe(self.inputs)}.")
            name = self.known[key]
            if name in self.inputs:
                shape, dtype = self.inputs[name]
                array = arrays[name] = convert(value, dtype, f"The feed {key!r}")
                if array.shape != shape:
                    raise ShapeError(
                        f"The feed {key!r} has shape {list(array.shape)}, but the model was built for {list(shape)}. "
                        "Feed one micro-batch at a time; Session.stream takes many."
                    )
        if len(arrays) < len(self.inputs):
            raise DataError(f"Nothing was fed for {self._describe(n for n in self.inputs if n not in arrays)}.")
        return arrays

    def _describe(self, names: Iterable[str]) -> str:
        return ", ".join(f"{name!r} ({self.inputs[name]})" for name in names) or "none"
