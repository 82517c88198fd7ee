"""The rules on shapes and attributes that ONNX's node tests leave out, against ONNX Runtime or NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import ipu
from support.onnx_models import assert_imports_faithfully, assert_same, one_node, parse, run_imported, run_original

FLAG = st.integers(0, 1)
THOROUGH = settings(max_examples=80)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def same_as_onnxruntime(op, feeds, constants=(), atol=1e-5, **options):
    assert_imports_faithfully(one_node(op, feeds, constants, **options), feeds, atol=atol)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def test_softmax_of_opset_13_is_over_one_axis_and_that_of_11_over_all_from_there():
    x = {"x": np.zeros((1, 2, 3), np.float32)}
    for opset, value in ((13, 1 / 2), (11, 1 / 6)):
        assert run_imported(one_node("Softmax", x, opset=opset, axis=1), x)["y0"] == pytest.approx(
            np.full((1, 2, 3), value)
        )


@pytest.mark.parametrize(
    ("opset", "attrs", "expected"),
    [
        (16, {}, [[5, 6], [9, 10]]),
        (16, {"coordinate_transformation_mode": "output_half_pixel"}, [[7.5, 8.5], [11.5, 12.5]]),
        (10, {}, [[7.5, 8.5], [11.5, 12.5]]),
    ],
)
def test_roi_align_in_both_coordinate_modes(opset, attrs, expected):
    feeds = {"x": np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), "rois": np.float32([[1, 1, 3, 3]])}
    sizes = {"output_height": 2, "output_width": 2, "sampling_ratio": 1}
    model = one_node("RoiAlign", feeds, [np.int64([0])], opset, **sizes, **attrs)
    np.testing.assert_allclose(run_imported(model, feeds)["y0"][0, 0], expected, rtol=1e-6)
    assert "RoiAlign" not in {node.op_type for node in ipu.compile(model).onnx.graph.node}


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_takes_each_box_from_its_own_picture(ratio):
    rois = np.float32([[0, 1, 9, 7], [3, 2, 14, 11], [5, 5, 6, 6]])
    feeds = {"x": normal(3, 2, 6, 8), "rois": rois, "pictures": np.int64([2, 0, 1])}
    same_as_onnxruntime("RoiAlign", feeds, output_height=2, output_width=3, spatial_scale=0.5, sampling_ratio=ratio)


@THOROUGH
@given(st.integers(1, 6), *[st.sampled_from([*range(-8, 9), 2**62, -(2**62)])] * 2, st.integers(-3, 3).filter(bool))
def test_slice(length, start, end, step):
    same_as_onnxruntime("Slice", {"x": normal(2, length)}, [np.int64([n]) for n in (start, end, -1, step)])


@THOROUGH
@given(
    st.sampled_from(["MaxPool", "AveragePool", "LpPool"]),
    *(pairs(7, 9), pairs(2, 3), pairs(1, 3), pairs(1, 2), pairs(0, 1), pairs(0, 1), FLAG, FLAG),
)
def test_pools(op, sizes, kernel, strides, dilations, before, after, ceil_mode, extra):
    assume(not (op == "AveragePool" and extra and ceil_mode) and not (op == "LpPool" and ceil_mode))
    attrs = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}
    attrs.update({"MaxPool": {"outputs": 1 + extra}, "AveragePool": {"count_include_pad": extra}}.get(op, {}))
    # Releases of ONNX Runtime differ on a last window that starts in the padding; test_torch.py has those.
    assume(not ceil_mode or max(strides) == 1 or not any(after))
    same_as_onnxruntime(op, {"x": normal(2, 2, *sizes)}, opset=19, ceil_mode=ceil_mode, **attrs)


@THOROUGH
@given(st.sampled_from(["Conv", "ConvTranspose"]), pairs(1, 3), pairs(1, 3), pairs(1, 2), st.data())
def test_convolutions(op, kernel, strides, dilations, data):
    attrs = {"strides": strides, "dilations": dilations, "group": 2}
    if data.draw(st.booleans()):
        assume(max(dilations) == 1 and (op == "Conv" or min(np.subtract(kernel, strides)) >= 0))
        attrs["auto_pad"] = data.draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attrs["pads"] = data.draw(pairs(0, 2)) + data.draw(pairs(0, 2))
        if op == "ConvTranspose":
            attrs["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    same_as_onnxruntime(op, {"x": normal(1, 4, 6, 7)}, [normal(4, 2, *kernel), normal(4)], **attrs)


@THOROUGH
@given(
    pairs(2, 7),
    pairs(2, 12),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.booleans(),
)
def test_resize(old, new, mode, positions, rounding, by_scale):
    target = [np.float32([1, 1, *(np.add(new, 0.4) / old)])] if by_scale else [None, np.int64([1, 2, *new])]
    assume(not (by_scale and old == new))  # ONNX Runtime then copies, whatever the scale
    attrs = {"mode": mode, "coordinate_transformation_mode": positions, "nearest_mode": rounding}
    same_as_onnxruntime("Resize", {"x": normal(1, 2, *old)}, [None, *target], **attrs)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_before_opset_11(op, opset, mode):
    same_as_onnxruntime(op, {"x": normal(1, 2, 4, 5)}, [np.float32([1, 1, 2, 1.7])], opset=opset, mode=mode)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ii", [(3, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,jk->ki", [(3, 2, 3), (2, 4)]),
        ("ij,ij->", [(1, 3), (2, 3)]),
        ("ab,cB", [(2, 1), (1, 3)]),
        ("bi,bi,bi->b", [(2, 3)] * 3),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_einsum(equation, shapes, dtype):
    feeds = {f"x{index}": (normal(*shape, seed=index) * 3).astype(dtype) for index, shape in enumerate(shapes)}
    result = run_imported(one_node("Einsum", feeds, equation=equation), feeds)
    assert_same(result, {"y0": np.einsum(equation, *feeds.values())}, atol=1e-4)


@THOROUGH
@given(st.sampled_from(["RNN", "GRU", "LSTM"]), st.sampled_from(["forward", "reverse", "bidirectional"]), st.data())
def test_recurrent_layers(op, direction, data):
    sides, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * 3
    lengths = data.draw(st.sampled_from([None, np.int32([4, 4]), np.int32([2, 4]), np.int32([3, 1])]))
    given = [normal(sides, gates, 5), normal(sides, gates, 3), normal(sides, 2 * gates), lengths, normal(sides, 2, 3)]
    attrs = {"direction": direction, "hidden_size": 3, **data.draw(st.sampled_from([{}, {}, {"clip": 0.7}]))}
    if op == "GRU":
        attrs["linear_before_reset"] = data.draw(FLAG)
    if op == "LSTM":
        given += [normal(sides, 2, 3, seed=1), data.draw(st.sampled_from([None, normal(sides, 9)]))]
        custom = {"activations": ["HardSigmoid", "Softsign", "Tanh"] * sides}
        custom.update(activation_alpha=[0.3] * sides, activation_beta=[0.4] * sides)
        attrs.update(data.draw(st.sampled_from([{}, {}, {"input_forget": 1}, custom])))
    same_as_onnxruntime(op, {"x": normal(4, 2, 5)}, given, outputs=2 + (op == "LSTM"), atol=1e-4, **attrs)


def test_a_plain_lstm_uses_poparts_op_once_for_each_direction():
    weights = [normal(2, 12, 5), normal(2, 12, 3)]
    model = one_node("LSTM", {"x": normal(50, 1, 5)}, weights, direction="bidirectional", hidden_size=3)
    nodes = [node for node in ipu.compile(model).onnx.graph.node if node.op_type == "LSTM"]
    assert [{item.name for item in node.attribute} for node in nodes] == [{"__available_memory", "hidden_size"}] * 2


@given(hnp.array_shapes(min_dims=1, max_dims=3, max_side=4), st.data())
def test_gathers_and_scatters_with_negative_indices(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    smaller = [data.draw(st.integers(1, size)) for size in shape]
    indices = data.draw(hnp.arrays(np.int64, smaller, elements=st.integers(-shape[axis], shape[axis] - 1)))
    feeds = {"x": normal(*shape), "indices": indices}
    same_as_onnxruntime("Gather", feeds, axis=axis)
    same_as_onnxruntime("GatherElements", feeds, axis=axis)
    reduction = data.draw(st.sampled_from(["add", "mul", "max", "min"]))
    same_as_onnxruntime("ScatterElements", {**feeds, "updates": normal(*smaller)}, axis=axis, reduction=reduction)


@given(st.sampled_from(["constant", "edge", "reflect", "wrap"]), pairs(0, 7), pairs(0, 7))
def test_pad_even_by_more_than_the_axis(mode, before, after):
    x = {"x": normal(3, 4)}
    result = run_imported(one_node("Pad", x, [np.int64(before + after)], opset=19, mode=mode), x)
    assert_same(result, {"y0": np.pad(x["x"], list(zip(before, after)), mode)})


def test_integers_stay_exact_beyond_what_float32_holds():
    big = 2**24 + 1
    text = """g (int64[2,2] a, int64[4] e) => (product, padded, power) {
        product = MatMul(a, w)  padded = Pad(e, pads, fill)  power = Pow(base, e) }"""
    model = parse(
        text, w=np.int64([[big], [1]]), pads=np.int64([1, 0]), fill=np.int64(big), base=np.int64([3, -1, 0, 2])
    )
    result = run_imported(model, {"a": np.int64([[1, 2], [3, 4]]), "e": np.int64([19, 33, 32, -1])})
    assert result["product"].tolist() == [[big + 2], [3 * big + 4]]
    assert result["padded"][0] == big
    assert result["power"].tolist() == [3**19, -1, 0, 0]


def test_quantised_products_are_exact_on_long_axes():
    rng = np.random.default_rng(0)
    a, b = rng.integers(200, 256, (2, 2001), np.uint8), rng.integers(200, 256, (2001, 3), np.uint8)
    result = run_imported(one_node("MatMulInteger", {"a": a}, [b]), {"a": a})
    assert_same(result, {"y0": a.astype(np.int32) @ b.astype(np.int32)})
    x, w = rng.integers(200, 256, (1, 140, 4, 4), np.uint8), rng.integers(200, 256, (4, 70, 3, 3), np.uint8)
    same_as_onnxruntime("ConvInteger", {"x": x}, [w, np.uint8(3)], group=2, pads=[1, 1, 1, 1])


def test_asinh_of_large_negative_numbers_avoids_poparts_cancellation():
    x = {"x": np.float32([-1e4, 0, 3])}
    nodes = ipu.compile(one_node("Asinh", x)).subgraph().model.nodes
    (asinh,) = (node for node in nodes if node.op == "Asinh")
    assert [node.op for node in nodes if node.outputs == asinh.inputs] == ["Abs"]
    same_as_onnxruntime("Asinh", x)


@pytest.mark.parametrize(
    ("op", "opset", "attrs"),
    [
        ("Clip", 7, {"min": -0.5}),
        ("Clip", 7, {"min": -0.5, "max": 0.25}),
        ("Pad", 7, {"pads": [0, 1, 0, 0, 0, 2], "value": 1.5}),
        ("Slice", 9, {"starts": [1], "ends": [1000], "axes": [2]}),
        ("Split", 7, {"split": [1, 2], "axis": 1, "outputs": 2}),
        ("TopK", 9, {"k": 2, "outputs": 2}),
        ("ReduceSum", 11, {"axes": [0, 2], "keepdims": 0}),
        ("Unsqueeze", 11, {"axes": [-1, 0]}),
        ("LogSoftmax", 7, {}),
        ("Hardmax", 11, {}),
        ("Dropout", 7, {"ratio": 0.3}),
    ],
)
def test_attributes_that_later_became_inputs(op, opset, attrs):
    same_as_onnxruntime(op, {"x": normal(2, 3, 4)}, opset=opset, **attrs)


@given(st.integers(0, 100), st.integers(1, 2), st.integers(1, 3), st.sampled_from([2, 2**63 - 1]))
def test_nms_gives_onnx_rows_and_then_padding(seed, batch, classes, most):
    corners = np.abs(normal(batch, 12, 2, seed=seed))
    feeds = {"boxes": np.concatenate([corners, corners + 1], -1), "scores": normal(batch, classes, 12, seed=seed)}
    model = one_node("NonMaxSuppression", feeds, [np.int64([most]), np.float32([0.4]), np.float32([-0.5])])
    rows, expected = run_imported(model, feeds)["y0"], run_original(model, feeds)["y0"]
    assert rows.shape == (batch * classes * min(most, 12), 3)
    assert rows.tolist() == expected.tolist() + [[-1] * 3] * (len(rows) - len(expected))
