"""Estimated cycles, temporary memory and code of ops, as PopLibs would run them.

`Cost.scratch` and `Cost.code` are the fullest tile's bytes times the 1,472 tiles. A tensor lies on the tiles in grains
of 16 elements, or 8 bytes for a vector, and fills 128 bytes of one before it takes another.

A product is a convolution without a kernel, and a transposed convolution and both gradients are convolutions of other
sizes. For each, the search goes through:

- Forms. Each spatial axis is kept, or expanded into the input channels, and a product's operands may change places. An
  expansion, a weight's gradient and a transposed operand pay for rearranging.
- Kernels. The matrix unit does 64 multiply-adds a cycle in float16 with half partial sums, 32 with float ones, and 16
  in float32. It takes channels in blocks, so small layers leave part of it idle. Depthwise layers have kernels of their
  own.
- Splits. Groups, rows, channels, the kernel's height and the image's width are cut over the tiles. Tiles with partial
  sums of the same results add them up, in up to three stages.
- Serial passes, which take one part of the channels after another if the fastest plan needs too much memory.

Of the other ops:

- Views are free. An element-wise op is one step, with some passes over the tile's share.
- A reduction or a loss makes partial sums on each tile, and combines them in up to two exchanges. A norm or a softmax
  is two reductions, each sent back and applied.
- A pool puts a square of results on each tile, with the part of the image under it.
- A gather or a scatter takes the fastest cut of the table's rows, its columns and the indices that fits the proportion.
- TopK is a bitonic network, with code for each step.
- CumSum is a product with a triangle of ones, as in PopART, so its memory grows with the square of the axis.
- RNN, GRU and LSTM loop over the products and activations of one time step.

`__available_memory` (0.6 by default) is read by Conv, ConvTranspose, MatMul, Gemm, LSTM, Gather and the scatters, and
`__partials_type` (FLOAT) by convolutions and products in float16. A MatMul serialised by n is n smaller products that
share their code.

A collective op is a ring at the links' rate, with 2 microseconds for each hop. Casting an 8-bit integer to a float
takes 2 cycles, as in PopLibs' estimator. A DynamicUpdate moves only its part.
"""

from ipu.builder.records.costs.lookups import gather, scatter
from ipu.builder.records.costs.products import convolution, product, recurrent, running_sum
from ipu.builder.records.costs.rings import ring
from ipu.builder.records.costs.tiles import copy_cycles, in_turn, nbytes, on_fullest_tile, step, view
from ipu.builder.records.costs.vectors import (
    casting,
    elementwise,
    exchanging,
    normalising,
    pool,
    program,
    reduction,
    sorting,
    updating,
)

__all__ = [
    "casting", "convolution", "copy_cycles", "elementwise", "exchanging", "gather", "in_turn", "nbytes", "normalising",
    "on_fullest_tile", "pool", "product", "program", "recurrent", "reduction", "ring", "running_sum", "scatter",
    "sorting", "step", "updating", "view",
]  # fmt: skip
