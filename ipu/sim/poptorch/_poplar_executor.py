"""The private module of PopTorch's that optimum-graphcore and PopTorch Geometric import."""

from ipu.sim.poptorch.executor import PoplarExecutor
from ipu.sim.poptorch.hooks import Substitutions as _OverwriteContextManager

__all__ = ["PoplarExecutor", "_OverwriteContextManager"]
