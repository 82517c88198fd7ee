"""`import customized_ops` gives ipu.sim.bf.customized_ops."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.customized_ops")
