"""The two forms of a guarded kernel: itself beside a measure of its inputs, or its careful stand-in."""

from __future__ import annotations

from typing import Any, Container, NamedTuple

from ipu.builder.records.kernels import Draft, Kernel, Operand


class Measure(NamedTuple):
    """A sum of squares that must stay below `limit`, or else the kernel that makes `guarded` must be careful."""

    name: str
    limit: float
    guarded: str


def add_carefully(draft: Draft, kernel: Kernel) -> None:
    """Add what computes the kernel's outputs, whatever its inputs hold."""
    if kernel.guard is None:
        draft.kernels.append(kernel)
        return

    def same(*inputs: Operand) -> Any:
        results = draft.many(kernel.op, inputs, len(kernel.outputs), kernel.domain, **kernel.attrs)
        return results if results[1:] else results[0]

    draft.source, first = kernel.source, len(draft.kernels)
    results = kernel.guard.careful(draft, same, *kernel.inputs)
    names = dict(zip([results] if isinstance(results, str) else results, kernel.outputs))
    draft.kernels[first:] = [
        k._replace(inputs=[names.get(x, x) for x in k.inputs], outputs=[names.get(y, y) for y in k.outputs])
        for k in draft.kernels[first:]
    ]


def with_guards(draft: Draft, careful: Container[str]) -> tuple[Draft, list[Measure]]:
    """A copy in which the kernels that make the tensors in `careful` are so, and other guarded ones are measured."""
    kernels, draft, measures = draft.kernels, draft.copy(), []
    draft.kernels = []
    for kernel in kernels:
        if kernel.guard is None or kernel.outputs[0] in careful:
            add_carefully(draft, kernel)
            continue
        draft.kernels.append(kernel)
        for index in kernel.guard.reads:
            total = draft("ReduceSumSquare", kernel.inputs[index], keepdims=0)
            measures.append(Measure(total, kernel.guard.limit, kernel.outputs[0]))
    return draft, measures
