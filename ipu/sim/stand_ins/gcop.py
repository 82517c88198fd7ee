"""`import gcop` gives ipu.sim.bf.gcop."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.gcop")
