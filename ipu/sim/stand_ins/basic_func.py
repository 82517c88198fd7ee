"""`import basic_func` gives ipu.sim.bf.basic_func."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.basic_func")
