"""`import popxl` says that the simulator lacks it."""

raise ImportError(
    "PopXL is not simulated: `ipu sim` has popart and poptorch. Run this with the Poplar SDK.", name="popxl"
)
