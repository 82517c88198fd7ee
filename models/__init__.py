"""Models written in bF, and the jobs that run them. Each is imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["Boxes", "Detector"]

_HOMES = {"Boxes": "detector", "Detector": "detector"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ipu.models' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ipu.models.{_HOMES[name]}"), name)
