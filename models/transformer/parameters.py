"""A transformer's weights as variables, in one precision and shared among replicas, and the layers that read them.

What passes from layer to layer is float32 in every precision, since it outgrows float16 in most language models.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.errors import CompileError, DataError
from ipu.ir.dtypes import FLOAT16, FLOAT32, Info
from ipu.ir.weights import Absent, InMemory, Weight, as_weight
from ipu.models.transformer.stored import Picked, Scales, Steps

PRECISIONS = {"float32": FLOAT32, "float16": FLOAT16, "int8": FLOAT16}  # to the type that products are in
_TANH_GELU = functools.partial(bF.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[bF.Tensor], bF.Tensor]] = {
    **dict.fromkeys(("silu", "swish"), bF.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), _TANH_GELU),
    "gelu": bF.gelu,
    "relu": bF.relu,
}
_FUSED = re.compile(r"(.*):(\d)/(\d)(\.\w+)")  # as in "c_attn:1/3.weight", the second third of that tensor's outputs
_BUFFERS = re.compile(r".*(\.inv_freq|\.attn\.bias|\.masked_bias)")


class Matrix(NamedTuple):
    """[outputs, inputs]. With scales, its values are int8, and it may have a factor for each column too."""

    values: bF.Tensor
    scales: bF.Tensor | None = None
    columns: bF.Tensor | None = None

    def times(self, x: bF.Tensor) -> bF.Tensor:
        """For `x` [rows, inputs]. The scales come first, since a sum over unscaled steps would overflow float16."""
        whole = self.values if self.scales is None else bF.cast(self.values, FLOAT16) * self.scales
        x = x if self.columns is None else bF.cast(x, FLOAT32) * self.columns
        return emit("Gemm", bF.cast(x, whole.dtype), whole, transB=1)

    def rows(self, ids: bF.Tensor) -> bF.Tensor:
        found = bF.cast(bF.embedding(self.values, ids), FLOAT32)
        found = found if self.scales is None else found * bF.cast(bF.embedding(self.scales, ids), FLOAT32)
        return found if self.columns is None else found * self.columns


class Parameters:
    """Each variable is added to the open graph when it is first used.

    Args:
        weights: by name. With None the variables have no values, which is enough to plan.
        landmark: a tensor's name. What stands before it in the file stands before the others too.
    """

    def __init__(self, weights: Mapping[str, Any] | None, precision: str, replicas: int, landmark: str) -> None:
        if precision not in PRECISIONS:
            raise CompileError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")
        self.dtype, self.replicas = PRECISIONS[precision], replicas
        self._weights, self.quantises = weights, precision == "int8"
        self._prefix = (self.find(landmark) or f"/model.{landmark}")[1 : -len(landmark)]
        self._source = getattr(weights, "source", "the weights")
        self._made: dict[str, Any] = {}
        self._read: set[str] = set()

    def find(self, name: str) -> str | None:
        """What `stored` calls the file's tensor whose name ends so, if there is one."""
        found = (f"/{each}" for each in self._weights or () if f".{each}".endswith(f".{name}"))
        return min(found, key=len, default=None)

    def stored(self, name: str, shape: Sequence[int]) -> Weight:
        """A tensor of the file, which must have this shape. A name that starts with "/" has no prefix."""
        if fused := _FUSED.fullmatch(name):
            whole = self.stored(fused[1] + fused[4], (*shape[:-1], shape[-1] * int(fused[3])))
            return whole[
                (*[slice(None)] * (len(shape) - 1), slice(int(fused[2]) * shape[-1], (int(fused[2]) + 1) * shape[-1]))
            ]
        name = name[1:] if name.startswith("/") else self._prefix + name
        if self._weights is None:
            return Absent(Info(tuple(shape), FLOAT32), name)
        weight = self._weights[name]
        if tuple(weight.shape) != tuple(shape) or weight.dtype.kind != "f":
            raise DataError(
                f"{self._source} holds {name!r} as {weight.dtype}{list(weight.shape)}, and config.json calls for "
                f"floats {list(shape)}. Are they of one model, and is it unquantised?"
            )
        self._read.add(name)
        return weight if isinstance(weight, Weight) else InMemory(weight)

    def refuse_unread(self, scope: str) -> None:
        """A tensor under `scope` that the network did not ask for belongs to some other network."""
        for name in self._weights or ():
            if name.startswith(self._prefix + scope) and name not in self._read and not _BUFFERS.fullmatch(name):
                raise DataError(
                    f"{self._source} has the tensor {name!r}, for which config.json describes no place, so the result "
                    "would be another model's. Are they of one model?"
                )

    def _variable(self, name: str, weight: Weight, share: np.ndarray | None = None, axis: int = 0) -> bF.Tensor:
        name = name.lstrip("/").replace(":", ".")
        if share is None or self.replicas == 1:
            return bF.variable(weight, name)
        return bF.per_replica([Picked(weight, axis, places) for places in share], name=name)

    def array(
        self, name: str, shape: Sequence[int], dtype: Any = FLOAT32, share: np.ndarray | None = None
    ) -> bF.Tensor:
        if name not in self._made:
            weight = as_weight(self.stored(name, shape), dtype, f"the weight {name!r}")
            self._made[name] = self._variable(name, weight, share)
        return self._made[name]

    def matrix(self, name: str, weight: Weight, share: np.ndarray | None = None, axis: int = 0) -> Matrix:
        if name in self._made:
            return self._made[name]
        if self.quantises:
            scales = Scales(weight, name)
            values = self._variable(name, Steps(scales), share, axis)
            self._made[name] = Matrix(values, self._variable(f"{name}.scales", scales, None if axis else share))
        else:
            weight = as_weight(weight, self.dtype, f"the weight {name!r}")
            self._made[name] = Matrix(self._variable(name, weight, share, axis))
        return self._made[name]

    def _layer(self, name: str, outputs: int, inputs: int, transposed: bool) -> Weight:
        if transposed:
            return self.stored(f"{name}.weight", (inputs, outputs)).transpose()
        return self.stored(f"{name}.weight", (outputs, inputs))

    def spread(self, name: str, x: bF.Tensor, share: np.ndarray, bias: bool, transposed: bool = False) -> bF.Tensor:
        """A linear layer of which each replica computes its share of the outputs."""
        outputs = int(share.max()) + 1
        y = self.matrix(f"{name}.weight", self._layer(name, outputs, x.shape[1], transposed), share).times(x)
        return y + self.array(f"{name}.bias", [outputs], self.dtype, share) if bias else y

    def join(
        self, name: str, x: bF.Tensor, share: np.ndarray, outputs: int, bias: bool, transposed: bool = False
    ) -> bF.Tensor:
        """A linear layer of whose inputs each replica has its share. All get the whole result, in float32."""
        weight = self._layer(name, outputs, int(share.max()) + 1, transposed)
        y = self.summed(bF.cast(self.matrix(f"{name}.weight", weight, share, axis=1).times(x), FLOAT32))
        return y + self.array(f"{name}.bias", [outputs]) if bias else y

    def summed(self, x: bF.Tensor) -> bF.Tensor:
        return x if self.replicas == 1 else bF.all_reduce(x)

    def norm(self, name: str, x: bF.Tensor, kind: str, epsilon: float) -> bF.Tensor:
        """Over the last axis, computed in float32 and given in the type of `x`."""
        scale, wide = self.array(f"{name}.weight", x.shape[-1:]), bF.cast(x, FLOAT32)
        if kind == "layer":
            return bF.cast(
                bF.layer_norm(wide, scale, self.array(f"{name}.bias", x.shape[-1:]), epsilon=epsilon), x.dtype
            )
        return bF.cast(bF.rms_norm(wide, scale + 1 if kind == "rms+1" else scale, epsilon=epsilon), x.dtype)
