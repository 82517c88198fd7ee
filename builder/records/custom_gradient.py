"""The gradient of a custom op, from the gradient ops that its C++ names."""

from __future__ import annotations

from typing import Sequence

from ipu.builder.autodiff.walk import no_gradient, no_rule
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, emit_many
from ipu.errors import CompileError
from ipu.ir.graph import Node


def gradient(node: Node, dys: Sequence[Tensor | None], ys: Sequence[Tensor], *xs: Tensor) -> list[Tensor | None]:
    from ipu.custom_ops import host_op, library

    if not library.has(node.domain, node.op) or library.needs_sdk(node.domain, node.op):
        raise no_rule(node)
    specs = [x.info for x in xs]
    try:
        gradient_ops = host_op.Instance(node.domain, node.op, node.own_attrs, specs).gradient_ops()
    except CompileError as error:
        raise no_gradient(node, "it", f"{error} Write its gradient op, or detach its inputs or its outputs") from None
    found: list[Tensor | None] = [None] * len(xs)
    sources: list[Sequence[Tensor | None]] = [xs, ys, dys]
    for which, (reads, gives) in enumerate(gradient_ops):
        name = f"{node.op}Grad"
        try:
            given = {index: sources[kind][position] for index, (kind, position) in reads.items()}
            targets = {index: xs[position] for index, position in gives.items()}
        except IndexError:
            raise CompileError(
                f"{node}: a gradient op names an input or an output that it lacks. It has {len(xs)} and {len(ys)}; "
                "check numOutputs, gradInputInfo() and gradOutToNonGradIn()."
            ) from None
        # As in PopART, the gradient of an output that does not reach the loss is left unconnected.
        inputs = {index: tensor for index, tensor in given.items() if tensor is not None}
        wanted = [index for index, (kind, _) in reads.items() if sources[kind] is dys]
        if wanted and inputs.keys().isdisjoint(wanted):
            continue
        attrs = {**node.own_attrs, **host_op.gradient_attributes(node.op, specs, which, list(inputs))}
        indices = host_op.Instance(node.domain, name, attrs, [x.info for x in inputs.values()]).output_indices
        results = dict(zip(indices, emit_many(name, list(inputs.values()), len(indices), node.domain, **attrs)))
        for index, x in targets.items():
            dx, earlier = results.get(index), found[gives[index]]
            if dx is None or (dx.size, dx.dtype) != (x.size, x.dtype):
                raise CompileError(
                    f"{node}: output {index} of its gradient op is {'missing' if dx is None else dx.info}, "
                    f"but input {gives[index]}, whose gradient it is, is {x.info}. Check the gradient op's setup()."
                )
            found[gives[index]] = reshape(dx, x.shape) if earlier is None else earlier + reshape(dx, x.shape)
    return found
