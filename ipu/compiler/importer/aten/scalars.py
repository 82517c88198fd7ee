"""Python's arithmetic on numbers that `.item()` took from tensors. Here each stays a tensor without axes."""

from __future__ import annotations

import operator
from typing import Any, Callable

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import as_float, widen
from ipu.compiler.importer.problems import Refusal

_OPERATORS = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_".split()
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(bF, name) for name in ("abs", "floor", "ceil", "round")},
    **{f"_sym_{name}": getattr(bF, name) for name in ("sqrt", "sin", "cos", "tan", "tanh")},
    **dict.fromkeys(("sym_int", "trunc", "sym_float"), lambda x: x),  # the cast to the result's type does it
    **{"sym_max": bF.maximum, "sym_min": bF.minimum, "sym_not": lambda x: x == 0},
}


def compute(function: Any, arguments: list[Any], dtype: Any) -> Tensor:
    if function.__name__ not in _FUNCTIONS:
        raise Refusal("Python computes it from a tensor's value", "Use torch's own op on the tensor.")
    is_real = any(x.dtype.kind == "f" if isinstance(x, Tensor) else isinstance(x, float) for x in arguments)
    keeps_bools = function in (operator.and_, operator.or_)

    def prepared(x: Tensor) -> Tensor:
        return x if keeps_bools else bF.cast(as_float(x), "float32") if is_real else widen(x)

    return bF.cast(
        _FUNCTIONS[function.__name__](*(prepared(x) if isinstance(x, Tensor) else x for x in arguments)), dtype
    )
