"""`import gc_session` gives ipu.sim.bf.gc_session."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.bf.gc_session")
