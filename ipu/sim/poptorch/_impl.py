"""The private names of PopTorch's that optimum-graphcore and tests import. No model's class is changed here."""

from __future__ import annotations

from typing import Any

from ipu.sim.poptorch.ops import isRunningOnIpu

isDispatchTracing = isRunningOnIpu


def unwrapModelIfNecessary(model: Any) -> None:
    pass


def rewrapModelIfNecessary(model: Any) -> None:
    pass
