"""The room that each length gets, what a run says when it is not enough, and results at their true size."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ipu
from ipu.cli import main
from ipu.compiler.check import check
from support.onnx_models import assert_same, parse, run_imported, run_original

POSITIVE = """
g (float[8] x) => (float[n] y) {
    zero = Constant <value = float {0}> ()
    mask = Greater(x, zero)
    [choice] y = Compress(x, mask)
}"""
X = np.array([3, -1, 4, -1, 5, -9, 2, -6], np.float32)


def detection(after, before="moved = Identity(boxes)"):
    return parse(
        f"""g (float[60, 4] boxes, float[60] scores, int64[60] classes) => (int64[n] best) {{
            {before}
            b = Unsqueeze(moved, first)
            s = Unsqueeze(scores, both)
            [nms] rows = NonMaxSuppression(b, s, all, threshold)
            kept = Gather <axis = 1> (rows, two)
            {after}
        }}""",
        first=[0],
        second=[1],
        both=[0, 1],
        two=2,
        five=[5],
        all=[2**63 - 1],
        threshold=np.float32([0.3]),
        one=np.float32(1),
    )


def crowd():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 40, (60, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(10, 30, (60, 2))], 1).astype(np.float32)
    return {"boxes": boxes, "scores": rng.random(60, np.float32), "classes": rng.integers(3, size=60)}


BEST = """own = Gather(scores, kept)
    count = Shape(own)
    k = Min(count, five)
    top, order = TopK(own, k)
    best = Gather(kept, order)"""
OFFSETS = """largest = ReduceMax <keepdims = 0> (boxes)
    spacing = Add(largest, one)
    numbers = Cast <to = 1> (classes)
    offsets = Mul(numbers, spacing)
    column = Unsqueeze(offsets, second)
    moved = Add(boxes, column)"""


def nms_node(model):
    (node,) = [node for node in ipu.compile(model, bounded=True).onnx.graph.node if node.op_type == "Nms"]
    return node


@pytest.mark.parametrize(
    ("after", "room"),
    [
        ("best = Identity(kept)", 60),
        ("best = Slice(kept, first, five)", 5),
        (BEST, 5),
        ("best = Slice(kept, five, all)", 60),
    ],
)
def test_what_follows_nms_caps_it(after, room):
    model = detection(after)

    assert check(model, bounded=True).bounds == {"nms": room}
    assert_same(run_imported(model, crowd(), bounded=True), run_original(model, crowd()))


def test_class_offsets_become_the_ops_classes():
    model = detection("best = Identity(kept)", OFFSETS)

    assert len(nms_node(model).input) == len(nms_node(detection("best = Identity(kept)")).input) + 1
    assert_same(run_imported(model, crowd(), bounded=True), run_original(model, crowd()))


def test_class_offsets_cost_no_low_bits():
    model, feeds = detection("best = Identity(kept)", OFFSETS), crowd()

    found = run_imported(model, {**feeds, "classes": feeds["classes"] + 2**23}, bounded=True)

    assert_same(found, run_original(model, feeds))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("shift", "first_class"), [(-60, 0), (-3, 2000)])
def test_class_offsets_act_as_in_the_model_on_negative_coordinates(shift, first_class, precision):
    model, feeds = detection("best = Identity(kept)", OFFSETS), crowd()
    scores = np.float32(feeds["scores"].argsort() / 64)
    feeds.update(boxes=feeds["boxes"].round() + shift, scores=scores, classes=feeds["classes"] + first_class)

    assert_same(run_imported(model, feeds, bounded=True, precision=precision), run_original(model, feeds))


def test_nms_takes_its_count_and_its_least_score_from_the_feeds():
    model = parse(
        """g (float[2, 60, 4] boxes, float[2, 3, 60] scores, int64[1] most, float[1] least) => (int64[n, 3] rows) {
            rows = NonMaxSuppression(boxes, scores, most, threshold, least)
        }""",
        threshold=np.float32([0.3]),
    )
    feeds = {"boxes": np.stack([crowd()["boxes"]] * 2), "scores": np.random.default_rng(0).random((2, 3, 60), "f4")}

    with ipu.Session(ipu.compile(model, bounded=True), device="sim") as session:
        for most, least in [(0, 0), (3, 0), (99, 0.8), (99, 1)]:
            feeds.update(most=np.array([most]), least=np.float32([least]))
            assert_same(dict(session.run(feeds)), run_original(model, feeds))


def test_without_the_flag_the_refusal_names_it():
    with pytest.raises(ipu.Error, match="`bounded=True` or --bounded"):
        ipu.compile(parse(POSITIVE))


@pytest.mark.parametrize("name", ["choice", "y", "n", "Compress", "cho*"])
def test_a_bound_is_set_by_node_tensor_dimension_op_or_pattern(name):
    with ipu.Session(ipu.compile(parse(POSITIVE), bounds={name: 4}), device="sim") as session:
        assert session.run({"x": X}).y.tolist() == [3, 4, 5, 2]
        with pytest.raises(ipu.Error, match="Compress at 'choice' has more than 4 items"):
            session.run({"x": abs(X)})
        assert session.run({"x": -abs(X)}).y.shape == (0,)


def test_a_stream_gives_the_results_before_the_input_that_exceeds_a_bound():
    model = parse(POSITIVE.replace("y = Compress(x, mask)", "z = Compress(x, mask) w = Exp(z) y = Log(w)"))
    found = []
    session = ipu.Session(ipu.compile(model, bounds={"choice": 4}, ipus=2), device="sim", replicas=2)

    with session, pytest.raises(ipu.Error, match="more than 4 items"):
        found.extend(len(result.y) for result in session.stream({"x": x} for x in (X, X - 3, abs(X), X)))

    assert found == [4, 2]


def test_a_bound_that_is_exceeded_in_a_branch_is_reported():
    model = parse("""g (float[8] x, bool c) => (float[n] y) {
        zero = Constant <value = float {0}> ()
        y = If(c) <then_branch = t () => (float[m] a)
                       { k = Greater(x, zero) chosen = Compress(x, k) a = Neg(chosen) },
                   else_branch = e () => (float[8] b) { b = Identity(x) }>
    }""")

    with ipu.Session(ipu.compile(model, bounds={"chosen": 2}), device="sim") as session:
        assert session.run({"x": X, "c": False}).y.tolist() == X.tolist()
        with pytest.raises(ipu.Error, match="more than 2 items"):
            session.run({"x": X, "c": True})


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"other": 3}, "These nodes do: 'choice'"),
        ({"choice": 0}, "whole number above 0"),
        ({"choice": 2.5}, "whole number"),
    ],
)
def test_a_bad_bound_is_refused(bounds, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.compile(parse(POSITIVE), bounds=bounds)


def test_room_that_no_ipu_has_is_refused_with_the_option_that_lowers_it():
    model = parse(
        """g (float[1000000] x, float[4, 1000] table) => (float[1, n, 1000] y) {
            [choice] places = NonZero(x)
            rows = Mod(places, four)
            y = Gather(table, rows)
        }""",
        four=4,
    )

    with pytest.raises(ipu.Error, match=r"'choice'.*room for 1,000,000 items[^$]*--bound 'choice=N'"):
        ipu.compile(model, bounded=True)
    assert "'choice' has room for 200,000" in str(check(model, bounds={"choice": 200_000}).problems)
    assert ipu.compile(model, bounds={"choice": 100}).plan.verdict == "fits"


def test_a_range_up_to_an_input_needs_a_bound():
    model = parse("g (int64 n) => (int64[m] y) {\n [count] y = Range(zero, n, two) }", zero=0, two=2)

    with pytest.raises(ipu.Error, match="--bound 'count=N'"):
        ipu.compile(model, bounded=True)
    assert run_imported(model, {"n": 7}, bounds={"count": 4})["y"].tolist() == [0, 2, 4, 6]


def test_a_loop_collects_as_many_items_as_it_takes_steps():
    model = parse(
        """g (float x) => (float last, float[n] halves) {
            going = Greater(x, one)
            [halving] last, halves = Loop(none, going, x)
            <body = b (int64 i, bool c, float v) => (bool d, float w, float s) {
                w = Div(v, two)
                d = Greater(w, one)
                s = Identity(w)
            }>
        }""",
        one=np.float32(1),
        two=np.float32(2),
    )
    model.graph.node[-1].input[0] = ""

    with ipu.Session(ipu.compile(model, bounds={"halving": 4}), device="sim") as session:
        assert [session.run({"x": x}).halves.tolist() for x in (1.0, 3.0, 16.0)] == [[], [1.5, 0.75], [8, 4, 2, 1]]
        with pytest.raises(ipu.Error, match="Loop at 'halving' has more than 4"):
            session.run({"x": 17.0})


def gathering(goes_on):
    """Ten steps, each of which adds the items that equal its number."""
    return parse(
        f"""g (float[8] x) => (float[n] y) {{
            negative = Less(x, zero)
            start = Compress(x, negative)
            [each] y = Loop(ten, yes, start) <body = b (int64 i, bool c, float[k] v) => (bool d, float[m] w) {{
                d = {goes_on}
                number = Cast <to = 1> (i)
                same = Equal(x, number)
                found = Compress(x, same)
                w = Concat <axis = 0> (v, found)
            }}>
        }}""",
        zero=np.float32(0),
        ten=10,
        yes=True,
    )


@pytest.mark.parametrize(("goes_on", "name"), [("Identity(c)", "y"), ("Identity(c)", "each"), ("Less(i, ten)", "y")])
def test_a_bound_on_what_a_loop_gathers_does_not_end_it_early(goes_on, name):
    with ipu.Session(ipu.compile(gathering(goes_on), bounds={name: 4}), device="sim") as session:
        assert session.run({"x": np.float32([9, 20, 1, -1, 20, 7, 20, 20])}).y.tolist() == [-1, 1, 7, 9]
        with pytest.raises(ipu.Error, match="more than 4 items"):
            session.run({"x": abs(X)})


def test_a_loop_that_always_exceeds_its_bound_is_refused():
    with pytest.raises(ipu.Error, match="always takes more than 4 steps"):
        ipu.compile(gathering("Less(i, ten)"), bounds={"Loop": 4})


@pytest.mark.parametrize("places", ["n = Squeeze(count) a = Range(zero, n, one)", "a = Slice(table, first, count)"])
def test_a_cap_on_several_classes_does_not_shift_the_places_of_their_rows(places):
    model = parse(
        f"""g (float[1, 60, 4] boxes, float[1, 3, 60] scores) => (int64[m] y) {{
            rows = NonMaxSuppression(boxes, scores, all, threshold)
            own = GatherND(scores, rows)
            count = Shape(own)
            k = Min(count, five)
            top, order = TopK(own, k)
            {places}
            y = Gather(a, order)
        }}""",
        **{"all": [99], "five": [5], "first": [0], "zero": 0, "one": 1},
        table=np.arange(200),
        threshold=np.float32([0.3]),
    )
    feeds = {"boxes": crowd()["boxes"][None], "scores": np.random.default_rng(0).random((1, 3, 60), "f4")}

    assert_same(run_imported(model, feeds, bounded=True), run_original(model, feeds))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_nms_without_a_least_score_keeps_a_score_of_minus_infinity(precision):
    model, feeds = detection("best = Identity(kept)"), crowd()
    feeds.update(boxes=feeds["boxes"].round(), scores=np.where(feeds["scores"] > 0.9, 1, -np.inf).astype("f4"))

    assert_same(run_imported(model, feeds, bounded=True, precision=precision), run_original(model, feeds))


def test_an_identity_matrix_of_a_computed_size():
    eye = "z = Compress(x, mask) n = Shape(z) s = Concat <axis = 0> (n, n) m = ConstantOfShape(s) y = EyeLike(m)"
    model = parse(POSITIVE.replace("y = Compress(x, mask)", eye).replace("[n]", "[a, b]"))

    np.testing.assert_array_equal(run_imported(model, {"x": X}, bounded=True)["y"], np.eye(4))


def test_an_index_into_the_padding_fails_the_run():
    model = parse(POSITIVE.replace("y = Compress(x, mask)", "z = Compress(x, mask) y = Gather(z, places)"), places=[4])

    with pytest.raises(ipu.Error, match="an index is out of range"):
        run_imported(model, {"x": X}, bounded=True)


def test_float16_keeps_lengths_beyond_its_own_integers():
    x = np.random.default_rng(0).integers(-1, 9, 5001).astype(np.float32)

    found = run_imported(parse(POSITIVE.replace("[8]", "[5001]")), {"x": x}, bounded=True, precision="float16")

    np.testing.assert_array_equal(found["y"], x[x > 0])


def test_the_commands_keep_true_sizes_through_a_bundle(tmp_path):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    onnx.save(parse(POSITIVE), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=np.stack([X, X - 3]))

    assert json.loads(run("check", tmp_path / "m.onnx", "--bound", "y=6", "--json"))["bounds"] == {"choice": 6}
    run("verify", tmp_path / "m.onnx", "--bounded")
    run("compile", tmp_path / "m.onnx", "--bounded", "-o", tmp_path / "bundle")
    run("run", tmp_path / "bundle", "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")

    with np.load(tmp_path / "out.npz") as saved:
        assert saved["y"].tolist() == [[3, 4, 5, 2], [1, 2, 0, 0]]
        assert saved["y.shape"].tolist() == [[4], [2]]
