"""Whole graphs: names, shapes, folding, narrowing, control flow, functions and PopART's own nodes."""

import numpy as np
import onnx
import pytest

import ipu
from ipu import builder as bF
from ipu.compiler.importer import import_onnx
from ipu.compiler.importer.problems import UnsupportedModel
from support.onnx_models import assert_imports_faithfully, assert_same, parse, run_imported

X = {"x": np.float32([[1, -2, 3], [-4, 5, 6]])}
OPEN = "g (float[N,3] x, int64[N] ids, float[2] unused) => (y, x) { rows = Gather(x, ids) y = Relu(rows) }"


def ops(graph):
    return [node.op for node in graph.model.nodes]


def test_inputs_and_outputs_keep_their_names_and_one_symbol_fixes_every_input():
    feeds = {**X, "ids": np.int64([-1, 0]), "unused": np.zeros(2, np.float32)}
    result = run_imported(parse(OPEN), feeds, shapes={"x": (2, 3)})
    assert_same(result, {"y": np.float32([[0, 5, 6], [1, 0, 3]]), "x": X["x"]})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r"(?s)Input at 'x'.*--shape x=N,3.*Input at 'ids'"),
        ({"X": (2, 3)}, r"given for 'X', but the model's inputs are 'x' \[N,3\]"),
        ({"x": (2, 4)}, r"declares 'x' as \[N,3\], which \[2,4\] does not fit"),
        ({"x": (2, 3, 1)}, "does not fit"),
        ({"x": (-1, 3)}, "must be a list of sizes"),
    ],
)
def test_open_or_unfitting_shapes_are_refused(shapes, message):
    with pytest.raises(ipu.Error, match=message):
        import_onnx(parse(OPEN), shapes)


def test_shape_arithmetic_folds_away_and_dead_nodes_do_not_matter():
    text = """g (float[N,3] x) => (y) {
        dead = NonZero(x)  only_for_its_shape = Exp(x)  shape = Shape(only_for_its_shape)
        size = ReduceProd(shape)  huge = Mul(size, big)  again = Div(huge, big)  y = Reshape(x, again) }"""
    graph = import_onnx(parse(text, big=np.int64(2**40)), {"x": (2, 3)})
    assert ops(graph) == ["Reshape"]
    assert graph.subgraphs["default"][0]["y"].shape == (6,)


def test_nonzero_of_a_constant_folds():
    text = "g (float[2,3] x) => (y) { at = NonZero(mask) y = Gather<axis=1>(x, at) }"
    assert_imports_faithfully(parse(text, mask=np.array([True, False, True])), X)


def test_nodes_may_come_in_any_order_and_the_model_is_not_changed():
    model = parse("g (float[2,3] x) => (y) { y = Neg(h) h = Relu(x) }")
    before = model.SerializeToString()
    assert_same(run_imported(model, X), {"y": -np.maximum(X["x"], 0)})
    assert model.SerializeToString() == before


def test_weights_become_variables_and_a_tied_one_is_stored_once():
    text = (
        "g (int64[2] ids) => (y) { h = Gather(table, ids) back = Transpose(table) z = MatMul(h, back) y = Mul(z, s) }"
    )
    model = parse(text, table=np.arange(40, dtype=np.float32).reshape(10, 4), s=np.float32(2))
    assert list(import_onnx(model).model.variables) == ["table"]
    assert_imports_faithfully(model, {"ids": np.int64([3, 9])})


def test_a_broadcast_constant_is_stored_small():
    text = "g (float[512,512] x) => (y) { wide = Expand(row, shape) y = Add(x, wide) }"
    model = import_onnx(parse(text, row=np.ones(512, np.float32), shape=np.int64([512, 512]))).model
    assert sum(array.nbytes for array in (*model.variables.values(), *model.constants.values())) < 4096


def test_an_empty_output_does_not_rest_on_an_empty_constant_which_popart_would_drop():
    model = parse("g (float[2,3] x) => (y) { y = Slice(x, one, one) }", one=np.int64([1]))
    assert all(array.size for array in import_onnx(model).model.constants.values())
    assert_imports_faithfully(model, X)


def test_lowered_nodes_are_named_after_their_source():
    model = parse("g (float[2,3] x) => (y) { y = HardSwish(x) }")
    model.graph.node[0].name = "/encoder/layer.3/act"
    assert {node.name.rpartition("/")[0] for node in import_onnx(model).model.nodes} == {"encoder/layer.3/act"}


def test_64_bit_types_are_narrowed():
    text = "g (double[2,3] x) => (y, z) { y = Mul(x, half) whole = Cast<to=7>(y) z = Slice(whole, one, end) }"
    model = parse(text, half=np.float64(0.5), one=np.int64([1]), end=np.int64([2**63 - 1]))
    assert_imports_faithfully(model, {"x": X["x"].astype(np.float64)})


@pytest.mark.parametrize(("kind", "value"), [("int64", np.int64(2**31)), ("double", np.float64(1e300))])
def test_a_constant_that_does_not_fit_32_bits_is_refused(kind, value):
    with pytest.raises(UnsupportedModel, match="Add at 'y': the constant 'c' holds .*does not fit"):
        import_onnx(parse(f"g ({kind}[2] x) => (y) {{ y = Add(x, c) }}", c=value))


def test_bfloat16_is_refused_and_never_read_as_integers():
    model = parse("g (float[2] x) => (y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], [1.0, 2.0]))
    with pytest.raises(UnsupportedModel, match="no type bfloat16"):
        import_onnx(model)


def test_one_error_names_every_op_that_cannot_be_lowered():
    model = parse("g (float[2,2] x) => (y, z) { d = Det(x) at = NonZero(x) y = Add(d, d) z = Unique(at) }")
    for node in model.graph.node:
        node.name = f"my_{node.op_type}"
    with pytest.raises(ipu.Error, match="(?s)Det at 'my_Det'.*NonZero at 'my_NonZero'.*Unique at 'my_Unique'"):
        ipu.compile(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Reshape(x, n)", "Reshape at 'y': its `shape` depends on the data"),
        ("y = TopK(x, n)", "its `k` depends on the data"),
        ("y = Relu<sharpness=2>(x)", "its attribute `sharpness` is not supported"),
        ("y = Cast<to=8>(x)", "no type string"),
        ("y = MatMul(x, x)", "MatMul at 'y'.*inner sizes 3 and 2"),
        ("y = Dropout(x, , yes)", "training mode"),
        ("y = com.microsoft.FastGelu(x)", "ONNX Runtime's own op"),
        ("y = mine.Thing(x)", "custom_ops.load"),
        ("y = RandomNormalLike<seed=1.0>(x)", "seed"),
        ("y = SplitToSequence(x)", "Output at 'y': it is a sequence"),
        ("z = Div(zero, zero) y = Add(n, z)", "divides an integer by zero"),
    ],
)
def test_refusals_name_the_node_and_the_reason(body, message):
    text = f"g (float[2,3] x, int64[1] n) => (y) {{ {body} }}"
    with pytest.raises(UnsupportedModel, match=message):
        import_onnx(parse(text, domains=["mine", "com.microsoft"], yes=True, zero=np.int64(0)))


def test_random_numbers_are_drawn_on_the_device():
    graph = import_onnx(parse("g (float[4000] x) => (y) { y = RandomNormalLike<mean=3.0, scale=0.5>(x) }"))
    with ipu.Session(graph, device="sim") as session:
        first, second = (session.run({})["y"] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((3, 0.5), abs=0.06)
    assert (first != second).any()


BRANCHES = """g (float[2,3] x, bool c) => (y) { y = If(%s) <
    then_branch = a () => (float[2,3] t) { t = Neg(x) }, else_branch = b () => (e) { e = %s(x) }> }"""


def test_a_known_condition_keeps_one_branch():
    assert ops(import_onnx(parse(BRANCHES % ("yes", "NonZero"), yes=True))) == ["Neg"]


@pytest.mark.parametrize("condition", [True, False])
def test_a_condition_on_the_data_selects(condition):
    assert_imports_faithfully(parse(BRANCHES % ("c", "Relu")), {**X, "c": np.array(condition)})


def test_branches_of_different_shapes_are_refused():
    with pytest.raises(UnsupportedModel, match=r"shape \[2, 3\] or \[3, 2\], depending on the data"):
        import_onnx(parse(BRANCHES % ("c", "Transpose")))


DOUBLING = """g (float x) => (y) { y = Loop(trips, yes, x) <body = b (int64 i, bool c, float v) => (bool on, float w) {
    w = Add(v, v)  on = Less(w, limit) }> }"""


@pytest.mark.parametrize("start", [0.01, 1.0, 50.0])
def test_a_loop_that_ends_early_on_the_data_keeps_its_state(start):
    model = parse(DOUBLING, trips=np.int64(6), yes=True, limit=np.float32(10))
    assert_imports_faithfully(model, {"x": np.array(start, np.float32)})


def test_a_while_loop_with_no_bound_runs_until_the_data_ends_it():
    model = parse(DOUBLING, trips=np.int64(2**63 - 1), yes=True, limit=np.float32(10))
    assert run_imported(model, {"x": np.array(0.75, np.float32)})["y"] == 12


def test_scan_along_other_axes_and_directions():
    text = """g (float[2,3] x) => (last, all) { last, all = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Add(s, v) u = Neg(t) }> }"""
    assert_imports_faithfully(parse(text, zero=np.zeros(2, np.float32)), X)


def test_sequences_of_fixed_length():
    text = """g (float[2,3] x) => (y, z) {
        parts = SplitToSequence<axis=1, keepdims=0>(x)  fewer = SequenceErase(parts, one)  z = SequenceAt(parts, one)
        more = SequenceInsert(fewer, z)  y = ConcatFromSequence<axis=0, new_axis=1>(more) }"""
    assert_imports_faithfully(parse(text, one=np.int64(1)), X)


FUNCTION = """g (float[2,3] x) => (y) { h = local.F<slope=0.5>(x) y = local.F(h) }
    <domain: "local", opset_import: ["": 18, "local": 1]> F <slope: float = 0.25> (a) => (b) { b = %s }"""


def test_a_models_own_functions_are_expanded_with_their_attributes():
    model = parse(FUNCTION % "LeakyRelu<alpha: float = @slope>(a)", domains=["local"])
    assert_same(run_imported(model, X), {"y": np.where(X["x"] < 0, X["x"] / 8, X["x"])})


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ipu.Error, match="call themselves"):
        import_onnx(parse(FUNCTION % "local.F(a)", domains=["local"]))


def test_poparts_own_nodes_and_stages_pass_through():
    with bF.Graph() as graph:
        boxes, scores = bF.placeholder("float32", [1, 3, 4], "boxes"), bF.placeholder("float32", [1, 3], "scores")
        with bF.stage(0):
            sharper = bF.gelu(scores)
        with bF.stage(1):
            kept = bF.batched_nms(sharper, boxes, max_detections=3).indices
    again = ipu.compile(ipu.compile(graph, kept).onnx)
    assert [(node.op, node.attrs["__pipeline_stage"]) for node in again.subgraph().model.nodes[::3]] == [
        ("GeluErf", 0),
        ("Nms", 1),
    ]
    feeds = {"boxes": np.float32([[[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]]]), "scores": np.float32([[2, 3, 1]])}
    with ipu.Session(again, device="sim") as session:
        assert session.run(feeds)[kept.name].tolist() == [[1, 2, -1]]


def test_a_weight_that_the_model_overwrites_is_not_folded():
    text = "g (float x) => (%s) { next = Add(count, one) now = ai.graphcore.CopyVarUpdate(count, next) }"
    weights = {"domains": ["ai.graphcore"], "count": np.float32(0), "one": np.float32(1)}
    with ipu.Session(import_onnx(parse(text % "now", 11, **weights)), device="sim") as session:
        assert [session.run({})["now"] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(UnsupportedModel, match="the update would be lost"):
        import_onnx(parse(text % "next", 11, **weights))


SQUARES = """g (float x) => (y) { total, z = Loop(trips, yes, zero, x) <body = b (int64 i, bool c, int64 s, float v)
    => (bool on, int64 t, float w) { u = Mul(i, i)  t = Add(s, u)  w = Neg(v)  on = Identity(c) }>
    wide = Cast<to=1>(total)  y = Mul(wide, z) }"""


@pytest.mark.parametrize("trips", [100, 2000])
def test_a_loops_constant_state_does_not_wrap_at_32_bits(trips):
    model = parse(SQUARES, trips=np.int64(trips), yes=True, zero=np.int64(0))
    expected = np.float32(sum(i * i for i in range(trips)))
    assert_same(run_imported(model, {"x": np.array(1, np.float32)}), {"y": expected})
