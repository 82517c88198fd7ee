"""A variable from a torch module has its `state_dict` name, and also answers to that name after "model."."""

from __future__ import annotations

from typing import Any, Container

from ipu.nested import NestedMap

PREFIX = "model."


def resolve(name: Any, known: Container[str]) -> Any:
    """The one of `known` that is meant, or else `name` itself."""
    short = name[len(PREFIX) :] if isinstance(name, str) and name.startswith(PREFIX) else name
    return short if name not in known and short in known else name


class ByName(NestedMap):
    """Something for each variable, found by either of its names."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(resolve(name, self.keys()))

    def __contains__(self, name: object) -> bool:
        return resolve(name, self.keys()) in self.keys()

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(resolve(name, self.keys()), default)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # so that it can be loaded without this package


def module_path(name: str) -> str:
    """model/layer1/layer1.0/conv1/Conv as torch names the module: model.layer1.0.conv1.Conv."""
    scopes = name.split("/")
    return ".".join(scope for scope, after in zip(scopes, [*scopes[1:], ""]) if not after.startswith(f"{scope}."))
