"""All that is done to a graph to make it run faster. ONNX Runtime's own optimiser is off.

Each rewrite changes a draft in place, and keeps its values up to float32's rounding, NaN and inf included.
tests/sim/test_rewrites.py compares each with NumPy or torch.

- What depends only on constants, and on variables that nothing has written, is computed once.
- Two transposes in a row are merged, and a product of two matrices may read either by columns.
- GELU and SiLU, written as several ops, run as one kernel.
- A finite factor or shift for each channel, such as a batch norm's, is folded into a convolution's weights.
- Channels stay in blocks from one convolution to the next, with a residual sum, Relu or Clip fused in, if a trial at
  first use gives the plain result.
"""

from ipu.engine.rewrites.activations import fuse_activations
from ipu.engine.rewrites.blocks import block_channels
from ipu.engine.rewrites.constants import fold_constants
from ipu.engine.rewrites.convolutions import fold_into_convolutions
from ipu.engine.rewrites.transposes import absorb_transposes

__all__ = ["REWRITES"]

REWRITES = (fold_constants, absorb_transposes, fuse_activations, fold_into_convolutions, block_channels)
