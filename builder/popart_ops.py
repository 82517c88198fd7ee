"""What PopART 3.4 implements, read from its operator registrations (graphcore/popart at d2f20d78)."""

from __future__ import annotations

from ipu.builder.ir import GRAPHCORE, Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ONNX_OPS = _names(
    "Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil "
    "Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Elu "
    "Equal Erf Exp Expand Flatten Floor GRU Gather Gemm GlobalAveragePool GlobalMaxPool Greater "
    "HardSigmoid Identity If InstanceNormalization IsInf IsNaN LRN LSTM LeakyRelu Less Log LogSoftmax "
    "Loop MatMul Max MaxPool Mean Min Mod Mul Neg Not OneHot Or PRelu Pad Pow RNN RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike Reciprocal ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape "
    "Resize RoiAlign Round Scan Scatter ScatterElements Selu Shape Shrink Sigmoid Sign Sin Sinh Slice "
    "Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK "
    "Transpose Unsqueeze Upsample Where"
)
GRAPHCORE_OPS = _names(
    "Abort AddBias AddLhsInplace AllReduce Atan2 AutoLossScaleProxy BatchNormalization BinaryConstScalar "
    "BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor Bucketize Call CastThenPow2Scale "
    "ConvFlipWeights CopyVarUpdate Ctc CtcBeamSearchDecoder DepthToSpace Detach DynamicAdd DynamicSlice "
    "DynamicUpdate DynamicZero Expm1 Fmod Gelu GeluErf GroupNormalization GroupedGather Histogram "
    "HostLoad HostStore IdentityLoss IncrementMod Init L1 LSTM Log1p LossScaleUpdate MultiConv NearbyInt "
    "Nll Nop NormalizeImage PackedDataBlock Pow2ScaleThenCast PrintTensor ReduceMedian Remainder "
    "RemoteCodeLoad RemoteLoad RemoteLoadInplace RemoteStore ReplicatedAllGather ReplicatedAllReduce "
    "ReplicatedAllReduceInplace ReplicatedReduceScatter Reshape Reverse Round Scale ScaledAdd "
    "ScatterReduce SequenceSlice ShapedDropout Slice Sort SplineBasis SplineWeighting Square Subsample "
    "Swish TensorRemap UnaryZeroGrad Zeros ZerosLike"
)
# Computed on the host when all their inputs are constants.
FOLDED = _names(
    "Add Cast Concat Detach Div Flatten Floor Fmod Gather Identity Mul ReduceProd Reshape Scale Slice "
    "Squeeze Sub Transpose Unsqueeze"
)
FLOAT_ONLY = _names(
    "Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos "
    "Cosh Dropout Elu Erf Exp Expm1 Floor GRU Gelu GeluErf Gemm GlobalAveragePool GlobalMaxPool "
    "GroupNormalization InstanceNormalization IsNaN LRN LSTM LeakyRelu Log Log1p LogSoftmax Max MaxPool "
    "Mean Min Nll RNN Reciprocal Relu RoiAlign Round Sigmoid Sin Sinh Softmax Softplus Sqrt Sum Swish Tan Tanh"
)
REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
# By their numbers in popart.DataType.
POPART_TYPES = {0: "uint8", 1: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "uint32", 10: "bool"}
POPART_TYPES.update({11: "float32", 12: "float16"})
# The positions of inputs whose values PopART must know when it compiles.
CONSTANT_INPUTS = {
    "Clip": (1, 2),
    "ConstantOfShape": (0,),
    "CumSum": (1,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}


def is_custom(node: Node) -> bool:
    """Whether the op comes from a compiled library instead of PopART itself."""
    return bool(node.domain) and not (node.domain == GRAPHCORE and node.op in GRAPHCORE_OPS)
