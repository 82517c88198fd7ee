"""ipu.InferenceSession beside ONNX Runtime's own."""

import gc
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import ipu
import ipu.onnxruntime as ort
from ipu.runtime.open_shapes import OpenModel
from support.onnx_models import parse

RNG = np.random.default_rng(0)
MODEL = parse(
    """g (int64[batch, length] ids, double[batch, ?] x, float[1] unused)
    => (float[batch, length, 3] y, int64[batch] best) {
        y = Gather(table, ids)
        best = ArgMax<axis = 1, keepdims = 0>(x)
    }""",
    table=RNG.normal(size=(5, 3)).astype(np.float32),
)
MODEL.producer_name, MODEL.doc_string = "tests", "A lookup."
onnx.helper.set_model_props(MODEL, {"names": "{0: 'cat'}"})


def feed(batch=2, length=3):
    return {"ids": RNG.integers(-5, 5, (batch, length)), "x": RNG.normal(size=(batch, 4)), "unused": np.float32([0])}


def both(model, **options):
    content = model.SerializeToString()
    return ipu.InferenceSession(content, device="sim", **options), onnxruntime.InferenceSession(content)


def assert_same(found, expected):
    assert type(found) is list and [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.fixture
def compiles(monkeypatch):
    """A weak reference to each bundle that was made."""
    made, usual = [], OpenModel.compile

    def counted(*arguments):
        bundle = usual(*arguments)
        made.append(weakref.ref(bundle))
        return bundle

    monkeypatch.setattr(OpenModel, "compile", counted)
    return made


def test_it_describes_the_model_as_onnx_runtime_does():
    def described(session):
        meta = session.get_modelmeta()
        fields = "producer_name graph_name domain description graph_description version custom_metadata_map".split()
        ports = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
        return ports, [getattr(meta, field) for field in fields]

    ours, theirs = both(MODEL)
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("names", [None, [], ["best"], ["best", "y", "best"]])
def test_results_have_the_models_dtypes_in_the_order_asked(names):
    ours, theirs = both(MODEL)
    for feeds in (feed(), feed(1, 4), feed(0), {**feed(), "ids": feed(3, 2)["ids"].T}):
        assert_same(ours.run(names, feeds), theirs.run(names, feeds))


def test_lists_and_ort_values_and_bindings():
    (ours, theirs), feeds = both(MODEL), feed()
    expected, values = theirs.run(None, feeds), {k: ort.OrtValue.ortvalue_from_numpy(x) for k, x in feeds.items()}
    assert_same(ours.run(output_names=None, input_feed={k: x.tolist() for k, x in feeds.items()}), expected)
    assert_same([x.numpy() for x in ours.run_with_ort_values(None, values)], expected)
    binding, target = ours.io_binding(), np.zeros(2, np.int64)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    binding.bind_ortvalue_output("best", ort.OrtValue.ortvalue_from_numpy(target))
    ours.run_with_iobinding(binding)
    assert_same([binding.copy_outputs_to_cpu()[0], target], expected)
    answers = queue.SimpleQueue()
    ours.run_async(None, feeds, lambda *answer: answers.put(answer), "mine")
    results, *rest = answers.get(timeout=30)
    assert rest == ["mine", ""]
    assert_same(results, expected)


def test_importing_everything_brings_onnx_runtimes_names_too():
    names = {}
    exec("from ipu.onnxruntime import *", names)
    assert (names["InferenceSession"], names["SessionOptions"]) == (ipu.InferenceSession, onnxruntime.SessionOptions)


def test_a_script_needs_only_another_import(tmp_path):
    def script(module):
        options = module.SessionOptions()
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_ALL
        assert "CPUExecutionProvider" in module.get_available_providers()
        session = module.InferenceSession(tmp_path / "m.onnx", options, providers=[("CPUExecutionProvider", {})])
        session.enable_fallback()
        assert session.end_profiling() == ""
        return session.run([session.get_outputs()[0].name], feeds, module.RunOptions())

    onnx.save(MODEL, tmp_path / "m.onnx")
    feeds = feed()
    assert ort.InferenceSession is ipu.InferenceSession
    assert_same(script(ort), script(onnxruntime))


@pytest.mark.parametrize(
    ("names", "change", "cause"),
    [
        (None, {"ids": None}, r"\['ids'\] are missing"),
        (None, {"other": np.float32([1])}, "input name: other"),
        (["other"], {}, "output name: other"),
        (None, {"ids": np.zeros((2, 3), np.int32)}, r"'ids': tensor\(int32\), not tensor\(int64\)"),
        (None, {"ids": np.zeros(2, np.int64)}, r"'ids' has the shape \[2\]"),
        (None, {"unused": np.zeros(2, np.float32)}, r"'unused' has the shape \[2\], not \[1\]"),
        (None, {"ids": np.full((2, 3), 99)}, "99"),
        (None, {"ids": np.full((2, 3), 2**40)}, "does not fit int32"),
    ],
)
def test_bad_input_raises_what_onnx_runtime_raises(names, change, cause):
    (ours, theirs), good = both(MODEL), feed()
    feeds = {name: x for name, x in {**good, **change}.items() if x is not None}
    with pytest.raises(Exception) as expected:
        theirs.run(names, feeds)
    with pytest.raises(expected.type, match=cause) as found:
        ours.run(names, feeds)
    assert isinstance(found.value, ipu.Error)
    assert_same(ours.run(None, good), theirs.run(None, good))


@pytest.mark.parametrize("source", ["missing.onnx", b"not a model", 7])
def test_a_bad_model_raises_what_onnx_runtime_raises(source):
    with pytest.raises(Exception) as expected:
        onnxruntime.InferenceSession(source)
    with pytest.raises(expected.type):
        ipu.InferenceSession(source, device="sim")


@pytest.mark.parametrize("size", ["2", "n"])
def test_an_op_that_an_ipu_lacks_is_refused_at_once(size):
    with pytest.raises(ipu.Error, match="Nonesuch"):
        both(parse(f"g (float[{size}] x) => (float[{size}] y) {{ y = Nonesuch(x) }}"))


def test_shapes_that_depend_on_the_data(compiles):
    ours, theirs = both(parse("g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"))
    for x in ([1, 0, 2], [0, 0, 0], [3, 4, 5]):
        assert_same(ours.run(None, {"x": np.float32(x)}), theirs.run(None, {"x": np.float32(x)}))
    assert len(compiles) == 1


def test_only_the_values_that_decide_a_shape_are_compiled_in(compiles):
    ours, theirs = both(parse("g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"))
    for shape in ([2, 3], [3, 2], [2, 3], [3, 2]):
        before, feeds = len(compiles), {"x": RNG.normal(size=6).astype(np.float32), "shape": np.array(shape)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))
    assert len(compiles) == before


def test_it_keeps_the_shapes_that_were_used_last_and_frees_the_others(compiles):
    ours = both(MODEL, max_shapes=2)[0]
    for batch, count in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        ours.run(None, feed(batch))
        assert len(compiles) == count
    assert [bundle() is not None for bundle in compiles] == [True, False, False, True]
    ours.close()
    gc.collect()
    assert not any(bundle() for bundle in compiles)


@pytest.mark.parametrize("max_shapes", [1, 3])
def test_threads(max_shapes, compiles):
    ours, theirs = both(MODEL, max_shapes=max_shapes)
    feeds = [feed(1 + index % 3) for index in range(6 * max_shapes**2)]
    with ThreadPoolExecutor(6) as pool:
        for each, found in zip(feeds, list(pool.map(lambda each: ours.run(None, each), feeds))):
            assert_same(found, theirs.run(None, each))
    assert len(compiles) == 3 or max_shapes == 1
