"""All that is done to a graph to make it run faster. ONNX Runtime's own optimiser is off.

Each rewrite changes a draft in place, and keeps its values up to float32's rounding, NaN and inf included.
tests/sim/test_rewrites.py compares each with NumPy or torch.
"""

from ipu.engine.rewrites.activations import fuse_activations
from ipu.engine.rewrites.blocks import block_channels
from ipu.engine.rewrites.constants import fold_constants
from ipu.engine.rewrites.convolutions import fold_into_convolutions
from ipu.engine.rewrites.transposes import absorb_transposes

__all__ = ["REWRITES"]

REWRITES = (fold_constants, absorb_transposes, fuse_activations, fold_into_convolutions, block_channels)
