"""Rotary positions (Su et al., 2021), and the scalings that stretch them over longer texts."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from ipu import builder as bF
from ipu.errors import DataError
from ipu.models.transformer.fields import Fields, Positive, Size, checked, refusal


class Rotary(Fields):
    """The fields have the names of config.json's. They are evaluated by pydantic, so their types are Python 3.8's."""

    rope_type: str
    rope_theta: Positive
    depth: int
    context: int
    original_max_position_embeddings: Size
    factor: Optional[Positive] = None
    attention_factor: Optional[Positive] = None
    low_freq_factor: Optional[Positive] = None
    high_freq_factor: Optional[Positive] = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: Tuple[Positive, ...] = ()
    long_factor: Tuple[Positive, ...] = ()

    @property
    def stretch(self) -> float:
        return self.factor or self.context / self.original_max_position_embeddings

    @property
    def reach(self) -> int:
        """How many positions it is meant for. Configs differ on whether their context includes the scaling."""
        stretches = self.rope_type not in ("default", "llama3")
        return max(self.context, int(self.original_max_position_embeddings * self.stretch) * stretches)

    @property
    def steady(self) -> float:
        """Up to which length of text the frequencies stay the same."""
        limits = {"dynamic": self.context, "longrope": self.original_max_position_embeddings}
        return limits.get(self.rope_type, math.inf)

    def frequencies(self, length: int) -> np.ndarray:
        """Radians for each position, in a text of `length` tokens."""
        return _SCALINGS[self.rope_type].frequencies(self, length).astype(np.float32)

    @property
    def amplitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor or self.stretch <= 1:
            return self.attention_factor or 1.0
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(self.stretch, self.original_max_position_embeddings))
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return (1 + above * math.log(self.stretch) / 10) / (1 + below * math.log(self.stretch) / 10)


def _plain(r: Rotary, base: float | None = None) -> np.ndarray:
    """Rounded as in training, since a position multiplies the error."""
    exponents = np.arange(0, r.depth, 2, dtype=np.float32) / np.float32(r.depth)
    return 1 / ((base or r.rope_theta) ** exponents.astype(np.float64)).astype(np.float32)


def _blended(r: Rotary, slowed: np.ndarray) -> np.ndarray:
    """`slowed` goes from 0 for a frequency that is kept to 1 for one that is divided by the factor."""
    share = slowed.clip(0, 1)
    return _plain(r) * (1 - share + share / r.stretch)


def _llama3(r: Any, length: int) -> np.ndarray:
    turns = r.original_max_position_embeddings * _plain(r) / (2 * math.pi)
    return _blended(r, (r.high_freq_factor - turns) / (r.high_freq_factor - r.low_freq_factor or 1e-9))


def _yarn(r: Rotary, length: int) -> np.ndarray:
    circles = r.original_max_position_embeddings / (2 * math.pi)
    first, last = (r.depth / 2 * math.log(circles / turns, r.rope_theta) for turns in (r.beta_fast, r.beta_slow))
    first, last = (math.floor(first), math.ceil(last)) if r.truncate else (first, last)
    first, last = max(first, 0), min(last, r.depth - 1)
    return _blended(r, (np.arange(r.depth // 2) - first) / (last - first or 1e-3))


def _dynamic(r: Rotary, length: int) -> np.ndarray:
    growth = 1 + r.stretch * max(length / r.context - 1, 0)
    return _plain(r, r.rope_theta * growth ** (r.depth / max(r.depth - 2, 1)))


class _Scaling(NamedTuple):
    frequencies: Callable[[Rotary, int], np.ndarray]
    needs: tuple[str, ...] = ()


_SCALINGS = {
    "default": _Scaling(lambda r, length: _plain(r)),
    "linear": _Scaling(lambda r, length: _plain(r) / r.stretch, ("factor",)),
    "dynamic": _Scaling(_dynamic, ("factor",)),
    "yarn": _Scaling(_yarn),
    "llama3": _Scaling(_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "longrope": _Scaling(
        lambda r, length: _plain(r) / (r.long_factor if length > r.steady else r.short_factor),
        ("short_factor", "long_factor"),
    ),
}
_WITHOUT_EFFECT = ("type", "finetuned")


def read_rotary(table: Mapping[str, Any], defaults: Mapping[str, Any], source: str, field: str) -> Rotary:
    """From `rope_scaling` or `rope_parameters`, whichever `field` is."""
    given = {key: tuple(x) if isinstance(x, list) else x for key, x in table.items() if x is not None}
    kind = given.setdefault("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise refusal(source, f"{field}.rope_type", kind, f"The known types are {', '.join(_SCALINGS)}.")
    for key, value in given.items():
        if key not in (*Rotary.model_fields, *_WITHOUT_EFFECT) and (key, value) != ("partial_rotary_factor", 1):
            raise refusal(source, f"{field}.{key}", value)
    for key in _SCALINGS[kind].needs:
        if key not in given:
            raise DataError(f"{source}: {field} has the type {kind!r}, which needs {key}.")
    rotary = checked(Rotary, {**defaults, **given}, source)
    if rotary.depth % 2:
        raise DataError(f"{source}: a head has {rotary.depth} channels, and rotary positions need an even number.")
    if kind == "longrope" and {len(rotary.short_factor), len(rotary.long_factor)} != {rotary.depth // 2}:
        raise DataError(f"{source}: short_factor and long_factor must each have {rotary.depth // 2} values.")
    return rotary


def rotation(rotary: Rotary, positions: bF.Tensor, lengths: Any, longest: int) -> Callable[[bF.Tensor], bF.Tensor]:
    """A function that turns [tokens, heads, depth]. `lengths` are those of the tokens' texts, at most `longest`."""
    frequencies: Any = rotary.frequencies(1)
    if longest > rotary.steady:
        table = np.stack([rotary.frequencies(length) for length in range(longest + 1)])
        frequencies = bF.embedding(bF.constant(table), lengths)
    angles = bF.cast(positions, "float32")[:, None] * frequencies
    cosines, sines = (function(angles)[:, None] * rotary.amplitude for function in (bF.cos, bF.sin))
    cosines, sines = bF.concat([cosines, cosines], -1), bF.concat([-sines, sines], -1)

    def turn(x: bF.Tensor) -> bF.Tensor:
        wide = bF.cast(x, "float32")
        return bF.cast(wide * cosines + bF.concat(bF.split(wide, 2, axis=-1)[::-1], -1) * sines, x.dtype)

    return turn
