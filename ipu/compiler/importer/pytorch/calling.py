"""A module with its example inputs, as a function from flat tensors to named ones."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
import warnings
from collections import UserDict
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.inputs import constant_array
from ipu.compiler.importer.pytorch.borrowing import held_tensors
from ipu.compiler.importer.pytorch.sources import Arguments, open_source
from ipu.errors import CompileError, ShapeError
from ipu.torch import roi_masks

_OLDEST_FOR_META = "2.3"  # before it, a storage is a new Python object each time it is asked for


class Call:
    """Calling it runs the module, on tensors in the order of `inputs`.

    Attributes:
        inputs: the example of each tensor that is fed, by name.
        meta: for a module with weights on the meta device, the mode in which `module`, a stand-in, runs.
        bounds: the user's, unless shapes may not depend on the data.
    """

    def __init__(
        self,
        source: Any,
        example_inputs: Any,
        constants: Mapping[str, Any],
        others: Mapping[str, Any],
        bounds: Mapping[str, int] | None = None,
    ) -> None:
        """`others` are arrays or shapes, by input. They change the source's own example, or else are it."""
        module, self.name, own = open_source(source)
        if example_inputs is None and own is None and not others:
            raise CompileError(
                f"A torch module needs example inputs: ipu.compile({self.name}(...), (x, ...)). A factory can return "
                "(module, example inputs), and --shape will do for inputs of floats."
            )
        if example_inputs is None and own is None:
            zero = torch.zeros((), device="cpu", dtype=_float_type(module))
            example_inputs = {name: _like(zero, other) for name, other in others.items()}
        self._arguments = _bind(module, own if example_inputs is None else example_inputs, constants)
        given = _leaves(_by_name(self._arguments), "")
        _warn_of_unfed({name: x for name, x in _by_name(self._arguments).items() if name not in constants})
        for name in others.keys() - given.keys():
            raise ShapeError(f"{self.name} has no input {name!r}. Its inputs are {', '.join(map(repr, given))}.")
        given.update(
            (name, _like(given[name], other, name if own is not None else "")) for name, other in others.items()
        )
        self._fixed = _leaves({name: value for name, value in constants.items() if name not in given}, "")
        self._fixed.update((name, _fixed(name, constants[name], given[name])) for name in constants if name in given)
        self._order, self._keywords = [*given], own.kwargs if isinstance(own, Arguments) else {}
        self.inputs = {name: _on_cpu(x) for name, x in given.items() if name not in self._fixed}
        self.module, self.meta, self.bounds = module, None, bounds
        if any(torch.nn.parameter.is_lazy(x) for _, x in held_tensors(module)):
            self._initialise()
        if any(x.is_meta for _, x in held_tensors(module)):
            self.meta = _without_values(self.name)
            self.module = self.meta.stand_in(module)

    def _initialise(self) -> None:
        """A lazy module has no weights until its first call."""
        modes = {part: part.training for part in self.module.modules()}
        with torch.no_grad():
            self.module.eval()
            self(self.examples())
        for part, mode in modes.items():
            part.training = mode

    def resized(self, shapes: Mapping[str, Sequence[int]]) -> Call:
        """With other shapes for some inputs, which their examples' values fill."""
        twin = copy.copy(self)
        twin.inputs = {name: _like(x, shapes[name]) if name in shapes else x for name, x in self.inputs.items()}
        return twin

    def examples(self) -> list[Any]:
        """Clones, so that one tensor given twice is two inputs and the module cannot change the caller's."""
        return [x.clone() for x in self.inputs.values()]

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array_from(x) for name, x in self.inputs.items()}

    def __call__(self, tensors: Sequence[Any]) -> dict[str, Any]:
        given = {**dict(zip(self.inputs, tensors)), **self._fixed}
        args, kwargs = _refill((self._arguments.args, self._arguments.kwargs), map(given.__getitem__, self._order))
        if self._keywords:  # an exported program takes each argument only as it was exported
            kwargs = {**dict(zip(self._arguments.arguments, args)), **kwargs}
            args = [kwargs.pop(name) for name in list(kwargs) if name not in self._keywords]
        result = self.module(*args, **kwargs)
        results = _leaves(result, "output" if isinstance(result, (torch.Tensor, np.ndarray, tuple, list)) else "")
        return {f"output_{key}" if key in self.inputs else key: value for key, value in results.items()}

    def running(self, *, hollow: bool = True) -> ExitStack:
        """The context in which the module runs. A caller may still be inside `with torch.device("meta")`."""
        stack = ExitStack()
        if torch.empty(0).is_meta:
            stack.enter_context(torch.device("cpu"))
        if self.meta and hollow:
            stack.enter_context(self.meta)
        if self.bounds is not None:
            stack.enter_context(roi_masks(warns=True))
        return stack

    def slots(self, names: Iterable[str]) -> list[tuple[Any, str]]:
        """The dict and the key under which each of these parameters and buffers is held."""
        parts = dict(self.module.named_modules(remove_duplicate=False))
        places = [(parts[path], key) for path, _, key in (name.rpartition(".") for name in names)]
        return [(part._parameters if key in part._parameters else part._buffers, key) for part, key in places]

    def flat(self, forward: Any) -> Any:
        """A module for an exporter, with tensors in and tensors out, which is all that each of them names alike.

        The names of its weights begin with `PREFIX`.
        """

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                return tuple(forward(tensors))

        flat = Flat()
        flat.model, flat.training = self.module, self.module.training
        return flat


def _like(example: Any, other: Any, name: str = "") -> Any:
    """An array, in the example's dtype if the input has a `name`; or a shape, which the example's values fill."""
    if not isinstance(other, np.ndarray):
        values = _on_cpu(example).flatten()
        return values.repeat(-(-math.prod(other) // max(len(values), 1)))[: math.prod(other)].reshape(tuple(other))
    if name:
        return _fixed(name, other, torch.empty(other.shape, dtype=example.dtype, device="meta"), "input")
    return (
        torch.from_numpy(other.copy()).to(example.dtype)
        if other.dtype.kind == "f"
        else torch.tensor(other, device="cpu")
    )


def _float_type(module: Any) -> Any:
    return next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.float32)


def _on_cpu(x: Any) -> Any:
    return torch.zeros_like(x, device="cpu") if x.is_meta else x.detach().clone(memory_format=torch.contiguous_format)


def _fixed(name: str, value: Any, example: Any, role: str = "constant") -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    like = (
        np.float32
        if example.dtype == torch.bfloat16
        else torch.empty(0, dtype=example.dtype, device="cpu").numpy().dtype
    )
    return torch.from_numpy(constant_array(f"The {role} {name!r}", value, like, tuple(example.shape)).copy()).to(
        example.dtype
    )


def _without_values(name: str) -> Any:
    if torch.__version__ < _OLDEST_FOR_META:  # torch's version is a string that compares as a version
        raise CompileError(
            f"{name} has weights on the meta device, which needs torch {_OLDEST_FOR_META} or later, and this is "
            f"{torch.__version__}. Load its weights, or check it where a newer torch is installed."
        )
    from ipu.compiler.importer.pytorch.meta import WithoutValues

    return WithoutValues()


def _bind(module: Any, example_inputs: Any, constants: Mapping[str, Any]) -> inspect.BoundArguments:
    """A constant that is not one of the example's tensors is passed as it is."""
    kwargs = example_inputs if isinstance(example_inputs, Mapping) else {}
    args = example_inputs if isinstance(example_inputs, (tuple, list)) else () if kwargs else (example_inputs,)
    if isinstance(example_inputs, Arguments):
        args, kwargs = example_inputs
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # a TorchScript module
        signature = inspect.signature(lambda *input: None)
    try:
        partial = signature.bind_partial(*args, **kwargs)
        tensors = _leaves(_by_name(partial), "")
        plain = {name: value for name, value in constants.items() if name not in tensors}
        replaced = plain.keys() & partial.arguments.keys()
        partial.arguments.update((name, plain[name]) for name in replaced)
        return signature.bind(*partial.args, **{**partial.kwargs, **{k: plain[k] for k in plain if k not in replaced}})
    except TypeError as error:
        forward = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise ShapeError(
            f"The example inputs{' and constants' * bool(constants)} do not fit {forward}: {error}"
        ) from None


def _by_name(arguments: inspect.BoundArguments) -> dict[str, Any]:
    """The arguments in the order of `args` and then `kwargs`, with those of `**kwargs` under their own names."""
    named: dict[str, Any] = {}
    for name, value in arguments.arguments.items():
        is_rest = arguments.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        named.update(value if is_rest else {name: value})
    return named


def _parts(value: Any) -> Mapping[Any, Any]:
    """What a tuple, a list, a dict, a dataclass or a namespace holds."""
    if isinstance(value, (Mapping, tuple, list)):
        return value if isinstance(value, Mapping) else dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, torch.nn.Module)):
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else {}


def _walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """All that has no parts, named by its path."""
    if not (parts := _parts(value)):
        yield name, value
    for key, item in parts.items():
        yield from _walk(item, f"{name}_{key}" if name else str(key))


def _leaves(value: Any, name: str) -> dict[str, Any]:
    """The tensors among them."""
    found = {}
    for path, x in _walk(value, name):
        if isinstance(x, (torch.Tensor, np.ndarray)):
            if path in found:
                raise CompileError(f"Two tensors would both be named {path!r}. Rename the key of one.")
            found[path] = torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x
    return found


def _warn_of_unfed(arguments: Mapping[str, Any]) -> None:
    for name, x in _walk(arguments, ""):
        held = () if isinstance(x, (torch.Tensor, torch.nn.Module)) else getattr(x, "__dict__", {}).values()
        if any(isinstance(leaf, torch.Tensor) for _, leaf in _walk(list(held), "")):
            warnings.warn(
                f"The example's {name!r} is a {type(x).__name__}, so its tensors are not fed: the graph keeps their "
                "values. Pass them in a tuple, a dict or a dataclass, or name the argument in `constants=`.",
                stacklevel=5,
            )


def _refill(value: Any, supply: Iterator[Any]) -> Any:
    """`value` with its tensors replaced, in the order of `_leaves`."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return next(supply)
    parts = {key: _refill(item, supply) for key, item in _parts(value).items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([*parts.values()])
    if isinstance(value, Mapping):  # a subclass may give its items as attributes, as a tokenizer's result does
        return type(value)(parts) if isinstance(value, UserDict) else parts
    twin = copy.copy(value) if _leaves(value, "") else value
    for key, item in parts.items() if twin is not value else ():
        object.__setattr__(twin, key, item)  # a dataclass may be frozen
    return twin
