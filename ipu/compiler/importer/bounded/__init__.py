"""Shapes that depend on the data, as tensors of a fixed shape with a length beside them. See docs/models/bounded.md.
The walk offers each node to `lower` first. Importing this package fills the table of rules.

Element-wise ops, gathers, scatters, Concat, Split, Slice, Reshape, Pad, Tile, Expand, Shape, reductions, Softmax,
CumSum, TopK, matrix products, RoiAlign, NonMaxSuppression, If and Loop carry a length on any axis. Convolutions, pools
and norms carry it on the batch.

A slice or a TopK of the first k after a selection stops looking there, and a TopK of a masked tensor never makes the
selection. In an NMS of `boxes + classes[:, None] * (boxes.max() + 1)`, as in torchvision, the offsets become the op's
classes, so the coordinates keep their low bits. A coordinate below -1 may let classes meet, and such a run uses the
offsets as the model does.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, Sequence

from ipu import builder as bF
from ipu.compiler.importer.bounded import arithmetic, control, detection, indexing, layout, rowwise  # noqa: F401
from ipu.compiler.importer.bounded.bounds import Bounds
from ipu.compiler.importer.bounded.padded import Padded, Sizes, as_padded, is_open, settled
from ipu.compiler.importer.bounded.registry import CARRIERS, Carrier, Dims, Step, unsupported
from ipu.compiler.importer.bounded.sizes import Size
from ipu.compiler.importer.registry import argument, kind_of, rule_for
from ipu.compiler.importer.scope import Context
from ipu.compiler.importer.values import Known

__all__ = ["CARRIERS", "Bounds", "Padded", "Sizes", "lower"]

Ordinary = Callable[[list], Sequence[Any]]
# Ops that hand their inputs on without looking at them.
_HANDING_ON = (
    "Identity SequenceConstruct SequenceAt SequenceLength SequenceInsert SequenceErase Optional OptionalGetElement "
    "OptionalHasElement ai.graphcore.Call"
).split()


def lower(context: Context, inputs: list[Any], ordinary: Ordinary, aliases: Sequence[str]) -> Sequence[Any]:
    """A node's results. `ordinary` lowers it for fixed shapes, and `aliases` are other names for it in `bounds`."""
    bounds, node = context.scope.ledger.bounds, context.node
    results = list(_results(context, inputs, ordinary))
    for index, result in enumerate(results):
        if isinstance(result, Padded):
            result = next((x for x in inputs if _is_same(x, result)), result)
            if result.open_axes and (bound := bounds.named(context, aliases)):
                dims = tuple(bounds.limited(context, dim, bound) for dim in result.dims)
                result = result if dims == result.dims else Padded(result.tensor, dims)
        results[index] = result = settled(result)
        if not any(result is x for x in inputs):
            bounds.origins.record(result, node, inputs)
    return results


def _is_same(x: Any, result: Padded) -> bool:
    return isinstance(x, Padded) and x.tensor.ir is result.tensor.ir and x.dims == result.dims


def _results(context: Context, inputs: list[Any], ordinary: Ordinary) -> Sequence[Any]:
    node = context.node
    name = f"{node.domain}.{node.op}".lstrip(".")
    carrier = CARRIERS.get(name)
    if name in _HANDING_ON or not (is_open(inputs) or (carrier and _makes_a_size(carrier, name, inputs))):
        return ordinary(inputs)
    if any(isinstance(x, Sizes) for x in inputs) and (computed := arithmetic.compute(node, inputs, context.opset)):
        return computed
    step = Step(context, inputs, context.scope.ledger.bounds, ordinary)
    if carrier is None:
        if rule_for(name, context.opset) is None and not node.domain:
            return ordinary(inputs)  # through its definition in other ops, if it has one
        if any(is_open(x) and not isinstance(x, Sizes) for x in inputs):
            raise unsupported()
        return step.plain_all()
    # The nodes of a subgraph carry its owner's label already.
    with nullcontext() if name in ("If", "Loop") else bF.name_scope(context.label):
        results = _apply(carrier, step)
    if not carrier.frugal:
        kept = {dim for x in results if isinstance(x, Padded) for dim in x.dims}
        for dim in (dim for x in inputs if isinstance(x, Padded) for dim in x.dims):
            if isinstance(dim, Size) and dim not in kept:
                dim.need()
    return results


def _makes_a_size(carrier: Carrier, name: str, inputs: Sequence[Any]) -> bool:
    if carrier.always:
        return name in ("If", "Loop", "NonMaxSuppression") or not all(isinstance(x, Known) for x in inputs)
    return any(kind_of(p) == Dims and isinstance(x, bF.Tensor) for p, x in zip(carrier.rule.inputs[1:], inputs))


def _apply(carrier: Carrier, step: Step) -> Sequence[Any]:
    context, (_, *parameters) = step.context, carrier.rule.inputs
    args: list[Any] = []
    for index, value in enumerate(step.inputs):
        parameter = parameters[min(index, len(parameters) - 1)]
        kind = None if value is None else kind_of(parameter)
        if kind is Padded:
            args.append(as_padded(value))
        elif kind == Dims:
            args.append(arithmetic.dims_of(step.origins, value, context.label, context.opset))
        else:
            args.append(
                argument(parameter, value.tensor() if kind is bF.Tensor and isinstance(value, Sizes) else value)
            )
    named = {name: value for name, value in context.node.attrs.items() if name in carrier.rule.parameters}
    results = carrier.rule.function(step, *args, **named)
    return results if isinstance(results, tuple) else [results]
