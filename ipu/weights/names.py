"""The names of a model's weights, without what DataParallel and torch.compile put into them."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

from ipu.errors import DataError

_COMPILED, _PARALLEL = "_orig_mod", "module"


def bare(name: str) -> str:
    """Without any part that could be a wrapper's."""
    *scopes, last = name.split(".")
    return ".".join([*(scope for scope in scopes if scope not in (_COMPILED, _PARALLEL)), last])


def unwrapped(names: Iterable[str], source: str) -> dict[str, str]:
    """From each weight's name in the model to that in the file.

    A wrapper has no weights of its own, so a `module` that has any beside it is one of the model's layers, and stays.
    """
    paths = {}
    for name in names:
        *scopes, last = name.split(".")
        paths[name] = (*(scope for scope in scopes if scope != _COMPILED), last)
    children = defaultdict(set)
    for path in paths.values():
        for depth, part in enumerate(path):
            children[path[:depth]].add(part)
    found: dict[str, str] = {}
    for name, path in paths.items():
        scopes = [part for depth, part in enumerate(path[:-1]) if children[path[:depth]] != {_PARALLEL}]
        plain = ".".join([*scopes, path[-1]])
        if found.setdefault(plain, name) != name:
            raise DataError(
                f"{source} has both {found[plain]!r} and {name!r}, which are one weight without torch.compile's "
                f"prefix. Save only the model's own state_dict()."
            )
    return found
