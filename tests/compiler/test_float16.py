import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.cli import main
from ipu.compiler import Training
from support.compiling import mlp, run
from support.graphs import normal

EYE = np.eye(8, dtype=np.float32)


def dtypes(bundle, op):
    model = bundle.subgraph().model
    return [model.info[node.inputs[0]].dtype.name for node in model.nodes if node.op == op]


def compare(function, x, **options):
    """Put `function` between two layers, and compare it in both precisions."""
    with bF.Graph() as graph:
        y = function(bF.placeholder("float32", x.shape, "x") @ bF.variable(EYE, "first"))
        y = y @ bF.variable(EYE, "last") if y.shape[-1:] == (8,) else y
    half = ipu.compile(graph, y, precision="float16", **options)
    expected, found = (run(bundle, {"x": x}) for bundle in (ipu.compile(graph, y), half))
    assert np.isfinite(expected).all() and found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=0.01, atol=0.005 * np.abs(expected).max())
    return half


@pytest.mark.parametrize("ipus", [1, 4])
def test_weights_and_products_are_halved_and_the_ends_stay(ipus):
    graph, y, reference = mlp()
    bundle = ipu.compile(graph, {"y": y}, precision="float16", ipus=ipus)
    assert {array.dtype.name for array in bundle.subgraph().model.variables.values()} == {"float16"}
    assert set(dtypes(bundle, "MatMul")) == {"float16"} and bundle.subgraph().model.outputs == [y.name]
    found = run(bundle, {"x": normal(2, 8)}).y
    assert found.dtype == np.float32 and 0 < np.abs(found - reference(normal(2, 8))).max() < 0.01
    assert graph.model.variables["w0"].dtype == np.float32


def plain_layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / bF.sqrt((centred**2).mean(-1, keepdims=True) + 1e-12)


def plain_softmax(x):
    powers = bF.exp(x / 32)
    return powers / powers.sum(-1, keepdims=True)


# Each overflows or underflows float16 on the way, and ends at a size from which the next layer can be float16.
TAMED = {
    "layer norm from its parts": plain_layer_norm,
    "RMS norm": bF.rms_norm,
    "softmax from its parts": plain_softmax,
    "a ratio of areas": lambda x: x * x / (x * x + 1e4),
    "a mask of -1e9 over a whole row": lambda x: bF.softmax(x * 0 + np.float32([[-1e9], [0], [0], [0]])),
    "an epsilon that underflows": lambda x: bF.log(x * 0 + 1e-12),
    "a large scale, undone": lambda x: x * 1e4 / 1e4,
    "the cube in GELU": lambda x: bF.tanh(x * x * x / 1e8),
}
LARGE = {
    "areas": lambda x: x * x,
    "a long sum": lambda x: bF.tile(abs(x), [1, 512]).sum(-1),
    "a weight out of range": lambda x: x @ bF.variable(EYE * 1e6),
    "weights that add up": lambda x: abs(x) @ bF.variable(np.full((8, 8), 200.0)),
    "a weight that underflows": lambda x: x @ bF.variable(EYE * 1e-9),
    "a tiny scale": lambda x: x * 1e-11,
    "large integers": lambda x: (x.cast("int32") * 1001).cast("float32")[0, :4],
}


@pytest.mark.parametrize("name", [*TAMED, *LARGE])
def test_what_would_overflow_stays_in_float32(name):
    bundle = compare({**TAMED, **LARGE}[name], np.round(normal(4, 8) * 300))
    products = dtypes(bundle, "MatMul")
    assert products[0] == "float16" and (name in LARGE or products[-1] == "float16")


OPS = {
    "clip": lambda x: bF.clip(x, -1, 1),
    "pad": lambda x: bF.pad(x, [(1, 0), (0, 0)], value=2.0),
    "pad with 0": lambda x: bF.pad(x, [(1, 0), (0, 0)]),
    "resize": lambda x: bF.resize(x[None, None], (8, 8))[0, 0],
    "mask": lambda x: x * bF.constant(np.arange(8) > 2).cast("float32"),
    "where": lambda x: bF.where(np.arange(8) > 2, x, 0.5),
    "norm": lambda x: bF.layer_norm(x + np.arange(8)),
    "attention": lambda x: bF.attention(x / 4, x / 4, x, causal=True),
    "gelu": bF.gelu,
    "logsumexp": lambda x: x - bF.logsumexp(x, -1, keepdims=True),
    "cumsum": bF.cumsum,
    "topk": lambda x: bF.topk(x, 8)[0],
    "own float16": lambda x: bF.relu(x.cast("float16")).cast("float32"),
    "one hot": lambda x: x + bF.one_hot(bF.constant([1]), 8),
    "twice": lambda x: x + x * 0.5,
}


@given(st.lists(st.sampled_from(sorted(OPS)), min_size=1, max_size=4), st.sampled_from([1, 2]))
def test_any_sequence_of_ops_stays_well_typed_and_close(names, ipus):
    def apply(x):
        for name in names:
            x = OPS[name](x)
        return x

    compare(apply, normal(4, 8), ipus=ipus)


def test_clip_and_pad_take_no_float16_constants():
    bundle = compare(lambda x: OPS["pad"](OPS["clip"](x)), normal(4, 8))
    assert [dtypes(bundle, op) for op in ("Clip", "Min", "Pad")] == [[], ["float16"], ["float32"]]


def test_sound_samples_count_as_large():
    with bF.Graph() as graph:
        y = bF.log_mel(bF.placeholder("int16", [2000], "x"))
    feeds = {"x": (normal(2000) * 5000).astype(np.int16)}
    full, half = (run(ipu.compile(graph, y, precision=precision), feeds) for precision in ("float32", "float16"))
    np.testing.assert_allclose(half, full, atol=0.02)


def test_nodes_can_be_kept_by_name():
    graph, y, _ = mlp()
    bundle = ipu.compile(graph, y, precision="float16", keep_float32=["layer0", "*2/MatMul"])
    assert dtypes(bundle, "MatMul") == ["float32", "float16", "float32", "float16", "float16"]
    with pytest.raises(ipu.Error, match="no node is named 'layer9'"):
        ipu.compile(graph, y, precision="float16", keep_float32=["layer9"])


def test_a_fetched_tensor_can_also_be_used_further_on():
    with bF.Graph() as graph:
        with bF.stage(0):
            h = bF.placeholder("float32", [1, 8], "x") @ bF.variable(EYE)
        with bF.stage(1):
            fetches = [h, h + 1, h * h]
    found = run(ipu.compile(graph, fetches, precision="float16"), {"x": np.full((1, 8), 300)})
    assert [(y.dtype.name, y[0, 0]) for y in found] == [("float32", 300), ("float32", 301), ("float32", 90000)]


def test_weights_that_change_stay_float32():
    graph, y, _ = mlp()
    bundle = ipu.compile(graph, y, precision="float16", training=Training(y.name, frozen={"w1"}))
    variables = bundle.subgraph().model.variables
    assert (variables["w0"].dtype, variables["w1"].dtype) == (np.float32, np.float16)
    assert set(dtypes(bundle, "MatMul")) == {"float16"}


@pytest.mark.slow
def test_detr_finds_what_transformers_finds_in_float32(golden, tmp_path):
    ids = (397133, 252219)
    photos = [golden / f"coco/images/{number:012d}.jpg" for number in ids]
    arguments = ["detect", *photos, "--annotations", golden / "coco/instances.json", "--out", tmp_path]
    CliRunner().invoke(main, [*map(str, arguments), "--precision", "float16"], catch_exceptions=False)
    ours, theirs = (json.loads((folder / "detections.json").read_text()) for folder in (tmp_path, golden / "detr"))
    for some, others in ((ours, theirs), (theirs, ours)):
        confident = [one for one in some if one["image_id"] in ids and one["score"] > 0.95]
        assert len(confident) > 10
        for one in confident:
            alike = [x for x in others if all(x[key] == one[key] for key in ("image_id", "category_id"))]
            nearest = min(alike, key=lambda x: np.abs(np.subtract(x["bbox"], one["bbox"])).max())
            assert nearest["bbox"] == pytest.approx(one["bbox"], abs=2)  # pixels
            assert nearest["score"] == pytest.approx(one["score"], abs=0.01)
