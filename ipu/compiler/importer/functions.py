"""Ops that are defined by other ops: a model's own functions, and the bodies in ONNX's schemas."""

from __future__ import annotations

from typing import Any, Sequence

import onnx

from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.values import Value, type_of
from ipu.ir.serde import node_proto


def schema_with_body(node: SourceNode, opset: int) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(node.op, opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None  # type: ignore[attr-defined]


def body_of(schema: Any, node: SourceNode, inputs: Sequence[Value], opset: int) -> onnx.FunctionProto:
    """The schema's body for this node, with the defaults of its attributes."""
    if opset > onnx.defs.onnx_opset_version():
        raise Refusal(
            f"it is lowered through ONNX's own definition, and onnx {onnx.__version__} predates opset {opset}",
            "Compile the model where a newer onnx installs, and bring the bundle here.",
        )
    if schema.has_context_dependent_function:
        content = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node_proto(node.op, node.inputs, node.outputs, node.attrs, node.domain).SerializeToString(),
            [type_of(value).SerializeToString() for value in inputs],
        )
    else:
        content = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    body = onnx.FunctionProto.FromString(content)
    if not body.node:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    body.attribute_proto.extend(item.default_value for item in schema.attributes.values() if item.default_value.type)
    return body
