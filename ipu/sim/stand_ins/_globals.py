"""`import _globals` gives ipu.sim.bf._globals."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf._globals")
