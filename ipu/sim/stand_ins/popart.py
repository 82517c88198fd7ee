"""`import popart` gives ipu.sim.popart."""

import importlib
import sys
import warnings

if "onnx" in sys.modules and "ipu" not in sys.modules:
    warnings.warn("The SDK's popart cannot be imported after onnx. Swap the two imports.", stacklevel=2)
sys.modules[__name__] = importlib.import_module("ipu.sim.popart")
