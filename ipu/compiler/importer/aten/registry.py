"""The table of rules for ATen ops. An op without one is decomposed by torch, until every part has.

A rule takes the op's arguments as its schema orders them, with the defaults filled in and tensors as bF's. It may
also name `out`, the Info of its first result, and `training`. Its results are cast to their dtypes afterwards, so
a rule may compute in wider ones.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.ir.dtypes import FLOAT16, FLOAT32, INT32

F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]


RULES: dict[str, Rule] = {}


def aten(names: str) -> Callable[[F], F]:
    """Register a rule. A name is that of an op with all its overloads, or of one: "max.dim", "sum.default"."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        rule = Rule(function, frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY))
        RULES.update({name if "::" in name else f"aten::{name}": rule for name in names.split()})
        return function

    return register


def rule_for(op: Any) -> Rule | None:
    name = op._schema.name
    return RULES.get(f"{name}.{op._overloadname}") or RULES.get(name)


def promoted(dtype: np.dtype, *values: Any) -> list[Any]:
    """Tensors and numbers as tensors of the type in which an op with a result of `dtype` is computed."""
    numbers = [abs(x) for x in values if isinstance(x, (int, float)) and np.isfinite(x) and x]
    if dtype == FLOAT16 and not all(np.finfo(FLOAT16).tiny <= x <= np.finfo(FLOAT16).max for x in numbers):
        dtype = FLOAT32  # torch does not round a number to the tensor's type
    elif dtype.kind != "f" and dtype.itemsize < 4:
        dtype = INT32
    return [None if x is None else as_type(x, dtype) for x in values]


def as_type(x: Any, dtype: np.dtype) -> Tensor:
    if isinstance(x, Tensor):
        return x != 0 if dtype.kind == "b" and x.dtype != bool else bF.cast(x, dtype)
    if dtype.kind in "iu":
        return bF.constant(int(x), dtype)
    with np.errstate(over="ignore"):
        return bF.constant(np.asarray(x).astype(dtype))


def wide(x: Tensor) -> Tensor:
    return bF.cast(x, FLOAT32)


def array_of(x: Tensor) -> np.ndarray | None:
    """The values of a constant, which may have been broadcast."""
    node = x.ir.producer
    if node and node.op == "Expand" and node.inputs[0].is_constant and node.inputs[0].weight.present:
        return np.broadcast_to(node.inputs[0].weight.read(), x.shape)
    return x.value


def ranked(x: Tensor) -> Tensor:
    """torch lets a scalar have an axis 0."""
    return x if x.ndim else x.reshape([1])
