"""Limits in bytes that the environment may change."""

from __future__ import annotations

import os
import re

from ipu.errors import Error

_PREFIXES = "kmgt"


def parse_bytes(text: str) -> int | None:
    """500MB counts in thousands. 500MiB and 500M count in 1,024s. None if it is not a size."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(ib|b)?|b)?", text.lower(), re.ASCII)
    if not match:
        return None
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def byte_limit(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    size = parse_bytes(text) if text else default
    if size is None:
        raise Error(f"{variable} is {text!r}, which is not a size. Set it to one such as 500MB or 20GiB.")
    return size


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:,.1f} {_PREFIXES[power - 1].upper()}iB" if power else f"{size} B"
