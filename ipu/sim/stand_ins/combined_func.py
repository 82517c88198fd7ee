"""`import combined_func` gives ipu.sim.bf.combined_func."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.combined_func")
