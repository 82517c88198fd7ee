"""Which token Whisper may write next, and the likeliest of those."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ipu.models.whisper.config import Tokens


class Found(NamedTuple):
    """What the device gives for one slot."""

    logits: np.ndarray  # of the best few tokens of text
    ids: np.ndarray
    total: float  # the logarithm of the summed weights of all the text
    others: np.ndarray  # the logits from the end token on

    def chance(self, token: int, tokens: Tokens) -> float:
        """The probability of a special token."""
        return np.exp(self.others[token - tokens.eos_token_id] - np.logaddexp.reduce(self.others, initial=self.total))


def next_token(found: Found, written: Sequence[int], tokens: Tokens, timestamps: bool) -> tuple[int, float]:
    """The token, and the logarithm of its probability among those that are allowed."""
    ids = np.concatenate([found.ids, tokens.eos_token_id + np.arange(len(found.others))])
    logits = np.concatenate([found.logits, found.others]).astype(np.float64)
    allowed = ~np.isin(ids, tokens.suppress_tokens + tokens.begin_suppress_tokens * (not written))
    if timestamps:
        allowed &= _in_order(ids, written, tokens)
        is_time = ids >= tokens.first_timestamp
        if _total(logits[allowed & is_time]) > logits[allowed & ~is_time].max(initial=-np.inf):
            allowed &= is_time  # their probability is spread over neighbouring times
    best = np.where(allowed, logits, -np.inf).argmax()
    is_text = ids < tokens.eos_token_id
    total = np.logaddexp(_total(logits[allowed & ~is_text]), found.total if allowed[is_text].any() else -np.inf)
    return int(ids[best]), logits[best] - total


def _total(logits: np.ndarray) -> float:
    return logits.max() + np.log(np.exp(logits - logits.max()).sum()) if len(logits) else -np.inf


def _in_order(ids: np.ndarray, written: Sequence[int], tokens: Tokens) -> np.ndarray:
    """A segment is a time, some text and a later time. The next starts no earlier."""
    first, latest = tokens.first_timestamp, tokens.max_initial_timestamp_index
    if not written:
        return (ids >= first) & (ids <= first + (len(ids) if latest is None else latest))
    usable, time = ids != tokens.no_timestamps_token_id, max(written)
    if written[-1] < first:
        return usable & ((ids < first) | (ids > time))
    if len(written) == 1 or written[-2] >= first:
        return usable & (ids < first)
    return usable & (ids >= tokens.eos_token_id) & ((ids < first) | (ids >= time))
