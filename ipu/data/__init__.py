"""Readers, decoders and feature extraction."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["find_photos", "read_photo"]

# Imported on first use: `ipu detect` starts through this package and needs little of it.
_HOMES = {"find_photos": "photos", "read_photo": "pixels"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ipu.data.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ipu.data' has no attribute {name!r}")
