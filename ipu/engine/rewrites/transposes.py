"""Transposes that need not move any element."""

from __future__ import annotations

from ipu.builder.records.kernels import ORT_DOMAIN, Draft, Kernel
from ipu.engine.rewrites.common import Makers, replace_each


def _transposed(name: str, makers: Makers) -> tuple[str, list[int]]:
    """The tensor that `name` is a transpose of, and the order of its axes; or itself and none."""
    maker = makers.get(name)
    return (maker.inputs[0], list(maker.attrs["perm"])) if maker and maker.op == "Transpose" else (name, [])


def absorb_transposes(draft: Draft) -> None:
    """Two in a row are one, and a product of matrices reads either of them by columns."""

    def rule(kernel: Kernel, makers: Makers) -> Kernel | None:
        if kernel.op == "Transpose":
            source, first = _transposed(kernel.inputs[0], makers)
            if not first:
                return None
            order = [first[axis] for axis in kernel.attrs["perm"]]
            if order == sorted(order):
                return kernel._replace(op="Identity", inputs=[source], attrs={})
            return kernel._replace(inputs=[source], attrs={"perm": order})
        if kernel.op != "MatMul" or not all(len(draft.shapes.get(name, ())) > 1 for name in kernel.inputs):
            return None  # FusedMatMul gets a vector beside a transposed matrix wrong
        inputs, attrs = list(kernel.inputs), {}
        for index, flag in enumerate(("transA", "transB")):
            source, order = _transposed(inputs[index], makers)
            if order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]:
                inputs[index], attrs[flag] = source, 1
        return kernel._replace(op="FusedMatMul", domain=ORT_DOMAIN, inputs=inputs, attrs=attrs) if attrs else None

    replace_each(draft, rule)
