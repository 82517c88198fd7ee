"""`import ipu_tensor` gives ipu.sim.bf.ipu_tensor."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.ipu_tensor")
