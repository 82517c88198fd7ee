"""Networks written in bF. The jobs that run them are in `ipu.jobs`, from which two released names are passed on."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["Boxes", "Detector"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ipu.models' has no attribute {name!r}")
    return getattr(importlib.import_module("ipu.jobs"), name)
