"""The name by which the example's models import `gcop`."""

from ipu.sim.bf import gcop
from ipu.sim.bf.tensors import mappin_gc2npy

__all__ = ["gcop", "mappin_gc2npy"]
