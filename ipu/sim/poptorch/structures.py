"""The tensors in a model's nested arguments and results, found and put back as PopTorch does."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Callable, Iterable, Iterator

import torch

from ipu.sim.poptorch.errors import require


class ICustomArgParser(abc.ABC):
    """Takes apart a type of the user's own."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]: ...

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any: ...


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    else:
        require(isinstance(arg_parser, ICustomArgParser), "arg_parser must inherit from ICustomArgParser")
        _parsers[arg_data_type] = arg_parser


def _parser(x: Any) -> ICustomArgParser | None:
    return next((_parsers[kind] for kind in type(x).__mro__ if kind in _parsers), None)


def tensors_in(x: Any, like: Any = None) -> list[torch.Tensor]:
    """Those in a dict come in the order that its keys have in `like`."""
    like = x if like is None else like
    if parser := _parser(x):
        return list(parser.yieldTensors(x))
    if isinstance(x, dict):
        return [tensor for key in like.keys() for tensor in tensors_in(x[key], like[key])]  # noqa: SIM118
    if isinstance(x, (list, tuple)):
        return [tensor for pair in zip(x, like) for tensor in tensors_in(*pair)]
    return [x] if isinstance(x, torch.Tensor) else []


def rebuilt(x: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """`x` with other tensors, and containers of the same classes."""
    if parser := _parser(x):
        return parser.reconstruct(x, tensors)
    if isinstance(x, dict):
        return type(x)({key: rebuilt(value, tensors) for key, value in x.items()})
    if isinstance(x, (list, tuple)):
        items = [rebuilt(item, tensors) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") and hasattr(x, "_asdict") else type(x)(items)
    return next(tensors) if isinstance(x, torch.Tensor) else x


def require_reachable(x: Any) -> None:
    """A tensor in a dataclass would keep the value that it had in the trace."""
    if isinstance(x, (dict, list, tuple)) and not _parser(x):
        for item in x.values() if isinstance(x, dict) else x:
            require_reachable(item)
    elif dataclasses.is_dataclass(x) and not _parser(x):
        require(
            not tensors_in([getattr(x, field.name) for field in dataclasses.fields(x)]),
            f"PopTorch cannot return the tensors in a {type(x).__name__}. Return a tuple or a dict, or call "
            "poptorch.registerCustomArgParser.",
        )


def mapped(function: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    return rebuilt(x, map(function, tensors_in(x)))


def require_same(name: str, compiled: Any, given: Any) -> None:
    """A later call may change only the values in its tensors."""

    def same(what: str, expected: Any, got: Any, unit: str = "") -> None:
        require(
            expected is got or expected == got,
            f"{what} mismatch for {name}: expected {expected}{unit} but got {got}. A model is compiled for the inputs "
            "of its first call. For others, wrap it again or call destroy().",
        )

    if isinstance(compiled, torch.Tensor) and isinstance(given, torch.Tensor):
        same("Data type", compiled.dtype, given.dtype)
        return same("Shape", compiled.shape, given.shape)
    same("Type", type(compiled), type(given))
    if _parser(compiled):
        require_same(name, tuple(tensors_in(compiled)), tuple(tensors_in(given)))
    elif isinstance(compiled, (list, tuple)):
        same("Length", len(compiled), len(given), " elements")
        for index, pair in enumerate(zip(compiled, given)):
            require_same(f"{name}[{index}]", *pair)
    elif isinstance(compiled, dict):
        odd = {"Unexpected": given.keys() - compiled.keys(), "Missing": compiled.keys() - given.keys()}
        details = [f"{how} arguments: {', '.join(sorted(map(str, keys)))}" for how, keys in odd.items() if keys]
        require(not details, f"Keys mismatch for {name}: {'. '.join(details)}.")
        for key, value in compiled.items():
            require_same(f"{name}[{key}]", value, given[key])
    else:
        same("Value", compiled, given)
