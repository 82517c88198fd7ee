"""A constant factor or shift for each channel, such as a batch norm's, as part of the convolution before it."""

from __future__ import annotations

import numpy as np

from ipu.builder.records.kernels import Draft, Kernel
from ipu.engine.rewrites.common import Computed, Makers, count_uses, replace_each
from ipu.ir.weights import InMemory, Weight


def has_constant_weights(draft: Draft, kernel: Kernel) -> bool:
    return kernel.op == "Conv" and all(name in draft.constants for name in kernel.inputs[1:])


def bias_of(draft: Draft, conv: Kernel) -> np.ndarray:
    weight, *bias = (draft.constants[name] for name in conv.inputs[1:])
    return bias[0].read() if bias else np.zeros(len(weight), np.float32)


def _for_each_channel(constant: Weight, weight: Weight) -> np.ndarray | None:
    """As a vector, if it is finite and varies only with the channels of the convolution's result."""
    shape = (1,) * (weight.ndim - constant.ndim) + constant.shape
    if len(shape) > weight.ndim or constant.size != shape[1] or shape[1] not in (1, len(weight)):
        return None
    values = np.broadcast_to(constant.read().reshape(-1), len(weight))
    return values if np.isfinite(values).all() else None


def _scaled(weight: Weight, factors: np.ndarray) -> Weight:
    return Computed(weight.shape, lambda: weight.read() * factors.reshape([-1] + [1] * (weight.ndim - 1)))


def fold_into_convolutions(draft: Draft) -> None:
    uses = count_uses(draft)

    def rule(kernel: Kernel, makers: Makers) -> Kernel | None:
        for y, other in (kernel.inputs, kernel.inputs[::-1]) if kernel.op in ("Mul", "Add") else ():
            conv = makers.get(y)
            if not (conv and uses[y] == 1 and other in draft.constants and has_constant_weights(draft, conv)):
                continue
            weight, bias = draft.constants[conv.inputs[1]], bias_of(draft, conv)
            values = _for_each_channel(draft.constants[other], weight)
            if values is not None:
                weight, bias = (
                    (_scaled(weight, values), bias * values) if kernel.op == "Mul" else (weight, bias + values)
                )
                inputs = [conv.inputs[0], draft.constant(weight), draft.constant(InMemory(bias))]
                return conv._replace(inputs=inputs, outputs=kernel.outputs)
        return None

    replace_each(draft, rule)
