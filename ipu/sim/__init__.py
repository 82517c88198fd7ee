"""PopART's and PopTorch's Python APIs on the CPU: `ipu.sim.popart` and `ipu.sim.poptorch`."""

from __future__ import annotations

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("popart", "poptorch"):
        raise AttributeError(f"module 'ipu.sim' has no attribute {name!r}")
    return importlib.import_module(f"ipu.sim.{name}")
