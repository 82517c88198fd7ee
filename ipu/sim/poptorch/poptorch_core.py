"""The names in PopTorch's compiled core that tests and scripts use."""

from __future__ import annotations

from typing import Any

from ipu.engine.errors import NotSimulated
from ipu.sim.poptorch.errors import Error, RecoverableError, UnrecoverableError
from ipu.sim.poptorch.ops import isRunningOnIpu as isCompilingWithDispatcher

__all__ = ["Error", "RecoverableError", "UnrecoverableError", "isCompilingWithDispatcher"]


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"poptorch.poptorch_core.{name} is not in the simulator")
