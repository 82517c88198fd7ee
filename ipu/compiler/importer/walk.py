"""The walk over a model's nodes: each is folded, lowered by its rule, expanded, passed through or refused."""

from __future__ import annotations

import ast
import functools
from collections import ChainMap, Counter
from contextlib import nullcontext, suppress
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder.tensor import emit_many
from ipu.compiler.importer import bounded, rules
from ipu.compiler.importer.folding import fold, infer_outputs, info_of
from ipu.compiler.importer.functions import body_of, schema_with_body
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.reading import SourceNode, opset_of, reads, running_order, subgraphs
from ipu.compiler.importer.registry import Rule, rule_for
from ipu.compiler.importer.scope import Context, Incomplete, Ledger, Scope, TooLarge
from ipu.compiler.importer.values import Known, Missing, Value, settle, tensor_of
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE
from ipu.ir.inference import UnknownShape
from ipu.ir.weights import Weight

MAX_DEPTH = 64
MAX_FOLDED_BYTES = 2**32  # by which folding may grow the model's constants in all
MAX_READ_BYTES = 2**28  # of weights in files, that folding may bring into memory in all


class Walk:
    """Lowers into the current graph, and notes what it cannot."""

    def __init__(self, model: onnx.ModelProto, ledger: Ledger) -> None:
        self.ledger = ledger
        self.tensors: dict[str, tuple[bF.Tensor, SourceNode]] = {}  # by the main graph's names, with the source node
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._declared = {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}
        self._uses = Counter(name for node in model.graph.node for name in reads(node))
        self._read_bytes = self._folded_bytes = 0

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value]:
        if scope.depth > MAX_DEPTH:
            raise TooLarge(f"its functions and subgraphs nest more than {MAX_DEPTH} deep, or call themselves")
        self.ledger.spend(1, scope.prefix)
        for proto in running_order(nodes, outputs):
            self._visit(proto, scope)
        return [scope.get(name) for name in outputs]

    def _visit(self, proto: onnx.NodeProto, scope: Scope) -> None:
        label = scope.prefix + _label(proto)
        self.ledger.spend(1, label)
        inputs = [scope.get(name) for name in proto.input]
        scope.values.update(dict.fromkeys(proto.output, Missing()))
        node = None
        with self.ledger.noting(".".join(filter(None, (proto.domain, proto.op_type))), label):
            proto = _with_attributes(proto, scope.attributes)
            node = SourceNode.of(proto, label)
            with bF.get_builder().settings(node.settings):
                results = self._lower(Context(node, label, scope), proto, inputs)
            if any(node.outputs[len(results) :]):
                raise Refusal(f"only {len(results)} of its outputs can be computed", "Export it in inference mode.")
            for name, result in zip(node.outputs, results):
                scope.values[name] = value = settle(result, name)
                if name and not scope.depth and isinstance(value, bF.Tensor):
                    self.tensors[name] = (value, node)
            return
        if node is not None and any(isinstance(value, bF.Tensor) for value in inputs):
            self._stand_in(node, inputs, scope)

    def _stand_in(self, node: SourceNode, inputs: Sequence[Value], scope: Scope) -> None:
        """Give a refused node's outputs their shapes if those can be told, so that later nodes are checked too."""
        for name, inferred in zip(node.outputs, infer_outputs(node, inputs, scope.opset)):
            info: Info | None = inferred or info_of(self._declared.get(name, onnx.TypeProto()))
            if info is not None:
                scope.values[name] = bF.add_input_tensor(info.dtype, info.shape)

    def _lower(self, context: Context, proto: onnx.NodeProto, inputs: list[Value]) -> Sequence[Any]:
        node = context.node
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            return self._call(function, context, proto, inputs)
        rule = rule_for(f"{node.domain}.{node.op}".lstrip("."), context.opset)
        schema = None if rule else schema_with_body(node, context.opset)
        if any(isinstance(value, Missing) for value in inputs):
            self.ledger.unchecked += 1
            supported = rule or schema or _is_custom(node) or (self.ledger.bounds and node.op in bounded.CARRIERS)
            raise Incomplete if supported else rules.refusal(node)
        ordinary = functools.partial(self._ordinary, context, proto, rule, schema)
        if self.ledger.bounds is None:
            return ordinary(inputs)
        dims = (
            dim for name in node.outputs if name in self._declared for dim in self._declared[name].tensor_type.shape.dim
        )
        return bounded.lower(context, inputs, ordinary, [dim.dim_param for dim in dims if dim.dim_param])

    def _ordinary(
        self, context: Context, proto: onnx.NodeProto, rule: Rule | None, schema: Any, inputs: list[Value]
    ) -> Sequence[Any]:
        node = context.node
        folded = None if node.domain else self._fold(context, inputs)
        if folded is not None:
            return folded
        if rule:
            args, kwargs = rule.bind(context, inputs)
            # The nodes of a subgraph carry its owner's label already.
            with nullcontext() if subgraphs(proto) else bF.name_scope(context.label):
                results = rule.function(*args, **kwargs)
            return results if isinstance(results, tuple) else [results]
        if schema:
            return self._call(body_of(schema, node, inputs, context.opset), context, proto, inputs)
        if _is_custom(node):
            return _pass_through(context, inputs)
        raise rules.refusal(node)

    def _fold(self, context: Context, inputs: list[Value]) -> list[Known] | None:
        node, known = context.node, [value for value in inputs if isinstance(value, Known)]
        is_weight = any(value.is_weight for value in known)
        if node.op == "Transpose" and is_weight and self._uses[node.inputs[0]] > 1:
            return None  # a tied weight, which folding would store twice
        unread = sum(value.contents.nbytes for value in known if isinstance(value.contents, Weight))
        may_read = self._read_bytes + unread <= MAX_READ_BYTES
        arrays = fold(node, inputs, context.opset, may_read)
        if arrays is None:
            return None
        if isinstance(arrays[0], Weight):
            return [Known(weight, name, is_weight) for name, weight in zip(node.outputs, arrays)]
        self._read_bytes += unread
        copied = sum(array.nbytes for array in arrays if 0 not in array.strides)
        self._folded_bytes += max(copied - sum(value.contents.nbytes for value in known if value.is_weight), 0)
        if self._folded_bytes > MAX_FOLDED_BYTES:
            raise TooLarge(f"its constants fold to more than {MAX_FOLDED_BYTES // 2**20:,} MiB by {context.label!r}")
        return [Known(np.asarray(array), name, is_weight) for name, array in zip(node.outputs, arrays)]

    def _call(
        self, function: onnx.FunctionProto, context: Context, call: onnx.NodeProto, inputs: list[Value]
    ) -> list[Value]:
        values = {**dict.fromkeys(function.input), **dict(zip(function.input, inputs))}
        attributes = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
        opset = opset_of(function.opset_import, context.opset)
        scope = Scope(
            self.ledger, self.run, opset, ChainMap(values), attributes, f"{context.label}/", context.scope.depth + 1
        )
        return self.run(
            function.node, [inner if outer else "" for inner, outer in zip(function.output, call.output)], scope
        )


def _label(proto: onnx.NodeProto) -> str:
    """The node's name, under its torch module's if the exporter recorded that apart."""
    name = (proto.name or next(iter(proto.output), proto.op_type)).strip("/")
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            with suppress(ValueError, SyntaxError, IndexError, TypeError):
                return f"{ast.literal_eval(entry.value)[-2]}/{name}".lstrip("/")
    return name


def _with_attributes(proto: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes in place of references to them."""
    if not any(item.ref_attr_name for item in proto.attribute):
        return proto
    bound = onnx.NodeProto()
    bound.CopyFrom(proto)
    del bound.attribute[:]
    for item in proto.attribute:
        source = given.get(item.ref_attr_name) if item.ref_attr_name else item
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = item.name
    return bound


def _is_custom(node: SourceNode) -> bool:
    from ipu import custom_ops

    return node.domain == GRAPHCORE or (bool(node.domain) and custom_ops.has(node.domain, node.op))


def _pass_through(context: Context, inputs: Iterable[Value]) -> list[bF.Tensor]:
    node, tensors = context.node, [None if value is None else tensor_of(value) for value in inputs]
    with bF.name_scope(context.label):
        try:
            return emit_many(node.op, tensors, context.outputs, node.domain, **node.attrs)
        except UnknownShape:
            raise rules.refusal(node) from None
