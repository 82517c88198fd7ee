"""`import libpvti`: PopVision's instrumentation, which records nothing here, as on a pod with tracing off."""

from __future__ import annotations

import os
import warnings
from contextlib import nullcontext
from typing import Any, Callable

from ipu.engine.errors import NotSimulated

if os.environ.get("PVTI_OPTIONS"):
    warnings.warn("PVTI_OPTIONS is set, but the simulator writes no .pvti file", stacklevel=2)


def _nothing(*args: Any) -> None:
    pass


def createTraceChannel(name: str) -> str:
    return name


def instrument_fn(channel: str) -> Callable[[Any], Any]:
    return lambda function: function


enableTraceChannel = disableTraceChannel = _nothing


class Tracepoint(nullcontext):
    def __init__(self, channel: str, label: str) -> None:
        super().__init__()

    begin = end = event = staticmethod(_nothing)


class Series:
    add = _nothing


class Graph:
    def __init__(self, name: str, unit: str) -> None:
        pass

    def addSeries(self, name: str) -> Series:
        return Series()


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"libpvti.{name} is not in the simulator")
