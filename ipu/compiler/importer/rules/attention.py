"""Attention and rotary embeddings. They have rules of their own because a pod's onnx predates both."""

import functools
import math
from typing import List, Optional, Tuple, Union

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.registry import choose, lowering
from ipu.compiler.importer.values import plain_dtype


def _split_heads(x: Tensor, heads: Optional[int]) -> Tensor:
    """[B, S, H * D] to [B, H, S, D]."""
    if x.ndim == 4:
        return x
    if not heads:
        raise ValueError("inputs of 3 dimensions need the number of heads")
    return x.reshape([*x.shape[:2], heads, -1]).transpose(0, 2, 1, 3)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x
    batch, groups, *rest = x.shape
    return bF.broadcast_to(x[:, :, None], [batch, groups, heads // groups, *rest]).reshape([batch, heads, *rest])


def _bias(scores: Tensor, mask: Optional[Tensor], visible: List[Tensor]) -> Optional[Tensor]:
    """What is added to the scores: the float mask, with -inf wherever a query may not look."""
    bias = None
    if mask is not None:
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, scores.shape[-1] - mask.shape[-1])]
        if mask.dtype == bool:
            visible = [*visible, bF.pad(mask, missing)]
        else:
            bias = bF.pad(bF.cast(mask, scores.dtype), missing, -math.inf)
    if not visible:
        return bias
    allowed = functools.reduce(bF.logical_and, visible)
    return bF.where(allowed, bF.constant(0, scores.dtype) if bias is None else bias, -math.inf)


@lowering("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional[Tensor] = None,
    past_key: Optional[Tensor] = None,
    past_value: Optional[Tensor] = None,
    lengths: Optional[Tensor] = None,
    *,
    is_causal: int = 0,
    q_num_heads: Optional[int] = None,
    kv_num_heads: Optional[int] = None,
    scale: Optional[float] = None,
    softcap: float = 0.0,
    softmax_precision: Optional[int] = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Tuple[Tensor, ...]:
    q, k, v = _split_heads(query, q_num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    _, heads, count, depth = q.shape
    offset: Union[Tensor, int] = 0  # the position of the first query among the keys
    if past_key is not None and past_value is not None:
        k, v, offset = bF.concat([past_key, k], 2), bF.concat([past_value, v], 2), past_key.shape[2]
    keys, visible = bF.arange(k.shape[2]), []
    if lengths is not None:
        lengths = lengths.reshape([-1, 1, 1, 1])
        offset, visible = lengths - count, [keys < lengths]
    ahead = keys - (np.arange(count)[:, None] + offset)
    if is_causal or right_window_size >= 0:
        visible.append(ahead < (1 if is_causal else right_window_size + 1))
    if left_window_size >= 0:
        visible.append(ahead > -left_window_size - 1)

    raw = (q * (depth**-0.5 if scale is None else scale)) @ bF.swapaxes(_repeat_heads(k, heads), 2, 3)
    capped = bF.tanh(raw / softcap) * softcap if softcap > 0 else raw
    bias = _bias(capped, mask, visible)
    scores = capped if bias is None else capped + bias
    dtype = scores.dtype if softmax_precision is None else plain_dtype(softmax_precision)
    if bias is None or (mask is None and lengths is None and left_window_size < 0):
        weights = bF.softmax(bF.cast(scores, dtype))
    else:  # a query that sees no key gives zeros, where softmax would give NaN
        blind = bF.max(bias, -1, keepdims=True) == -math.inf
        weights = bF.where(blind, 0, bF.softmax(bF.cast(bF.where(blind, 0, scores), dtype)))
    weights = bF.cast(weights, q.dtype)
    y = bF.cast(bF.cast(weights, v.dtype) @ _repeat_heads(v, heads), q.dtype)
    shown = choose("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate((raw, capped, scores, weights))))
    return y if query.ndim == 4 else y.transpose(0, 2, 1, 3).flatten(2), k, v, shown


@lowering("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Optional[Tensor] = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else x.reshape([*x.shape[:2], num_heads, -1])
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = (
        bF.unsqueeze(table if positions is None else bF.gather(table, positions), 1 if x.ndim == 4 else 2)
        for table in (cos, sin)
    )
    turning = heads[..., :width]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else bF.split(turning, 2, -1)
    parts = [a * cos - b * sin, a * sin + b * cos]
    turned = bF.stack(parts, -1).flatten(-2) if interleaved else bF.concat(parts, -1)
    return bF.concat([turned, heads[..., width:]], -1).reshape(x.shape)
