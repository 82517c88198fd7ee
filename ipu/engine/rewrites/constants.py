"""Computing once what depends on constants alone."""

from __future__ import annotations

from ipu.builder.records.kernels import Draft
from ipu.engine.guards import add_carefully
from ipu.engine.onnx_runtime import run_once
from ipu.ir.weights import InMemory


def fold_constants(draft: Draft) -> None:
    """With the kernels that would have computed it in each run. A check of constants still fires only in a run."""
    known, rest, kernels = {"", *draft.constants}, [], draft.kernels
    draft.kernels = []
    for kernel in kernels:
        if known.issuperset(kernel.inputs):
            add_carefully(draft, kernel)
            known.update(kernel.outputs)
        else:
            rest.append(kernel)
    fixed, draft.kernels = draft.copy(), rest
    needed = {*draft.results, *(name for kernel in rest for name in kernel.inputs)}
    fixed.outputs, fixed.checks = [name for k in fixed.kernels for name in k.outputs if name in needed], []
    if fixed.outputs:
        fixed.prune()
        draft.constants.update(zip(fixed.outputs, map(InMemory, run_once(fixed, fixed.outputs, {}))))
