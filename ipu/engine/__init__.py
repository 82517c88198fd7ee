"""Running a graph on the CPU, for the simulator and for the compiler's own checks."""

from ipu.engine.overflow import OverflowWarning
from ipu.engine.probe import Probe
from ipu.engine.program import STAGE, Engine

__all__ = ["STAGE", "Engine", "OverflowWarning", "Probe"]
