"""What PopART accepts and refuses: opsets, ops, dtypes and constant inputs."""

import numpy as np
import onnx
import pytest

from ipu.sim import popart
from support.graphs import normal
from support.popart_scripts import apply, builder, longs, run, session

X = normal(2, 3)
IMAGE = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)


def refused(message):
    return pytest.raises(popart.popart_exception, match=message)


def test_the_default_is_opset_10_and_ir_version_4():
    b = popart.Builder()
    b.aiOnnx.relu([b.addInputTensor("FLOAT", [1])])
    model = onnx.load_from_string(b.getModelProto())
    assert (model.opset_import[0].version, model.ir_version) == (10, 4)
    with pytest.raises(RuntimeError, match="already opset 10"):
        b.aiOnnxOpset11.relu(["input"])


def test_opsets_need_both_domains_and_stop_at_11():
    with pytest.raises(KeyError, match="ai.graphcore"):
        popart.Builder(opsets={"ai.onnx": 11})
    with refused("6 to 11, not 12"):
        builder(12)


def test_only_the_builder_checks_the_ir_version_and_a_session_checks_the_opset():
    b = builder()
    y = b.aiOnnx.relu([b.addInputTensor("FLOAT", [1])])
    model = onnx.load_from_string(b.getModelProto())
    arguments = popart.DataFlow(1, [y]), popart.DeviceManager().createCpuDevice()
    model.ir_version = 7
    with refused("IR version 7"):
        popart.Builder(model.SerializeToString())
    assert popart.InferenceSession(model.SerializeToString(), *arguments).getInfo(y).shape() == [1]
    model.opset_import[0].version = 13
    with refused("not 13"):
        popart.InferenceSession(model.SerializeToString(), *arguments)


def test_a_missing_op_builds_and_fails_at_the_session_with_every_other():
    b = builder()
    x = b.addInputTensor("BOOL", [2])
    outputs = [b.aiOnnx.logical_xor([x, x]), b.aiOnnx.nonzero([x]), *b.customOp("Mine", 1, "me", [x], {})]
    with refused(r"(?s)No class for ai.onnx.Xor.*No class for ai.onnx.NonZero.*No class for me.Mine"):
        session(b, outputs)


def test_strict_op_versions():
    def upsample(b, x):
        return b.aiOnnx.upsample([x, b.aiOnnx.constant(np.array([1, 1, 2, 2], np.float32))])

    np.testing.assert_array_equal(apply(upsample, IMAGE, opset=9), IMAGE.repeat(2, 2).repeat(2, 3))
    with refused("No class for ai.onnx.Upsample at opset 10"):
        apply(upsample, IMAGE, opset=10)


def test_older_opsets_take_attributes_where_11_takes_inputs():
    def build(b, x):
        padded = b.aiOnnx.pad([b.aiOnnx.clip([x], max=0.5, min=-0.5)], [0, 1, 0, 0], value=7)
        return b.aiOnnx.topk([b.aiOnnx.slice([padded], ends=[3], starts=[0], axes=[1])], k=2)[0]

    expected = np.stack([[7, 7], X.clip(-0.5, 0.5)[:, :2].max(1)], 1)
    np.testing.assert_array_equal(apply(build, X, opset=9), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"])
def test_device_types(dtype):
    x = np.array([[0, 1], [100, 3]]).astype(dtype)
    result = apply(lambda b, x: b.aiOnnx.transpose([x]), x)
    assert result.dtype == dtype and (result == x.T).all()


@pytest.mark.parametrize("dtype", ["INT64", "UINT64", "DOUBLE"])
def test_64_bit_inputs_and_casts_fail_at_lowering(dtype):
    b = builder()
    outputs = b.aiOnnx.identity([b.addInputTensor(dtype, [1])]), b.aiOnnx.cast([b.addInputTensor("FLOAT", [1])], dtype)
    for output in outputs:
        flow = popart.DataFlow(1, [output])
        made = popart.InferenceSession(b.getModelProto(), flow, popart.DeviceManager().createCpuDevice())
        with refused("Poplar has no type"):
            made.prepareDevice()


def test_int64_constants_are_narrowed_if_they_fit():
    assert apply(lambda b, x: b.aiOnnx.gather([x, longs(b, 1)]), X).tolist() == X[1:].tolist()
    with refused("does not fit int32"):
        apply(lambda b, x: b.aiOnnx.gather([x, longs(b, 2**40)]), X)


def test_host_inputs_must_have_the_tensors_dtype():
    b = builder()
    ids, x = b.addInputTensor("INT32", [1]), b.addInputTensor("FLOAT16", [1])
    made = session(b, [b.aiOnnx.identity([ids], "y"), b.aiOnnx.identity([x])])
    good = {ids: np.array([2**32 + 5]), x: np.ones(1, np.float16)}
    with pytest.warns(UserWarning, match="truncated"):
        assert run(made, good)["y:0"] == 5
    with refused("is float32, but the tensor is float16"):
        run(made, {ids: np.ones(1, np.int32), x: np.ones(1, np.float32)})


def test_float64_is_refused_everywhere():
    for use in (
        builder().addInitializedInputTensor,
        builder().aiOnnx.constant,
        lambda a: popart.PyStepIO({"x": a}, {}),
    ):
        with refused("float64"):
            use(np.ones(2))


def test_host_outputs_are_raw_bytes():
    b = builder()
    x = b.addInputTensor("FLOAT", [2, 3])
    y = b.aiOnnx.identity([x])
    wrong = np.zeros((2, 3), np.int32)
    session(b, [y]).run(popart.PyStepIO({x: X}, {y: wrong}))
    np.testing.assert_array_equal(wrong, X.view(np.int32))


def test_indices_are_int32():
    for build, expected in (
        (lambda b, x: b.aiOnnx.argmax([x], 1, 0), X.argmax(1)),
        (lambda b, x: b.aiOnnx.argmin([x], 1, 0), X.argmin(1)),
        (lambda b, x: b.aiOnnx.topk([x, longs(b, 1)], 1)[1], X.argmax(1)[:, None]),
    ):
        result = apply(build, X)
        assert result.dtype == np.int32 and result.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "build",
    [
        lambda o, x, n, f: o.reshape([x, n]),
        lambda o, x, n, f: o.expand([x, n]),
        lambda o, x, n, f: o.slice([x, n, n]),
        lambda o, x, n, f: o.topk([x, n])[0],
        lambda o, x, n, f: o.tile([x, n]),
        lambda o, x, n, f: o.pad([x, n]),
        lambda o, x, n, f: o.clip([x, f, f]),
        lambda o, x, n, f: o.resize([x, f, f]),
        lambda o, x, n, f: o.onehot([n, n, f]),
        lambda o, x, n, f: o.cumsum([x, n]),
        lambda o, x, n, f: o.constantofshape([n]),
    ],
)
def test_inputs_that_must_be_constant(build):
    with refused("be a constant"):
        apply(lambda b, *ids: build(b.aiOnnx, *ids), X, np.ones(2, np.int32), np.ones(2, np.float32))


def test_shape_arithmetic_is_folded():
    def build(b, x):
        o = b.aiOnnx
        columns = o.mul([o.gather([o.shape([x]), longs(b, 1)]), longs(b, 2)])
        return o.reshape([x, o.concat([columns, longs(b, -1)], 0)])

    np.testing.assert_array_equal(apply(build, X), X.reshape(6, 1))


def test_open_dimensions_need_input_shape_info():
    b = builder()
    y = b.aiOnnx.relu([b.addInputTensor("FLOAT", [1], "x")])
    model = onnx.load_from_string(b.getModelProto())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    arguments = model.SerializeToString(), popart.DataFlow(1, [y]), popart.DeviceManager().createCpuDevice()
    with refused("'x' has no fixed shape"):
        popart.InferenceSession(*arguments)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [5]))
    assert popart.InferenceSession(*arguments, shapes).getInfo(y).shape() == [5]


def test_slice_steps():
    def stepped(step):
        return lambda b, x: b.aiOnnx.slice([x, *(longs(b, value) for value in (2, -9, 1, step))])

    np.testing.assert_array_equal(apply(stepped(-1), X), X[:, ::-1])
    with refused("Slice2SliceSubsample"):
        apply(stepped(-2), X)
    patterns = popart.Patterns().enablePattern("Slice2SliceSubsample", True)
    np.testing.assert_array_equal(apply(stepped(-2), X, patterns=patterns), X[:, ::-2])


def test_limits_are_read_as_float32_whatever_the_tensor_is():
    def clip(dtype):
        return apply(lambda b, x: b.aiOnnx.clip([x, b.aiOnnx.constant(np.array(0, dtype))]), X.astype(np.float16))

    np.testing.assert_array_equal(clip(np.float32), X.astype(np.float16).clip(0))
    with refused("must be float32"):
        clip(np.float16)


def test_conv_transpose_has_no_dilation():
    with refused("dilations must be 1"):
        apply(lambda b, x: b.aiOnnx.convtranspose([x, x], dilations=[2, 2]), IMAGE)


def test_pooling_limits():
    with refused("dilations must be 1"):
        apply(lambda b, x: b.aiOnnx.maxpool([x], 1, [2, 2], dilations=[2, 2])[0], IMAGE)
    with refused("count_include_pad"):
        apply(lambda b, x: b.aiOnnx.averagepool([x], [2, 2], count_include_pad=1), IMAGE)


def test_a_negative_gather_index_does_not_wrap():
    with pytest.raises(popart.poplar_runtime_error, match="'pick' was given the index -1, outside 0 to 1"):
        apply(lambda b, x, i: b.aiOnnx.gather([x, i], 0, "pick"), X, np.array([-1], np.int32))


def test_softmax_flattens_at_its_axis():
    np.testing.assert_allclose(apply(lambda b, x: b.aiOnnx.softmax([x], 1), np.zeros((1, 2, 3), np.float32)), 1 / 6)


def test_roi_align_has_no_half_pixel_shift_and_no_adaptive_sampling():
    arrays = IMAGE, np.array([[1, 1, 3, 3]], np.float32), np.zeros(1, np.int32)

    def align(**options):
        return apply(lambda b, *ids: b.aiOnnx.roialign(list(ids), output_height=2, output_width=2, **options), *arrays)

    assert align()[0, 0].tolist() == [[7.5, 8.5], [11.5, 12.5]]
    with refused("sampling_ratio"):
        align(sampling_ratio=0)


def test_float16_is_rounded_after_every_op():
    x = np.array([300, 1 + 2**-10], np.float16)
    with np.errstate(over="ignore"):
        expected = x * x / x
    assert expected[0] == np.inf
    with pytest.warns(UserWarning, match="float16 overflowed in Mul"):
        np.testing.assert_array_equal(apply(lambda b, x: b.aiOnnx.div([b.aiOnnx.mul([x, x]), x]), x), expected)


@pytest.mark.parametrize("value", [(1, 2), np.int64(1), np.float32(1), [1, 2.0]])
def test_custom_op_attributes_must_be_plain(value):
    b = builder()
    with refused("attribute 'k'"):
        b.customOp("Mine", 1, "me", [b.addInputTensor("FLOAT", [1])], {"k": value})


def test_what_the_simulator_lacks_names_itself():
    for use, name in (
        (lambda: popart.RemoteSetup, "RemoteSetup"),
        (lambda: popart.SessionOptions().experimentalSettings, "experimentalSettings"),
    ):
        with refused(name):
            use()
    with refused("enableNonStableSoftmax"):
        apply(lambda b, x: b.aiOnnx.relu([x]), X, enableNonStableSoftmax=True)
