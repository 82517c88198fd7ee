"""`import popdist` gives ipu.sim.popdist."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.popdist")
