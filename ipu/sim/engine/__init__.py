"""Running a graph on the CPU. It knows nothing of the SDK's APIs."""

from ipu.sim.engine.program import STAGE, Engine

__all__ = ["STAGE", "Engine"]
