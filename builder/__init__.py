"""bF: build PopART graphs from tensors. Use it as `from ipu import builder as bF`.

Arguments follow NumPy, or torch for the network ops. Every op also takes `debugContext=`, a name for its nodes.
"""

from ipu.builder import masked, optimizers, records  # noqa: F401  (importing records fills their table)
from ipu.builder.audio import log_mel
from ipu.builder.autodiff import gradients
from ipu.builder.builder import Builder
from ipu.builder.detection import batched_nms, nms
from ipu.builder.graph import Graph, layer, name_scope, stage
from ipu.builder.graphcore import (
    TTensor,
    add,
    add_input_tensor,
    cast,
    div,
    get_builder,
    get_valid_area_mask,
    load_lib,
    mappin_gc2npy,
    mul,
    reduceSum,
    sub,
    to_tensor,
)
from ipu.builder.masked import MaskedTensor
from ipu.builder.metrics import mean_iou
from ipu.builder.ops.control import cond, while_loop
from ipu.builder.ops.creation import (
    arange,
    assign,
    constant,
    full,
    group,
    ones,
    ones_like,
    placeholder,
    variable,
    zeros,
    zeros_like,
)
from ipu.builder.ops.elementwise import (
    abs,
    acos,
    asin,
    atan,
    ceil,
    clip,
    cos,
    cosh,
    detach,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    identity,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    mod,
    neg,
    not_equal,
    pow,
    reciprocal,
    round,
    rsqrt,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    where,
)
from ipu.builder.ops.indexing import embedding, gather, getitem, one_hot, put_along_axis, take_along_axis
from ipu.builder.ops.nn import (
    attention,
    batch_norm,
    elu,
    gelu,
    group_norm,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    matmul,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from ipu.builder.ops.reductions import all, any, argmax, argmin, cumsum, logsumexp, max, mean, min, prod, sum, topk, var
from ipu.builder.ops.replicas import all_gather, all_reduce, per_replica
from ipu.builder.ops.shapes import (
    broadcast_to,
    concat,
    flatten,
    flip,
    moveaxis,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    transpose,
    unsqueeze,
)
from ipu.builder.ops.spatial import avg_pool, conv, conv_transpose, global_avg_pool, max_pool, resize
from ipu.builder.roi_align import roi_align
from ipu.builder.tensor import Tensor

# fmt: off
__all__ = [
    "Builder",
    "gradients", "optimizers",
    "Graph", "layer", "name_scope", "stage",
    "TTensor", "add", "add_input_tensor", "cast", "div", "get_builder", "get_valid_area_mask", "load_lib",
    "mappin_gc2npy", "mul", "reduceSum", "sub", "to_tensor",
    "cond", "while_loop",
    "all_gather", "all_reduce", "per_replica",
    "batched_nms", "nms", "mean_iou", "roi_align",
    "arange", "assign", "constant", "full", "group", "ones", "ones_like", "placeholder", "variable",
    "zeros", "zeros_like",
    "abs", "acos", "asin", "atan", "ceil", "clip", "cos", "cosh", "detach", "equal", "erf", "exp", "expm1",
    "floor", "floor_divide", "greater", "greater_equal", "identity", "isinf", "isnan", "less", "less_equal",
    "log", "log1p", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod",
    "neg", "not_equal", "pow", "reciprocal", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square",
    "tan", "tanh", "where",
    "embedding", "gather", "getitem", "one_hot", "put_along_axis", "take_along_axis",
    "attention", "batch_norm", "elu", "gelu", "group_norm", "layer_norm", "leaky_relu", "linear",
    "log_softmax", "matmul", "relu", "rms_norm", "sigmoid", "silu", "softmax", "softplus",
    "all", "any", "argmax", "argmin", "cumsum", "logsumexp", "max", "mean", "min", "prod", "sum", "topk",
    "var",
    "broadcast_to", "concat", "flatten", "flip", "moveaxis", "pad", "reshape", "split", "squeeze", "stack",
    "swapaxes", "tile", "transpose", "unsqueeze",
    "avg_pool", "conv", "conv_transpose", "global_avg_pool", "max_pool", "resize",
    "log_mel", "masked", "MaskedTensor",
    "Tensor",
]
# fmt: on
