"""Exports that torch 2.0, which PopTorch needs, lacks for common ops."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.onnx._internal.jit_utils import GraphContext
from torch.onnx.symbolic_helper import _parse_arg


def add_missing_exports(opset: int) -> None:
    torch.onnx.register_custom_op_symbolic("aten::scaled_dot_product_attention", _attention, opset)
    torch.onnx.register_custom_op_symbolic("aten::unflatten", _unflatten, opset)
    torch.onnx.register_custom_op_symbolic("aten::logical_not", _logical_not, opset)


def _sizes(g: GraphContext, x: Any, start: int, end: int = 2**31 - 1) -> Any:
    """A part of x's shape. That exporter's shape inference ignores Shape's own `start` and `end`."""
    return g.op("Slice", g.op("Shape", x), *(g.op("Constant", value_t=torch.tensor([n])) for n in (start, end)))


def _attention(g: GraphContext, query: Any, key: Any, value: Any, mask: Any, dropout: Any, is_causal: Any) -> Any:
    def like_query(x: Any) -> Any:
        return g.op("CastLike", g.op("Constant", value_t=torch.tensor(x)) if isinstance(x, float) else x, query)

    scale = g.op("Sqrt", like_query(_sizes(g, query, -1)))
    scores = g.op("Einsum", g.op("Div", query, scale), key, equation_s="...qd,...kd->...qk")
    if _parse_arg(is_causal, "b"):
        everything = g.op("ConstantOfShape", _sizes(g, scores, -2), value_t=torch.tensor([True]))
        scores = g.op("Where", g.op("Trilu", everything, upper_i=0), scores, like_query(-math.inf))
    elif not mask.node().mustBeNone():
        is_bool = mask.type().scalarType() == "Bool"
        scores = g.op("Where", mask, scores, like_query(-math.inf)) if is_bool else g.op("Add", scores, mask)
    weights = g.op("Softmax", scores, axis_i=-1)
    if ratio := _parse_arg(dropout, "f"):
        weights = g.op("Dropout", weights, *(g.op("Constant", value_t=torch.tensor(x)) for x in (ratio, True)))
    return g.op("MatMul", weights, value)


def _unflatten(g: GraphContext, x: Any, dim: Any, sizes: Any) -> Any:
    axis = _parse_arg(dim, "i")
    after = [] if axis == -1 else [_sizes(g, x, axis + 1)]
    return g.op("Reshape", x, g.op("Concat", _sizes(g, x, 0, axis), sizes, *after, axis_i=0))


def _logical_not(g: GraphContext, x: Any) -> Any:
    return g.op("Not", g.op("Cast", x, to_i=torch.onnx.TensorProtoDataType.BOOL))
