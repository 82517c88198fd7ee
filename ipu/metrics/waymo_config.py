"""Waymo's metrics Config, in its JSON form."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from ipu.errors import DataError
from ipu.metrics.arrays import iou_limit, numbers

TYPES = ("VEHICLE", "PEDESTRIAN", "SIGN", "CYCLIST")  # numbered from 1
RANGE_CUTS = np.array([30, 50], np.float32)
SPEED_CUTS = np.array([0.2, 1, 3, 10], np.float32)
_RANGES = ("[0, 30)", "[30, 50)", "[50, +inf)")
_SPEEDS = ("STATIONARY", "SLOW", "MEDIUM", "FAST", "VERY_FAST")
_LEVELS = {"LEVEL_1": 1, "LEVEL_2": 2}

SHARDS = {
    "ONE_SHARD": ["ONE_SHARD"],
    "OBJECT_TYPE": [f"OBJECT_TYPE_TYPE_{kind}" for kind in TYPES],
    "RANGE": [f"RANGE_TYPE_{kind}_{band}" for kind in TYPES for band in _RANGES],
    "VELOCITY": [f"VELOCITY_TYPE_{kind}_{band}" for kind in TYPES for band in _SPEEDS],
}

# What Waymo's own command-line tool uses.
_DEFAULTS: dict[str, Any] = {
    "breakdown_generator_ids": ["OBJECT_TYPE", "RANGE"],
    "difficulties": None,  # both levels of every breakdown
    "matcher_type": "TYPE_HUNGARIAN",
    "box_type": "TYPE_3D",
    "iou_thresholds": [0, 0.7, 0.5, 0.5, 0.5],
    "desired_recall_delta": 0.05,
    "score_cutoffs": np.arange(101) * 0.01,
}


class Config(NamedTuple):
    breakdowns: list[tuple[str, list[int]]]  # each generator with its levels
    from_above: bool
    iou_thresholds: np.ndarray  # by type
    recall_delta: float
    cutoffs: np.ndarray


def parse_config(config: Mapping[str, Any]) -> Config:
    """Check `config` and fill in its defaults. A field that would be left unheeded is an error."""
    if not isinstance(config, Mapping):
        raise DataError(f"config is a {type(config).__name__}; expected Waymo's Config as a dict")
    for key in config:
        _choice("field", key, _DEFAULTS)
    fields = {**_DEFAULTS, **config}
    _choice("matcher_type", fields["matcher_type"], ["TYPE_HUNGARIAN"])
    thresholds = numbers("config: iou_thresholds", fields["iou_thresholds"], (len(TYPES) + 1,))
    for kind in range(1, len(thresholds)):
        iou_limit(f"config: iou_thresholds[{kind}]", thresholds[kind])
    cutoffs = numbers("config: score_cutoffs", fields["score_cutoffs"], (None,))
    if not len(cutoffs) or (np.diff(cutoffs) < 0).any():
        raise DataError("config: score_cutoffs must hold at least one score, in rising order")
    delta = fields["desired_recall_delta"]
    if not isinstance(delta, (int, float, np.floating)) or not 1e-4 <= delta <= 1:
        raise DataError(f"config: desired_recall_delta is {delta!r}; expected 0.0001 to 1")
    from_above = _choice("box_type", fields["box_type"], ["TYPE_3D", "TYPE_2D"]) == "TYPE_2D"
    breakdowns = _breakdowns(fields["breakdown_generator_ids"], fields["difficulties"])
    return Config(breakdowns, from_above, thresholds, float(delta), cutoffs)


def _breakdowns(generators: Any, difficulties: Any) -> list[tuple[str, list[int]]]:
    try:
        levels = [entry.get("levels") or ["LEVEL_2"] for entry in difficulties or ()]
        if difficulties is None:
            levels = [list(_LEVELS)] * len(generators)
        if not generators or len(levels) != len(generators):
            raise DataError(
                f"config: {len(generators)} breakdown_generator_ids and {len(levels)} difficulties; "
                "expected one or more, and as many of each"
            )
        return [
            (
                _choice("breakdown", name, SHARDS),
                [_LEVELS[_choice("level", level, _LEVELS)] for level in chosen],
            )
            for name, chosen in zip(generators, levels)
        ]
    except (TypeError, AttributeError) as error:
        raise DataError(
            'config: expected lists, such as "breakdown_generator_ids": ["RANGE"] '
            'and "difficulties": [{"levels": ["LEVEL_1"]}]'
        ) from error


def _choice(what: str, value: Any, choices: Any) -> str:
    if value not in list(choices):
        raise DataError(f"config: {what} {value!r} is not supported; choose from {', '.join(choices)}")
    return value
