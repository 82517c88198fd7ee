"""The table of lowering rules, and how a node's inputs and attributes reach one.

A rule's signature says what it takes. Inputs arrive in order and attributes by name, so one parameter serves
where an attribute became an input in a later opset. An input annotated `Tensor` enters the graph, one annotated
`Value` arrives as it is, and any other must be known at import. An attribute that the rule does not name is
refused. A rule returns a tensor, an array or a Value, or a tuple of them for several outputs.

The annotations are read as objects, so rules use the spellings that Python 3.8 can evaluate.
"""

from __future__ import annotations

import inspect
import math
from typing import Any, Callable, List, Sequence, TypeVar, Union, get_args, get_origin

from ipu.builder import Tensor
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.scope import Context as Context
from ipu.compiler.importer.values import Value, array_of, tensor_of

F = TypeVar("F", bound=Callable[..., Any])
Ints = List[int]
Floats = List[float]


class Rule:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = inspect.signature(function).parameters
        self.inputs = [p for p in self.parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self.hands_on = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())  # to another rule

    def bind(self, context: Context, inputs: Sequence[Value]) -> tuple[list[Any], dict[str, Any]]:
        attrs = context.node.attrs
        for name in attrs:
            if name not in self.parameters and not self.hands_on:
                raise Refusal(f"its attribute `{name}` is not supported", "Export the model with an older opset.")
        args = []
        for index, value in enumerate(inputs):
            parameter = self.inputs[min(index, len(self.inputs) - 1)]
            if index >= len(self.inputs) and parameter.kind != parameter.VAR_POSITIONAL:
                raise ValueError(f"it has {len(inputs)} inputs, and takes at most {len(self.inputs)}")
            args.append(argument(parameter, value))
        return args, {**attrs, "context": context} if "context" in self.parameters else attrs


def kind_of(parameter: inspect.Parameter) -> Any:
    """Its annotation, without Optional."""
    kind = parameter.annotation
    return get_args(kind)[0] if kind != Value and get_origin(kind) is Union else kind


def argument(parameter: inspect.Parameter, value: Value) -> Any:
    kind = kind_of(parameter)
    if kind == Value:
        return value
    if value is None:
        if parameter.default is parameter.empty:
            raise ValueError(f"its input `{parameter.name}` is left out")
        return parameter.default
    if kind is Tensor:
        return tensor_of(value)
    array = array_of(value, parameter.name)
    if kind in (Ints, Floats):
        return array.ravel().tolist()
    return array.item() if kind in (int, float, bool) else array


_RULES: dict[str, dict[float, Rule]] = {}  # by op, and by the last opset that each rule serves


def lowering(ops: str, until: float = math.inf) -> Callable[[F], F]:
    """Register a rule for the ops named, which are separated by spaces, up to opset `until`."""

    def register(function: F) -> F:
        for op in ops.split():
            _RULES.setdefault(op, {})[until] = Rule(function)
        return function

    return register


def rule_for(op: str, opset: int) -> Rule | None:
    versions = _RULES.get(op, {})
    return next((versions[until] for until in sorted(versions) if opset <= until), None)


def choose(attribute: str, value: Any, options: dict[Any, Any]) -> Any:
    """The option that an attribute selects."""
    if value not in options:
        known = ", ".join(map(repr, options))
        raise Refusal(f"its {attribute} is {value!r}, which is not supported", f"Use one of {known}.")
    return options[value]
