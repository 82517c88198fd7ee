"""PopART's and PopTorch's Python APIs on the CPU: `ipu.sim.popart` and `ipu.sim.poptorch`."""
