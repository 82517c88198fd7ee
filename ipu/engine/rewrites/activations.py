"""Activations that exporters write as several ops, as one kernel."""

from __future__ import annotations

import math
from typing import Any

from ipu.builder.records.kernels import ORT_DOMAIN, Draft, Kernel
from ipu.engine.rewrites.common import Makers, number, replace_each

# A pattern is X, a number, or an op with the patterns of its inputs.
X = "x"


def _halved(gate: Any) -> list[Any]:
    """x * (gate + 1) / 2, in each order."""
    factors = [X, 0.5, ("Add", gate, 1.0)]
    return [("Mul", factors[last], ("Mul", factors[last - 1], factors[last - 2])) for last in range(3)]


def _gated(x: Any) -> Any:
    return ("Mul", X, ("Div", 1.0, ("Add", ("Exp", ("Neg", x)), 1.0)))


_CUBIC = ("Mul", ("Add", X, ("Mul", ("Pow", X, 3.0), 0.044715)), math.sqrt(2 / math.pi))
_FUSED: list[tuple[str, dict[str, float], list[Any]]] = [
    ("Gelu", {}, [*_halved(("Erf", ("Div", X, 2**0.5))), *_halved(("Erf", ("Mul", X, 0.5**0.5)))]),
    ("FastGelu", {}, _halved(("Tanh", _CUBIC))),
    ("QuickGelu", {"alpha": 1.0}, [_gated(X)]),
    ("QuickGelu", {"alpha": 1.702}, [_gated(("Mul", X, 1.702))]),
]


def _matches(draft: Draft, makers: Makers, pattern: Any, name: str, x: str) -> bool:
    if pattern is X:
        return name == x
    if isinstance(pattern, float):
        return math.isclose(number(draft, name) or 0, pattern, rel_tol=2e-7)
    return name in makers and _computes(draft, makers, pattern, makers[name], x)


def _computes(draft: Draft, makers: Makers, pattern: Any, kernel: Kernel, x: str) -> bool:
    op, *parts = pattern
    orders = [kernel.inputs, kernel.inputs[::-1]] if op in ("Add", "Mul") else [kernel.inputs]
    return kernel.op == op and any(
        all(_matches(draft, makers, part, name, x) for part, name in zip(parts, order)) for order in orders
    )


def fuse_activations(draft: Draft) -> None:
    def rule(kernel: Kernel, makers: Makers) -> Kernel | None:
        if kernel.op != "Mul" or kernel.outputs[0] not in draft.shapes:
            return None
        products = [kernel, *(makers[name] for name in kernel.inputs if name in makers and makers[name].op == "Mul")]
        for x in (name for product in products for name in product.inputs if name not in draft.constants):
            for op, attrs, patterns in _FUSED if draft.shapes.get(x) == draft.shapes[kernel.outputs[0]] else ():
                if any(_computes(draft, makers, pattern, kernel, x) for pattern in patterns):
                    return kernel._replace(op=op, domain=ORT_DOMAIN, inputs=[x], attrs=attrs)
        return None

    if any(kernel.op in ("Erf", "Tanh", "Exp") for kernel in draft.kernels):
        replace_each(draft, rule)
