"""From a model to what PopART takes: importing, checking, splitting over IPUs, and bundles."""

from ipu.compiler.bundle import Bundle, load
from ipu.compiler.compilation import compile
from ipu.compiler.planning.plan import Plan, PlanError
from ipu.compiler.planning.settings import Settings
from ipu.compiler.planning.training import Training
from ipu.compiler.tuning import tune

__all__ = ["Bundle", "Plan", "PlanError", "Settings", "Training", "compile", "load", "tune"]
