"""`import poptorch` gives ipu.sim.poptorch."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("ipu.sim.poptorch")
# Or `import poptorch.optim` would make second copies of the classes.
for part in "enums ops optim options poptorch_core profiling testing _impl _logging _poplar_executor _utils".split():
    sys.modules[f"{__name__}.{part}"] = importlib.import_module(f"ipu.sim.poptorch.{part}")
