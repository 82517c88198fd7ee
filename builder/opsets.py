"""`builder.aiOnnx` and `builder.aiGraphcore`: a method for each op, with PopART's argument order."""

from __future__ import annotations

import enum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np
import onnx

from ipu.builder.ir import GRAPHCORE
from ipu.builder.popart_ops import POPART_TYPES
from ipu.ir.dtypes import onnx_code

if TYPE_CHECKING:
    from ipu.builder.builder import Builder


class ReductionType(enum.Enum):
    Sum = "Sum"
    Mean = "Mean"
    NoReduction = "None"


class ScatterReduction(enum.Enum):
    Sum, Max, Min, Mul, NoReduction = "sum", "max", "min", "mul", "none"


class Signature(NamedTuple):
    op: str
    defaults: dict[str, Any]  # every argument before debugContext, in order; None leaves an attribute out
    required: tuple[str, ...] = ()
    outputs: int = 1
    floats: tuple[str, ...] = ()


_FLOATS = ("epsilon", "lambda", "momentum", "scale", "scale0", "scale1")


def _graphcore(op: str, *required: str, outputs: int = 1, **optional: Any) -> Signature:
    names = ("args", *required)
    return Signature(op, {**dict.fromkeys(names), **optional}, names, outputs, _FLOATS)


_UNARY = (
    "Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor CopyVarUpdate Detach Expm1 Fmod Gelu GeluErf Log1p "
    "NearbyInt Nop Remainder Round Swish"
)
_SCATTER: dict[str, Any] = {"axis": -1, "reduction": ScatterReduction.Sum}
_GRAPHCORE = {
    **{op.lower(): _graphcore(op) for op in _UNARY.split()},
    "batchnormalization": _graphcore("BatchNormalization", "num_outputs", epsilon=1e-5, momentum=0.9),
    "depthtospace": _graphcore("DepthToSpace", "blocksize", "mode"),
    "groupedscatterreduce": _graphcore(
        "ScatterReduce", "axis_size", **_SCATTER, group_size=1, enable_index_broadcast=1
    ),
    "init": Signature("Init", dict.fromkeys(["shape", "data_type", "init_type", "batch_axis"]), ("shape", "data_type")),
    "reshape": _graphcore("Reshape", "shape"),
    "scaledadd": _graphcore("ScaledAdd", scale0=1.0, scale1=1.0),
    "scatterreduce": _graphcore("ScatterReduce", "axis_size", **_SCATTER, enable_index_broadcast=1),
    "slice": _graphcore("Slice", "ends", "starts", "axes"),
    "dynamicadd": _graphcore("DynamicAdd", "axes", "sizes"),
    "dynamicslice": _graphcore("DynamicSlice", "axes", "sizes", noOverlap=0),
    "dynamicupdate": _graphcore("DynamicUpdate", "axes", "sizes", noOverlap=0),
    "dynamiczero": _graphcore("DynamicZero", "axes", "sizes"),
    "groupnormalization": _graphcore("GroupNormalization", "num_groups", outputs=3, epsilon=1e-5),
    "identityloss": _graphcore("IdentityLoss", reduction=ReductionType.Mean),
    "l1loss": _graphcore("L1", "lambda", reduction=ReductionType.Mean),
    "nllloss": _graphcore("Nll", reduction=ReductionType.Mean, ignoreIndex=None, inputIsLogProbability=False),
    "replicatedallreduce": _graphcore("ReplicatedAllReduce"),
    "reverse": _graphcore("Reverse", "dimensions"),
    "scale": _graphcore("Scale", "scale"),
    "subsample": _graphcore("Subsample", "strides"),
}


@lru_cache(maxsize=None)
def _onnx_names() -> dict[str, str]:
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return {("logical_" if op in ("And", "If", "Not", "Or", "Xor") else "") + op.lower(): op for op in names}


@lru_cache(maxsize=None)
def _onnx_signature(method: str, version: int) -> Signature | None:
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
    floats = tuple(name for name, attribute in attributes.items() if "FLOAT" in str(attribute.type))
    return Signature(schema.name, dict.fromkeys([*required, *attributes]), tuple(required), schema.min_output, floats)


def _attribute(name: str, value: Any, signature: Signature) -> Any:
    if name == "to" and isinstance(value, str):
        return onnx_code(value)
    if name == "data_type" and isinstance(value, enum.Enum):
        return {dtype: number for number, dtype in POPART_TYPES.items()}[value.value]
    if isinstance(value, enum.Enum):
        return value.value
    if name in signature.floats:
        return np.asarray(value, float).tolist()
    if name == "value" and isinstance(value, np.ndarray):
        return value
    plain = np.asarray(value)
    return (plain.astype(int) if plain.dtype == bool else plain).tolist()


class Opset:
    def __init__(self, builder: Builder, domain: str, version: int) -> None:
        self._builder, self._domain, self.version = builder, domain, version

    def constant(self, value: Any, is_value_sparse: Any = False, debugContext: str = "") -> str:
        # Before opset 11 the name is the second argument.
        name = is_value_sparse if isinstance(is_value_sparse, str) else debugContext
        return self._builder.add_constant(np.array(value), name or "Constant")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        signature = _GRAPHCORE.get(method) if self._domain == GRAPHCORE else _onnx_signature(method, self.version)
        if signature is None:
            opset = "aiGraphcore" if self._domain else f"aiOnnxOpset{self.version}"
            raise self._builder.lacking(f"{opset}.{method}")
        return lambda *args, **kwargs: self._call(method, signature, args, kwargs)

    def _call(self, method: str, signature: Signature, args: tuple, kwargs: dict[str, Any]) -> Any:
        names = [*signature.defaults, "debugContext"]
        given = {**signature.defaults, "debugContext": "", **dict(zip(names, args)), **kwargs}
        if len(args) > len(names) or len(given) > len(names) or any(given[k] is None for k in signature.required):
            raise TypeError(f"{method}() takes {', '.join(names)}, and needs {', '.join(signature.required)}")
        inputs, name = given.pop("args", ()), given.pop("debugContext")
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)  # aiGraphcore.reshape takes one id
        count = given.pop("num_outputs", signature.outputs)
        attrs = {k: _attribute(k, v, signature) for k, v in given.items() if v is not None}
        # An empty list is PopART's way to leave an attribute at its default.
        attrs = {k: v for k, v in attrs.items() if not (isinstance(v, list) and not v and k != "axes")}
        outputs = self._builder.add_node(signature.op, inputs, attrs, count, self._domain, name, lenient=True)
        return outputs if count > 1 or "num_outputs" in names else outputs[0]
