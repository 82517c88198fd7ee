"""Convolutions on images whose channels lie in blocks as wide as a vector register, which is ONNX Runtime's NCHWc.

An image stays so through the pools and elementwise ops after it. Its last block may hold channels to spare.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ipu.builder.records.kernels import Draft, Kernel
from ipu.engine.errors import NotSimulated
from ipu.engine.onnx_runtime import run_once
from ipu.engine.rewrites.common import Computed, count_uses, number
from ipu.engine.rewrites.convolutions import bias_of, has_constant_weights
from ipu.ir.weights import InMemory, Weight

_DOMAIN = "com.microsoft.nchwc"
_REORDERED = 4  # ReorderInput takes channels in multiples of this
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
_ELEMENTWISE = "Add Clip FastGelu Gelu HardSigmoid LeakyRelu Mul QuickGelu Relu Sub Tanh".split()


def _in_blocks(weight: Weight, block: int, inputs_too: bool) -> Weight:
    """[O, I, H, W] laid out as [O / block, I / block, H, W, block of I, block of O], or with I left whole."""
    inner = block if inputs_too else 1
    spare = [(0, -weight.shape[0] % block), (0, -weight.shape[1] % inner), (0, 0), (0, 0)]
    shape = tuple(size + after for size, (_, after) in zip(weight.shape, spare))

    def compute() -> np.ndarray:
        whole = weight.read() if shape == weight.shape else np.pad(weight.read(), spare)
        return whole.reshape(shape[0] // block, block, shape[1] // inner, inner, -1).transpose(0, 2, 4, 3, 1)

    return Computed(shape, compute)


class _Blocking:
    """Adds a blocked twin of each kernel that can have one, and a kernel that gives its result back as it was."""

    def __init__(self, draft: Draft, block: int) -> None:
        self.draft, self.block, self.uses = draft, block, count_uses(draft)
        self.twins: dict[str, Kernel] = {}  # by the tensor whose blocked form each makes
        self.channels: dict[str, int] = {}
        self.reordered: dict[str, str] = {}

    def run(self) -> None:
        draft = self.draft
        kernels, draft.kernels = draft.kernels, []
        for kernel in kernels:
            draft.source, y = kernel.source, kernel.outputs[0]
            twin = self._conv(kernel) if has_constant_weights(draft, kernel) else self._follower(kernel)
            if twin is None:
                draft.kernels.append(kernel)
                continue
            self.twins[y] = twin = twin._replace(outputs=[draft.fresh()])
            self.channels[y] = draft.shapes[y][1]
            draft.kernels += twin, Kernel("ReorderOutput", twin.outputs, [y], {"channels": self.channels[y]}, _DOMAIN)

    def _blocked(self, x: str) -> str:
        return self.twins[x].outputs[0] if x in self.twins else x

    def _reorder(self, x: str) -> str:
        if x not in self.reordered:
            self.reordered[x] = self.draft("ReorderInput", x, domain=_DOMAIN)
        return self.reordered[x]

    def _conv(self, kernel: Kernel) -> Kernel | None:
        draft, block, x = self.draft, self.block, kernel.inputs[0]
        weight, groups = draft.constants[kernel.inputs[1]], kernel.attrs.get("group", 1)
        if weight.ndim != 4 or 0 in draft.shapes.get(kernel.outputs[0], [0]):
            return None
        outputs, inputs = weight.shape[:2]
        depthwise, narrow = inputs == 1 < groups == outputs, groups == 1 and inputs < block
        if groups > 1 and not depthwise and (inputs % block or outputs // groups % block):
            return None
        if not narrow:  # which reads the image as it is
            if inputs * groups % _REORDERED:
                return None
            # Spare channels hold NaN beside an infinite pixel, and weights of zero would not keep that out of a sum.
            x = self._blocked(x) if x in self.twins and (depthwise or not inputs % block) else self._reorder(x)
        weight = _in_blocks(weight, block, not (depthwise or narrow))
        bias = InMemory(np.pad(bias_of(draft, kernel), (0, len(weight) - outputs)))
        attrs = {**kernel.attrs, "group": len(weight) if depthwise else groups}
        return kernel._replace(domain=_DOMAIN, inputs=[x, draft.constant(weight), draft.constant(bias)], attrs=attrs)

    def _follower(self, kernel: Kernel) -> Kernel | None:
        images = [x for x in kernel.inputs if x in self.twins]
        shape = self.draft.shapes.get(kernel.outputs[0])
        if not images or shape is None or kernel.outputs[1:]:
            return None
        twin = kernel._replace(inputs=[self._blocked(x) for x in kernel.inputs])
        if kernel.op in _POOLS:
            return twin._replace(domain=_DOMAIN)
        if kernel.op == "Concat" and kernel.attrs["axis"] % 4 == 1 and len(images) == len(kernel.inputs):
            return None if any(self.channels[x] % self.block for x in images) else twin
        if kernel.op not in _ELEMENTWISE or any(self.draft.shapes[x] != shape for x in images):
            return None
        if any(x not in images and number(self.draft, x) is None for x in kernel.inputs):
            return None
        return self._fused(kernel, images) or twin

    def _fused(self, kernel: Kernel, images: list[str]) -> Kernel | None:
        """A convolution can add another image to its result, and then apply an activation."""
        for x in images:
            conv = self.twins[x]
            if conv.op != "Conv" or self.uses[x] > 1 or "activation" in conv.attrs:
                continue
            if kernel.op == "Add" and len(images) == 2 and len(conv.inputs) == 3:
                return conv._replace(inputs=[*conv.inputs, self._blocked(images[images[0] == x])])
            if kernel.op in ("Relu", "Clip"):
                bounds: dict[str, Any] = {"activation_params": [number(self.draft, y) for y in kernel.inputs[1:]]}
                return conv._replace(
                    attrs={**conv.attrs, "activation": kernel.op, **(bounds if kernel.op == "Clip" else {})}
                )
        return None


def _trial(block: int) -> list[np.ndarray]:
    """Each kind of convolution on small whole numbers, in blocks and as it is."""
    draft, rng, x = Draft(), np.random.default_rng(0), "x"
    for inputs, groups, size in ((3, 1, 3), (2 * block, 1, 3), (1, 2 * block, 3), (2 * block, 1, 1)):
        weight = rng.integers(-1, 2, (2 * block, inputs, size, size)).astype(np.float32)
        x = draft("Conv", x, weight, group=groups, pads=[size // 2] * 4)
        draft.shapes[x] = (1, 2 * block, 3, 3)
    blocked, feeds = draft.copy(), {"x": rng.integers(-1, 2, (1, 3, 3, 3)).astype(np.float32)}
    blocked.outputs = [x]
    _Blocking(blocked, block).run()
    blocked.prune()
    return [run_once(each, [x], feeds)[0] for each in (blocked, draft)]


@lru_cache(maxsize=None)
def block_size() -> int:
    """0 if this processor or this ONNX Runtime has no such kernels. Their layout is not public, so it is tried."""
    draft = Draft()
    try:
        padded = draft("ReorderInput", "x", domain=_DOMAIN)
        block = run_once(draft, [padded], {"x": np.zeros((1, _REORDERED, 1, 1), np.float32)})[0].shape[1]
        blocked, plain = _trial(block)
        return block if np.array_equal(blocked, plain) else 0
    except NotSimulated:
        return 0


def block_channels(draft: Draft) -> None:
    if any(has_constant_weights(draft, kernel) for kernel in draft.kernels) and block_size():
        _Blocking(draft, block_size()).run()
