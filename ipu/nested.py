"""Nested dictionaries with attribute access, for feeds and fetches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Dict, Iterator


class NestedMap(Dict[str, Any]):
    """A dict whose keys are also attributes: `result["y"]` is `result.y`."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"no {key!r} here; the keys are {list(self)}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested mappings, lists and tuples. Mappings become NestedMaps."""
    if type(tree) is str:  # the commonest leaf, and asking Mapping is slow
        return function(tree)
    if isinstance(tree, (dict, Mapping)):
        return NestedMap({key: map_leaves(function, value) for key, value in tree.items()})
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, value) for value in tree]
        if isinstance(tree, list):
            return items
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def leaves(tree: Any, path: str = "", whole: type | tuple[()] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (dotted path, leaf) in the order that `map_leaves` visits them. An instance of `whole` is a leaf."""
    if isinstance(tree, (Mapping, list, tuple)) and not isinstance(tree, whole):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{path}.{key}" if path else str(key), whole)
    else:
        yield path, tree
