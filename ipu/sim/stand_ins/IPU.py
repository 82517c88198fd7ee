"""`import IPU` gives ipu.sim.bf, and each module in it is the same one under both names."""

import importlib
import pkgutil
import sys

from ipu.sim import bf

sys.modules[__name__] = bf
for module in pkgutil.iter_modules(bf.__path__):
    sys.modules[f"{__name__}.{module.name}"] = importlib.import_module(f"{bf.__name__}.{module.name}")
