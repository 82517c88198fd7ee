"""Every gradient rule against central differences."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder.tensor import as_tensor, emit, emit_many, parameter
from ipu.ir.graph import GRAPHCORE
from ipu.ir.record import RECORDS
from ipu.testing import numeric_gradient


def spread(shape, low=-2.0, high=2.0, seed=0):
    """Values well apart from each other and from 0, so that no difference straddles a kink."""
    size = int(np.prod(shape))
    values = low + (high - low) * (np.random.default_rng(seed).permutation(size) + 0.3 + 0.13 * seed) / (size + 1)
    return np.where(abs(values) < 0.02, 0.02, values).reshape(shape).astype(np.float32)


def build(function, *shapes):
    arrays = [s if isinstance(s, np.ndarray) else spread(s, seed=i) for i, s in enumerate(shapes)]
    with bF.Graph() as graph:
        xs = [bF.placeholder("float32", array.shape) for array in arrays]
        y = function(*xs)
        y = y * np.random.default_rng(7).uniform(0.5, 1.5, y.shape)
    return graph, y, xs, dict(zip(xs, arrays))


def check(function, *shapes):
    graph, y, xs, feeds = build(function, *shapes)
    with ipu.Session(graph, bF.gradients(y, xs), device="sim") as session:
        found = session.run(feeds)
    for x, gradient in zip(xs, found):
        assert (gradient.shape, gradient.dtype) == (x.shape, np.float32)
        step = x.size // 60 + 1
        expected = numeric_gradient(y, x, feeds, delta=2e-3, step=step).ravel()[::step]
        np.testing.assert_allclose(
            gradient.ravel()[::step], expected, rtol=3e-3, atol=3e-3 * max(1, abs(expected).max())
        )


def raw(op, *constants, **attrs):
    return lambda *xs: emit(
        op, *xs, *(parameter(c) if isinstance(c, list) else as_tensor(c) for c in constants), **attrs
    )


def graphcore(op, *constants, **attrs):
    return raw(op, *constants, domain=GRAPHCORE, **attrs)


def resize(x, scales, **attrs):
    return emit("Resize", x, *(as_tensor(values, "float32") for values in ([], scales)), **attrs)


def scatter_reduce(how, indices, **attrs):
    attrs = {**SUMS, "reduction": how, **attrs}
    return lambda x, *start: emit("ScatterReduce", x, as_tensor(indices), *start, domain=GRAPHCORE, **attrs)


def recurrent(op, outputs, lengths=None, **attrs):
    return lambda *xs: sum(
        emit_many(op, [*xs[:4], lengths and as_tensor(lengths), *xs[4:]], outputs, hidden_size=2, **attrs)
    )


ROIS = np.array([[0.5, 1, 4, 3.5], [2, 0, 2.5, 4]], np.float32)
M, IMAGE = (3, 4), (2, 4, 5, 6)
POSITIVE, UNIT = spread(M, 0.5, 3), spread(M, -0.8, 0.8)
LABELS, AT = np.array([1, 3, 0], np.int32), np.array([1], np.uint32)
PART = {"axes": [1], "sizes": [2]}
SUMS = {"axis": 0, "axis_size": 5, "reduction": "sum"}
STATISTICS = (np.zeros(4, np.float32), np.ones(4, np.float32))
ANYWHERE = (
    "Abs Asinh Atan Cos Cosh Dropout Elu Erf Exp Flatten HardSigmoid Identity LeakyRelu Neg Relu Selu Shrink Sigmoid "
    "Sin Sinh Softplus Softsign Tanh ThresholdedRelu Transpose"
)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

CASES = {
    **{op: (raw(op), M) for op in ANYWHERE.split()},
    **{op: (raw(op), UNIT) for op in ("Acos", "Asin", "Atanh", "Tan")},
    **{op: (raw(op), POSITIVE) for op in ("Log", "Reciprocal", "Sqrt")},
    **{op: (graphcore(op), M) for op in ("Expm1", "Gelu", "GeluErf", "Swish")},
    **{op: (raw(op), (2, 1, 4), (3, 1)) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean")},
    **{
        f"Reduce{op}": (raw(f"Reduce{op}", axes=[0, -1], keepdims=0), spread((2, 3, 2), 0.5))
        for op in REDUCTIONS.split()
    },
    "Acosh": (raw("Acosh"), POSITIVE + 1),
    "Log1p": (bF.log1p, POSITIVE),
    "Scale": (graphcore("Scale", scale=1.5), M),
    "Atan2": (graphcore("Atan2"), M, (4,)),
    "Remainder": (graphcore("Remainder"), M, np.array([0.93], np.float32)),
    "Mod": (raw("Mod", fmod=1), M, np.array([0.93], np.float32)),
    "mod": (bF.mod, M, np.array([-0.93], np.float32)),
    "pow": (bF.pow, POSITIVE, (4,)),
    "pow of negatives and zero": (lambda x: x**2 + x**3 + x**0, np.array([-1.5, 0, 2], np.float32)),
    "prod with zeros": (lambda x: bF.prod(x, 1), np.array([[0, 2, 3], [0, 0, 3], [1, 2, 3]], np.float32)),
    "maximum with a tie": (bF.maximum, np.ones(2, np.float32), np.ones(2, np.float32)),
    "max with a tie": (bF.max, np.array([1, 0, 1], np.float32)),
    "clip": (lambda x: bF.clip(x, -1, 1) + bF.clip(x, 0.1), M),
    "where": (lambda a, b: bF.where(a > 0, a * a, b), M, (4,)),
    "one input twice": (lambda x: x * x + bF.concat([x, x])[1:4], M),
    "steps": (lambda x: x + bF.floor(x) + bF.ceil(x) + bF.round(x) + bF.sign(x) + x.cast("int32").cast("float32"), M),
    "scalars": (lambda a, b: bF.exp(a) * b, (), ()),
    "sum of all": (raw("ReduceSum"), M),
    "logsumexp": (lambda x: bF.logsumexp(x, 1), M),
    "var": (lambda x: bF.var(x, 0), M),
    "cumsum": (lambda x: bF.cumsum(x, 0) + bF.cumsum(x, 1, exclusive=True, reverse=True), M),
    "topk": (lambda x: bF.topk(x, 2, 0)[0] + bF.topk(x, 2, 0, largest=False)[0], M),
    "GlobalAveragePool": (raw("GlobalAveragePool"), IMAGE),
    "GlobalMaxPool": (raw("GlobalMaxPool"), IMAGE),
    "matmul": (bF.matmul, (2, 3, 4), (4, 5)),
    "matmul broadcast": (bF.matmul, (2, 1, 3, 4), (3, 4, 2)),
    "matrix by batch": (bF.matmul, M, (2, 4, 2)),
    "vector by batch": (bF.matmul, (4,), (2, 4, 3)),
    "batch by vector": (bF.matmul, (2, 3, 4), (4,)),
    "dot": (bF.matmul, (4,), (4,)),
    "Gemm": (raw("Gemm", transA=1, transB=1, alpha=0.5, beta=2.0), (4, 3), (2, 4), (2,)),
    "Gemm plain": (raw("Gemm"), M, (4, 2)),
    "softmax": (lambda x: bF.softmax(x, 0) + bF.log_softmax(x), M),
    "Softmax over two axes": (raw("Softmax", axis=1), (2, 3, 2)),
    "attention": (lambda q, k, v: bF.attention(q, k, v, causal=True), (2, 3, 4), (2, 3, 4), (2, 3, 2)),
    "layer_norm": (bF.layer_norm, (2, 3, 4), (4,), (4,)),
    "group_norm": (lambda x, s, b: bF.group_norm(x, 2, s, b), IMAGE, (4,), (4,)),
    "rms_norm": (bF.rms_norm, M, (4,)),
    "batch_norm": (bF.batch_norm, IMAGE, (4,), (4,), (4,), spread((4,), 0.5)),
    "InstanceNormalization": (raw("InstanceNormalization"), IMAGE, (4,), (4,)),
    "BatchNormalization": (
        lambda *xs: emit_many("BatchNormalization", [*xs, *map(as_tensor, STATISTICS)], 5)[0],
        IMAGE,
        (4,),
        (4,),
    ),
    "IdentityLoss": (graphcore("IdentityLoss", reduction="Mean"), M),
    "L1": (graphcore("L1", reduction="Sum", **{"lambda": 0.3}), M),
    "Nll": (graphcore("Nll", LABELS, reduction="Mean", ignoreIndex=3), POSITIVE),
    "Nll of logarithms": (graphcore("Nll", LABELS, reduction="None", inputIsLogProbability=1), M),
    "transpose": (lambda x: x.transpose(1, 2, 0).reshape(6, 4), (2, 3, 4)),
    "Squeeze": (lambda x: emit("Squeeze", emit("Unsqueeze", x, axes=[0]), axes=[0]), M),
    "broadcast_to": (lambda x: bF.broadcast_to(x, (2, 3, 4)), (3, 1)),
    "concat": (lambda a, b: bF.concat([a, b], -1), M, (3, 2)),
    "split with a part unused": (lambda x: bF.mul(*bF.split(x, [1, 2, 1], 1)[::2]), M),
    "tile": (lambda x: bF.tile(x, [2, 3]), M),
    "pad": (lambda x: bF.pad(x, [(1, 0), (2, 3)], 5), M),
    "Pad that cuts": (raw("Pad", [-1, 1, 0, -2]), M),
    "slices": (lambda x: x[1:, ::-2, 1:5:3, None, 2], IMAGE),
    "Slice backward": (raw("Slice", [-2], [-100], [-1], [-1]), M),
    "gather with repeats": (lambda x: bF.gather(x, [[0, 2], [2, -1]], 1), M),
    "gather of one place": (lambda x: bF.gather(x, [1] * 9, 1), M),
    "gather at computed places": (lambda x: bF.gather(x, bF.argmax(x, 0), 0) + x[:, bF.argmin(x, 1)].sum(), M),
    "gather at one computed place": (lambda x: x[bF.argmax(x[:, 0])], M),
    "gather of many rows": (lambda x: bF.gather(x, np.arange(1100) % 70).mean(0), (70, 64)),
    "take_along_axis": (lambda x: bF.take_along_axis(x, [[0, 0], [3, 1], [2, 2]], 1), M),
    "put_along_axis": (lambda x, v: bF.put_along_axis(x, [[0], [3], [2]], v, 1), M, (3, 1)),
    "Scatter": (lambda x, v: emit("Scatter", x, as_tensor([[2, 0]]), v), M, (1, 2)),
    "ScatterReduce": (graphcore("ScatterReduce", np.array([[4], [0], [4]]), **SUMS), M),
    "ScatterReduce by element": (graphcore("ScatterReduce", np.arange(12).reshape(M) % 5, **SUMS), M),
    **{
        f"ScatterReduce {how}": (scatter_reduce(how, [[4], [0], [4]]), M, (5, 4))
        for how in ("sum", "max", "min", "mul")
    },
    **{f"ScatterReduce {how} from nothing": (scatter_reduce(how, [4, 0, 4]), M) for how in ("max", "mul")},
    "ScatterReduce none": (scatter_reduce("none", [4, 0, 2]), M, (5, 4)),
    "ScatterReduce mul with zeros": (
        scatter_reduce("mul", [0, 0, 1, 1, 2]),
        *np.float32([[0, 2, 0, 0, 3], [2, 1, 0, 0, 5]]),
    ),
    "ScatterReduce of a part": (scatter_reduce("max", [[1, 3], [1, 0]], enable_index_broadcast=0), M, (5, 4)),
    "DynamicSlice": (graphcore("DynamicSlice", AT, **PART), M),
    "DynamicZero": (graphcore("DynamicZero", AT, **PART), M),
    **{
        op: (lambda x, part, op=op: emit(op, x, as_tensor(AT), part, domain=GRAPHCORE, **PART), M, (3, 2))
        for op in ("DynamicAdd", "DynamicUpdate")
    },
    "DepthToSpace": (
        lambda x: raw("DepthToSpace", blocksize=2, mode="CRD")(x) + raw("DepthToSpace", blocksize=2)(x),
        (1, 8, 2, 3),
    ),
    "SpaceToDepth": (raw("SpaceToDepth", blocksize=2), (1, 2, 4, 2)),
    "resize": (lambda x: bF.resize(x, (7, 4)) + bF.resize(x, (7, 4), mode="linear"), IMAGE),
    "roi_align": (lambda x: bF.roi_align(x, as_tensor([[[0.5, 1, 4, 4.5]]] * 2), output_size=2), IMAGE),
    "conv": (lambda x, w, b: bF.conv(x, w, b, padding=1), IMAGE, (3, 4, 3, 3), (3,)),
    "conv of many channels": (lambda x, w: bF.conv(x, w, padding=1, stride=2) / 8, (2, 16, 8, 9), (3, 16, 3, 3)),
    "conv over three axes": (lambda x, w: bF.conv(x, w, stride=(1, 2, 1)), (1, 2, 3, 4, 3), (2, 2, 2, 1, 2)),
    "Conv with auto_pad": (raw("Conv", auto_pad="SAME_LOWER", strides=[1, 2]), IMAGE, (2, 4, 2, 3)),
    "conv_transpose": (lambda x, w, b: bF.conv_transpose(x, w, b, stride=2), (2, 2, 3, 3), (2, 3, 2, 2), (3,)),
    "max_pool": (lambda x: bF.max_pool(x, 3, stride=2, padding=1), IMAGE),
    "max_pool ceil_mode": (lambda x: bF.max_pool(x, 2, ceil_mode=True), IMAGE),
    "max_pool to one": (lambda x: bF.max_pool(x, (5, 6)), IMAGE),
    "Resize": (lambda x: resize(x, [1, 1, 2, 0.5]) + resize(x, [1, 1, 2, 0.5], mode="linear"), IMAGE),
    "Resize cubic": (lambda x: resize(x, [1.7, 1.5], mode="cubic", coordinate_transformation_mode="align_corners"), M),
    "RoiAlign": (raw("RoiAlign", ROIS, np.array([1, 0]), output_height=2, output_width=3, sampling_ratio=2), IMAGE),
    "LRN": (raw("LRN", size=3, alpha=0.5), IMAGE),
    "RNN": (recurrent("RNN", 2), (3, 2, 3), (1, 2, 3), (1, 2, 2)),
    "GRU": (recurrent("GRU", 2), (3, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12), (1, 2, 2)),
    "GRU as torch has it": (recurrent("GRU", 2, linear_before_reset=1), (3, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12)),
    "LSTM": (recurrent("LSTM", 3), (3, 2, 3), (1, 8, 3), (1, 8, 2), (1, 16), (1, 2, 2), (1, 2, 2)),
    "LSTM with lengths": (recurrent("LSTM", 3, [3, 1]), (3, 2, 3), (1, 8, 3), (1, 8, 2), (1, 16)),
    "PopLibs' LSTM": (graphcore("LSTM"), (3, 2, 3), (4, 5, 2), (4, 2), (2, 2, 2)),
    "Sort": (graphcore("Sort", axis=0), M),
    "ReduceMedian": (graphcore("ReduceMedian", axes=[1]), M),
    "GroupedGather": (graphcore("GroupedGather", np.int32([[0, 0], [3, 1], [2, 0]]), axis=1, group_size=3), M),
    "MultiConv": (graphcore("MultiConv", inDilations=[2], outPads=[1, 0]), (1, 4, 3), (2, 2, 2), (2,)),
    "Ctc": (graphcore("Ctc", np.int32([[1, 1], [2, 0]]), np.int32([4, 3]), np.int32([2, 1])), (4, 2, 3)),
    "PrintTensor": (graphcore("PrintTensor"), (2,)),
    "ShapedDropout": (graphcore("ShapedDropout", shape=[1]), M),
    "TensorRemap": (graphcore("TensorRemap"), M),
    "OneHot": (lambda values: emit("OneHot", as_tensor(LABELS), as_tensor(4), values), (2,)),
    "avg_pool": (lambda x: bF.avg_pool(x, 3, stride=2, padding=1), IMAGE),
    "avg_pool of the inside": (lambda x: bF.avg_pool(x, 3, stride=2, padding=1, count_include_pad=False), IMAGE),
}


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_central_differences(name):
    check(*CASES[name])


def test_every_rule_has_a_case():
    seen = {node.op for case in CASES.values() for node in build(*case)[0].model.nodes}
    ruled = {record.name for record in RECORDS.values() if callable(record.gradient) and not record.control}
    assert ruled - seen == {"Upsample", "*"}  # one that PopART reads as a Resize, and users' own ops


small = st.integers(1, 3)


@given(st.booleans(), st.integers(3, 8), small, small, small, st.integers(0, 3), st.integers(0, 3), st.integers(1, 2))
def test_any_convolution(transposed, size, kernel, stride, dilation, before, after, groups):
    options = {"stride": stride, "dilation": dilation, "padding": [(before, after)], "groups": groups}
    reach = (kernel - 1) * dilation + 1
    if transposed:
        assume((size - 1) * stride + reach > before + after)
        extra = size % stride
        check(lambda x, w: bF.conv_transpose(x, w, output_padding=extra, **options), (2, 2, size), (2, 2, kernel))
    else:
        assume(size + before + after >= reach)
        check(lambda x, w: bF.conv(x, w, **options), (2, 2, size), (4, 2 // groups, kernel))


bound = st.none() | st.integers(-7, 7)


@given(st.lists(st.builds(slice, bound, bound, st.sampled_from([-3, -1, 1, 2, 4])), min_size=2, max_size=2))
def test_any_slice(key):
    assume(np.zeros((5, 6))[tuple(key)].size)
    check(lambda x: x[tuple(key)], (5, 6))
