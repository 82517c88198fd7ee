"""`builder.aiOnnx` and `builder.aiGraphcore`: a method for each op, with PopART's argument order."""

from __future__ import annotations

import enum
from functools import lru_cache
from typing import Any, Callable

import numpy as np
import onnx

from ipu.builder.enums import Enum
from ipu.ir.dtypes import onnx_code
from ipu.ir.graph import GRAPHCORE
from ipu.ir.record import RECORDS, Method

# By their numbers in popart.DataType.
POPART_TYPES = {0: "uint8", 1: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "uint32", 10: "bool"}
POPART_TYPES.update({11: "float32", 12: "float16"})
_FLOATS = (
    "cycleBackOff",
    "epsilon",
    "increment",
    "lambda",
    "modulus",
    "ratio",
    "momentum",
    "scale",
    "scale0",
    "scale1",
)
_NAME_SPELLINGS = ("name", "debugName", "debug_context", "debugPrefix")  # that some methods have for debugContext


class ReductionType(Enum):
    Sum = "Sum"
    Mean = "Mean"
    NoReduction = "None"


class ScatterReduction(Enum):
    Sum, Max, Min, Mul, NoReduction = "sum", "max", "min", "mul", "none"


def method(*required: str, outputs: int = 1, arrange: Any = None, **optional: Any) -> Method:
    """A method of `aiGraphcore` that takes the inputs, then these attributes."""
    names = ("args", *required)
    return Method({**dict.fromkeys(names), **optional}, names, outputs, _FLOATS, arrange)


def _graphcore_method(name: str) -> tuple[str, Method] | None:
    return next(((record.name, record.methods[name]) for record in RECORDS.values() if name in record.methods), None)


@lru_cache(maxsize=None)
def _onnx_names() -> dict[str, str]:
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return {("logical_" if op in ("And", "If", "Not", "Or", "Xor") else "") + op.lower(): op for op in names}


@lru_cache(maxsize=None)
def _onnx_method(method: str, version: int) -> tuple[str, Method] | None:
    """PopART generates its methods from ONNX's schemas: required attributes first, then the rest by name."""
    try:
        schema = onnx.defs.get_schema(_onnx_names()[method], version)
    except (KeyError, onnx.defs.SchemaError):
        return None
    attributes = {k: v for k, v in sorted(schema.attributes.items()) if k not in ("auto_pad", "consumed_inputs")}
    required = [
        *(["args"] if schema.inputs else []),
        *(["num_outputs"] if schema.min_output != schema.max_output else []),
        *(name for name, attribute in attributes.items() if attribute.required),
    ]
    kinds = (schema.AttrType.FLOAT, schema.AttrType.FLOATS)
    floats = tuple(name for name, attribute in attributes.items() if attribute.type in kinds)
    return schema.name, Method(dict.fromkeys([*required, *attributes]), tuple(required), schema.min_output, floats)


def _attribute(name: str, value: Any, signature: Method) -> Any:
    if name == "to" and isinstance(value, str):
        return onnx_code(value)
    if name == "data_type":
        return int(value)
    if isinstance(value, enum.Enum):
        return value.value
    if name in signature.floats:
        return np.asarray(value, float).tolist()
    if name == "value" and isinstance(value, np.ndarray):
        return value
    plain = np.asarray(value)
    return (plain.astype(int) if plain.dtype == bool else plain).tolist()


class Opset:
    def __init__(self, builder: Any, domain: str, version: int) -> None:
        self._builder, self._domain, self.version = builder, domain, version

    def __str__(self) -> str:
        return f"AiGraphcore{self.version}" if self._domain else f"AiOnnx{self.version}"

    def constant(self, value: Any, is_value_sparse: Any = False, debugContext: str = "") -> str:
        # Before opset 11 the name is the second argument.
        name = is_value_sparse if isinstance(is_value_sparse, str) else debugContext
        return self._builder.add_constant(np.array(value), name or "Constant")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        found = _graphcore_method(method) if self._domain == GRAPHCORE else _onnx_method(method, self.version)
        if found is None:
            opset = "aiGraphcore" if self._domain else f"aiOnnxOpset{self.version}"
            raise self._builder.lacking(f"{opset}.{method}")
        return lambda *args, **kwargs: self._call(method, *found, args, kwargs)

    def _call(self, method: str, op: str, signature: Method, args: tuple, kwargs: dict[str, Any]) -> Any:
        names = list(dict.fromkeys([*signature.defaults, "debugContext"]))
        label = "".join(kwargs.pop(key, "") for key in _NAME_SPELLINGS)
        given = {**signature.defaults, "debugContext": label, **dict(zip(names, args)), **kwargs}
        if len(args) > len(names) or len(given) > len(names) or any(given[k] is None for k in signature.required):
            raise TypeError(f"{method}() takes {', '.join(names)}, and needs {', '.join(signature.required)}")
        if signature.arrange:
            with self._builder.reporting():
                signature.arrange(given)
        counted = "num_outputs" in given
        inputs, name = given.pop("args", ()), given.pop("debugContext")
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)  # aiGraphcore.reshape takes one id
        count = given.pop("num_outputs", signature.outputs)
        attrs = {
            k: v if hasattr(v, "module") else _attribute(k, v, signature) for k, v in given.items() if v is not None
        }
        # An empty list is PopART's way to leave an attribute at its default.
        attrs = {k: v for k, v in attrs.items() if not (isinstance(v, list) and not v and k != "axes")}
        outputs = self._builder.add_node(op, inputs, attrs, count, self._domain, name, lenient=True)
        return outputs if count > 1 or counted else outputs[0]
