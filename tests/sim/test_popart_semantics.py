"""Where PopART's own tests or its source show that an op is not ONNX Runtime's. Values are worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ipu.sim import popart
from support.popart_scripts import apply, builder, options, run, session

PIPELINE = {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("op", "expected"), [("sum", [-2, 3]), ("max", [-2, 3]), ("l1", [2, 3]), ("l2", [2, 3]), ("sumsquare", [4, 9])]
)
def test_an_empty_list_of_axes_reduces_nothing(op, expected):
    assert apply(lambda b, x: getattr(b.aiOnnx, f"reduce{op}")([x], axes=[]), f32(-2, 3)).tolist() == expected


def test_an_empty_list_of_axes_squeezes_all():
    assert apply(lambda b, x: b.aiOnnx.squeeze([x], axes=[]), np.ones((1, 2, 1), np.float32)).shape == (2,)


def test_flatten_takes_a_negative_axis_at_opset_10():
    assert apply(lambda b, x: b.aiOnnx.flatten([x], -1), np.ones((2, 3, 4), np.float32), opset=10).shape == (6, 4)


@pytest.mark.parametrize(("fmod", "expected"), [(0, [1, -1, 0, 1e-8]), (1, [-1, 1, 0, 1e-8])])
def test_mod_takes_floats_with_either_sign_rule(fmod, expected):
    assert_allclose(apply(lambda b, *x: b.aiOnnx.mod(x, fmod), f32(-5, 5, -4, 1e-8), f32(2, -2, 2, 1)), expected)


def test_a_half_tensor_may_be_multiplied_by_one_float():
    halves = np.array([1, 2], np.float16)
    product = apply(lambda b, *x: b.aiOnnx.mul(x), halves, f32(3))
    assert (product.dtype, product.tolist()) == (np.float16, [3, 6])
    with pytest.raises(popart.popart_exception, match="dtypes differ"):
        apply(lambda b, *x: b.aiOnnx.mul(x), halves, f32(3, 3))


def test_narrow_integers_serve_as_sizes_and_indices():
    def one_hot(b, indices, values):
        return b.aiOnnx.onehot([indices, b.aiOnnx.constant(np.int8(3)), values])

    def fives(b, x):
        return b.aiOnnx.add([x, b.aiOnnx.constantofshape([b.aiOnnx.constant(np.int32([2]))], f32(5))])

    assert apply(one_hot, np.int32([2]), f32(0, 7)).tolist() == [[0, 0, 7]]
    assert apply(fives, f32(1, 2)).tolist() == [6, 7]
    assert apply(lambda b, *x: b.aiOnnx.scatter(x), f32(0, 0), np.uint32([1]), f32(4, 9), opset=10).tolist() == [0, 4]


def resize(b, x, scales=None, sizes=None, **attributes):
    last = [b.aiOnnx.constant(f32(scales))] if sizes is None else ["", b.aiOnnx.constant(np.int32([sizes]))]
    return b.aiOnnx.resize([x, b.aiOnnx.constant(f32()), *last], **attributes)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"scales": 1.5}, [0, 0, 4, 8]),
        ({"scales": 1.5, "nearest_mode": "round_prefer_ceil"}, [0, 4, 4, 8]),
        ({"scales": 1.7, "nearest_mode": "pytorch"}, [0, 0, 4, 4, 8]),
        ({"sizes": 6, "mode": "linear"}, [0, 1, 3, 5, 7, 8]),
        ({"sizes": 5, "mode": "linear", "coordinate_transformation_mode": "align_corners"}, [0, 2, 4, 6, 8]),
        # The weights of a point halfway between two others are -3/32 and 19/32.
        (
            {"scales": 2, "mode": "cubic", "coordinate_transformation_mode": "asymmetric"},
            [0, 1.625, 4, 6.375, 8, 8.375],
        ),
    ],
)
def test_resize(arguments, expected):
    assert_allclose(apply(lambda b, x: resize(b, x, **arguments), f32(0, 4, 8)), expected, atol=1e-5)


def test_resize_at_opset_10_rounds_as_torch_unless_told_otherwise():
    def build(b, x, **attributes):
        y = b.aiOnnx.resize([x, b.aiOnnx.constant(f32(0.51))])
        for name, value in attributes.items():
            b.addNodeAttribute(name, value, {y})
        return y

    x = np.arange(6, dtype=np.float32)
    assert apply(build, x, opset=10).tolist() == [0, 1, 3]
    assert apply(lambda b, x: build(b, x, nearest_mode="round_prefer_floor"), x, opset=10).tolist() == [0, 2, 4]


def test_resize_works_out_its_size_in_float32():
    assert apply(lambda b, x: resize(b, x, 0.7), np.ones(10, np.float32)).shape == (7,)


def test_lrn_of_even_size_reaches_further_up_than_down():
    result = apply(lambda b, x: b.aiOnnx.lrn([x], 2, alpha=2.0, beta=1.0, bias=0.0), f32(1, 2, 3).reshape(1, 3, 1))
    assert_allclose(result.ravel(), [1 / 5, 2 / 13, 3 / 9], rtol=1e-6)


@pytest.mark.parametrize(("auto_pad", "corner"), [("NOTSET", np.s_[:2, :2]), ("SAME_UPPER", np.s_[1:, 1:])])
def test_conv_transpose_cuts_an_odd_excess_from_the_end_unless_same_upper(auto_pad, corner):
    def build(b, *inputs):
        y = b.aiOnnx.convtranspose(inputs, output_shape=[2, 2])
        b.addNodeAttribute("auto_pad", auto_pad, {y})
        return y

    full = np.array([[1, 3, 2], [4, 10, 6], [3, 7, 4]])
    assert_array_equal(apply(build, f32([[[1, 2], [3, 4]]]), np.ones((1, 1, 2, 2), np.float32))[0, 0], full[corner])


def test_recurrent_ops_take_their_size_from_the_weights_and_treat_lengths_as_popart_does():
    x = np.ones((3, 1, 1), np.float32)

    def outputs(op, gates, *lengths):
        b = builder()
        weights = b.aiOnnx.constant(np.ones((1, gates, 1), np.float32))
        inputs = [b.addInputTensor(popart.TensorInfo(x)), weights, weights, "", *map(b.aiOnnx.constant, lengths)]
        ids = getattr(b.aiOnnx, op)(inputs, 2)
        return [value.ravel().tolist() for value in run(session(b, ids), {inputs[0]: x}).values()]

    assert outputs("rnn", 1)[0][:2] == pytest.approx([np.tanh(1), np.tanh(1 + np.tanh(1))])
    assert outputs("gru", 3, np.int32([1])) == outputs("gru", 3)
    assert outputs("lstm", 4, np.int32([1])) == [[outputs("lstm", 4)[0][0], 0, 0], [0]]


def lstm(b, x, **attributes):
    weights = b.aiOnnx.constant(np.ones((1, 4, 1), np.float32))
    return b.aiOnnx.lstm([x, weights, weights], 1, **attributes)[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.aiOnnx.reducesum([x], axes=[-4]), "axis -4 is out of range"),
        (lambda b, x: b.aiGraphcore.reverse([x], [-1]), "not distinct axes counted from 0"),
        (lambda b, x: b.aiGraphcore.reverse([x], [1, 1]), "not distinct axes"),
        (lambda b, x: b.aiOnnx.randomnormal([2], seed=1.0), "seed must be left out"),
        (lambda b, x: lstm(b, x, clip=1.0), "clip must be left out"),
        (lambda b, x: lstm(b, x, direction="reverse"), "direction must be left out or 'forward'"),
        (lambda b, x: lstm(b, x, activations=["Sigmoid", "Tanh", "Relu"]), "must be the same"),
        (lambda b, x: lstm(b, x, activations=["Elu"]), "must be Relu, Sigmoid or Tanh"),
        (lambda b, x: lstm(b, x, hidden_size=2), "hidden_size does not match"),
        (lambda b, x: b.aiGraphcore.scatterreduce([x, x], 1, axis=3), "axis 3 is out of range"),
        (lambda b, x: b.aiGraphcore.scatterreduce([x, x], 0), "axis_size must be above 0"),
        (lambda b, x: b.aiGraphcore.histogram, "aiGraphcore.histogram is not in the simulator"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(popart.popart_exception, match=message):
        apply(build, np.ones((1, 1, 1), np.float32))


def test_random_ops_follow_the_seed_and_differ_from_each_other():
    b = builder()
    normal, other = (b.aiOnnx.randomnormal([4000], mean=2.0, scale=3.0) for _ in range(2))
    uniform = b.aiOnnx.randomuniform([4000], low=-1.0, high=5.0)
    made = session(b, [normal, other, uniform])

    def draw(seed):
        made.setRandomSeed(seed)
        return run(made, {})

    first, following, again = draw(1), run(made, {}), draw(1)
    assert_array_equal(first[normal], again[normal])
    assert not any(np.array_equal(first[normal], x) for x in (first[other], following[normal], draw(2)[normal]))
    assert_allclose(
        [first[normal].mean(), first[normal].std(), first[uniform].min(), first[uniform].max()],
        [2, 3, -1, 5],
        atol=0.15,
    )


@pytest.mark.parametrize(
    ("reduction", "expected"), [("Sum", [-5, 0, 4]), ("Max", [-2, 0, 4]), ("Min", [-3, 0, 4]), ("Mul", [6, 1, 4])]
)
def test_scatter_reduce_without_initial_values(reduction, expected):
    def build(b, *inputs):
        return b.aiGraphcore.scatterreduce(inputs, 3, reduction=popart.ScatterReduction[reduction])

    assert apply(build, f32([-2, 4, -3], [-2, 4, -3]), np.uint32([0, 2, 0])).tolist() == [expected] * 2


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x: b.aiGraphcore.reshape(x, [-1, 2]), [[1, 2], [3, 4]]),
        (lambda b, x: b.aiGraphcore.slice([x], [-1], [-5], [0]), [1, 2, 3]),
        (lambda b, x: b.aiGraphcore.scaledadd([x, x], 2.0, 0.5), [2.5, 5, 7.5, 10]),
        (
            lambda b, x: b.aiGraphcore.depthtospace([b.aiGraphcore.reshape(x, [1, 4, 1, 1])], 2, "CRD"),
            [[[[1, 2], [3, 4]]]],
        ),
        (
            lambda b, x: b.aiOnnx.add([x, b.aiGraphcore.init([4], popart.DataType.FLOAT, popart.InitType.Zero)]),
            [1, 2, 3, 4],
        ),
    ],
)
def test_graphcores_own_forms(build, expected):
    assert apply(build, f32(1, 2, 3, 4)).tolist() == expected


def test_bitwise_xnor():
    assert apply(lambda b, *x: b.aiGraphcore.bitwisexnor(x), np.int32([12, -1]), np.int32([10, 5])).tolist() == [-7, 5]


def test_batch_normalization_of_an_empty_tensor():
    def build(b, x, channels):
        return b.aiOnnx.batchnormalization([x, *[channels] * 4], 1)[0]

    assert apply(build, np.ones((0, 2, 1), np.float32), f32(1, 1)).shape == (0, 2, 1)


def test_an_input_may_feed_two_ipus_of_a_pipeline():
    b = builder()
    x = y = b.addInputTensor("FLOAT", [1])
    for number in range(2):
        with b.virtualGraph(number), b.pipelineStage(number), b.outlineAttributes({}):
            y = b.aiOnnx.add([x, y])
            assert (b.getVirtualGraph(), b.getPipelineStage(), b.getVirtualGraph(y)) == (number,) * 3
    made = session(b, [y], batches=2, ipus=2, **PIPELINE)
    assert run(made, {x: f32(1, 2)})[y].tolist() == [[3], [6]]


def test_only_an_explicit_pipeline_may_have_one_ipu():
    def build(b, x):
        with b.virtualGraph(0):
            return b.aiOnnx.neg([x])

    explicit = options()
    explicit.enableExplicitIR(True)
    chosen = {name: value for name, value in vars(explicit).items() if value is True}
    assert apply(build, f32(1), **chosen, **PIPELINE).tolist() == [-1]
    with pytest.raises(popart.popart_exception, match="more than one IPU"):
        apply(build, f32(1), **PIPELINE)


def test_graphcores_batch_normalization_always_keeps_the_unbiased_variance():
    def variance(opset):
        def build(b, x, ones):
            return getattr(b, opset).batchnormalization([x, *[ones] * 4], 5, momentum=0)[2]

        return apply(build, f32([[1, 3]]), f32(1)).item()

    assert (variance("aiOnnx"), variance("aiGraphcore")) == (1, 2)


def test_dynamic_updates_on_two_axes():
    def updated(op, *arrays):
        return apply(lambda b, *x: getattr(b.aiGraphcore, op)(x, [1, 0], [2, 1]), ones, np.uint32([1, 1]), *arrays)

    ones = np.ones((2, 3), np.float32)
    assert updated("dynamicupdate", f32([5, 6])).tolist() == [[1, 1, 1], [1, 5, 6]]
    assert updated("dynamicadd", f32([5, 6])).tolist() == [[1, 1, 1], [1, 6, 7]]
    assert updated("dynamiczero").tolist() == [[1, 1, 1], [1, 0, 0]]


def test_every_n_counts_micro_batches_and_not_weight_updates():
    b = builder()
    x = b.addInputTensor("FLOAT", [])
    loss = b.aiOnnx.mul([x, b.addInitializedInputTensor(np.float32(1))])
    flow = popart.DataFlow(2, {x: popart.AnchorReturnType("EveryN", 2)})
    settings = options(enableGradientAccumulation=True, accumulationFactor=3)
    device = popart.DeviceManager().createCpuDevice()
    made = popart.TrainingSession(b.getModelProto(), flow, loss, popart.ConstSGD(1), device, userOptions=settings)
    made.prepareDevice()
    made.weightsFromHost()
    assert run(made, {x: f32(1, 2, 3, 4, 5, 6)})[x].tolist() == [2, 4, 6]


@pytest.mark.parametrize(("caching", "expected"), [(True, [2, 2]), (False, [2, 3])])
def test_weights_to_host_changes_what_weights_from_host_sends_only_without_caching(caching, expected):
    b = builder()
    count = b.addInitializedInputTensor(f32(1))
    y = b.aiGraphcore.copyvarupdate([count, b.aiOnnx.add([count, b.aiOnnx.constant(f32(1))])])
    made = session(b, [y], constantWeights=False, enableVariablesCaching=caching)
    first = run(made, {})[y].item()
    made.weightsToHost()
    made.weightsFromHost()
    assert [first, run(made, {})[y].item()] == expected
