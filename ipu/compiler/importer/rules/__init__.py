"""The lowering rules, by family. Importing this package fills the registry.

- Arithmetic: elementwise maths, comparison, logic, bitwise ops and shifts, casts, and the activations, with Gelu,
  HardSwish, Mish and Swish.
- Shapes: Reshape, Transpose, Concat, Split, strided Slice, Pad in every mode, Expand, Tile, Range, Trilu, DepthToSpace,
  SpaceToDepth.
- Indexing, with negative indices too: Gather, GatherElements, GatherND, ScatterElements and ScatterND with reductions,
  TensorScatter, OneHot, ReverseSequence.
- Reductions: every Reduce op, ArgMax, ArgMin, TopK, CumSum, CumProd; Softmax, LogSoftmax and Hardmax with their opset's
  axis.
- Products: MatMul, Gemm, Einsum, Attention, RotaryEmbedding, DFT, STFT.
- Norms: Batch, Instance, Group, Layer, RMS and Lp normalisation, LRN.
- Images: Conv, ConvTranspose, DeformConv, pools with all their attributes, MaxUnpool, Col2Im, Resize and GridSample in
  every mode, RoiAlign, NonMaxSuppression.
- Recurrent: LSTM and GRU on PopART's ops, in either direction. With sequence lengths, clipping, peepholes or other
  activations they are unrolled, as RNN is.
- Quantised: QuantizeLinear, DequantizeLinear, MatMulInteger, ConvInteger, QLinearMatMul, QLinearConv.
- Control: If, Loop, Scan, and sequences of fixed lengths.
- Functions: a model's own, and any op that ONNX defines by a function body, if the installed onnx knows the model's
  opset.

`ai.graphcore` nodes, loaded custom ops and attributes such as `__ipu_number` pass through. A node whose inputs are all
constant is folded, even if its op is not listed.
"""

from __future__ import annotations

from ipu.compiler.importer.problems import BOUNDED, DependsOnData, Refusal
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.rules import (  # noqa: F401
    attention,
    control,
    detection,
    elementwise,
    indexing,
    linear,
    norms,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    windows,
)

_DATA_DEPENDENT = {
    "NonZero": "Or replace the mask's selection with Where, or take a fixed number of items with TopK.",
    "Unique": "Or cut the model before it, and finish on the host.",
}


def refusal(node: SourceNode) -> Refusal:
    """Why a node with no rule is refused."""
    if node.domain == "com.microsoft":
        return Refusal("it is ONNX Runtime's own op", "Use the model as it was before ONNX Runtime optimised it.")
    if node.domain:
        return Refusal(
            "neither PopART nor a loaded library has this op",
            "If it is your custom op, call ipu.custom_ops.load(folder) first.",
        )
    if node.op in _DATA_DEPENDENT:
        return DependsOnData("the shape of its result depends on the data", f"{BOUNDED} {_DATA_DEPENDENT[node.op]}")
    return Refusal("PopART lacks this op, and no rule lowers it", "Write it with other ops, or as a custom op.")
