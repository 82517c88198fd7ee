"""Attention with grouped queries. Keys and values are [heads, texts, tokens, depth]."""

from __future__ import annotations

from typing import Any, Sequence

from ipu import builder as bF
from ipu.builder.ops.nn import MASKED_SCORE
from ipu.builder.tensor import as_tensor
from ipu.ir.dtypes import FLOAT16

Pair = Sequence[bF.Tensor]  # keys and values
_QUERY_BLOCK = 256  # without a cache, queries go in blocks, which bounds the scores and skips most that are masked


def by_head(x: bF.Tensor, texts: int, heads: int) -> bF.Tensor:
    """From [texts * tokens, heads * group, depth] to [heads, texts, tokens * group, depth]."""
    depth = x.shape[-1]
    return x.reshape(len(x), heads, -1).swapaxes(0, 1).reshape(heads, texts, -1, depth)


def by_token(x: bF.Tensor, rows: int) -> bF.Tensor:
    """Back again, to [texts * tokens, channels]."""
    return x.reshape(len(x), rows, -1).swapaxes(0, 1).reshape(rows, -1)


def bias_of(visible: bF.Tensor, dtype: Any) -> bF.Tensor:
    """What to add to the scores, from bool [texts, tokens, keys]. Some models' own scores pass 30,000."""
    return bF.where(visible, as_tensor(0, dtype), MASKED_SCORE if dtype == FLOAT16 else -1e30)[:, :, None]


def capped(x: bF.Tensor, cap: float | None) -> bF.Tensor:
    return bF.tanh(x / cap) * cap if cap else x


def attend(query: bF.Tensor, pairs: Sequence[Pair], bias: bF.Tensor | None, cap: float | None = None) -> bF.Tensor:
    """Over the keys of all `pairs` as if they were joined, which would copy them. `query` is scaled already."""
    scores = capped(bF.concat([query @ keys.swapaxes(-1, -2) for keys, _ in pairs], -1), cap)
    if bias is not None:
        scores = (scores.reshape(len(scores), *bias.shape[:2], -1, bias.shape[3]) + bias).reshape(scores.shape)
    shares = bF.split(bF.softmax(scores), [x.shape[2] for x, _ in pairs], axis=-1)
    first, *rest = (share @ values for share, (_, values) in zip(shares, pairs))
    return sum(rest, first)


def attend_in_blocks(query: bF.Tensor, pair: Pair, causal: bF.Tensor | None, cap: float | None = None) -> bF.Tensor:
    """Among the tokens of whole texts. `causal` is a bias that hides at least all that follows a token."""
    tokens, blocks = pair[0].shape[2], []
    group = query.shape[2] // tokens
    for start in range(0, tokens, _QUERY_BLOCK):
        asking = slice(start * group, (start + _QUERY_BLOCK) * group)
        seen = slice(None if causal is None else start + _QUERY_BLOCK)
        bias = None if causal is None else causal[:, start : start + _QUERY_BLOCK, :, seen]
        blocks.append(attend(query[:, :, asking], [[x[:, :, seen] for x in pair]], bias, cap))
    return bF.concat(blocks, 2)
