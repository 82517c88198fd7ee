"""From a model to what PopART takes: importing, checking, splitting over IPUs, and bundles."""

from ipu.compiler.bundle import Bundle
from ipu.compiler.compilation import compile
from ipu.compiler.plan import Plan, PlanError
from ipu.compiler.storage import load
from ipu.compiler.training import Training

__all__ = ["Bundle", "Plan", "PlanError", "Training", "compile", "load"]
