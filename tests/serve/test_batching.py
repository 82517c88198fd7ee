"""Requests are gathered, padded and split, and each gets its own rows. Expected values are ONNX Runtime's."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("tritonclient.http")

from tritonclient.utils import InferenceServerException

import ipu
from ipu import builder as bF
from ipu.serve.errors import Refused
from ipu.serve.program import Program
from support.onnx_models import run_original
from support.serving import held, prepared, saved, serving, until

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=(4, 4)).astype(np.float32) for name in ("w", "v")}
LAYERS = "g (float[{0}, 4] x) => (float[{0}, 4] y) {{ a = MatMul(x, w)\n b = Tanh(a)\n y = MatMul(b, v) }}"


def rows(count, width=4):
    return RNG.normal(size=(count, width)).astype(np.float32)


def together(*arguments, requests):
    """The model's summary, each request's results or error, and the metrics."""
    service, load = prepared(*arguments, "--min-wait", 50)
    model = load()

    async def ask():
        return await asyncio.gather(*map(model.infer, requests), return_exceptions=True)

    try:
        return model.summary, asyncio.run(ask()), service.metrics.registry.get_sample_value
    finally:
        model.close()


def assert_right(path, requests, results):
    for feeds, found in zip(requests, results):
        assert not isinstance(found, Exception), found
        for name, expected in run_original(path, feeds).items():
            assert found[name].shape == expected.shape
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [[], ["--replicas", 2], ["--replicas", 2, "--ipus", 2]], ids=str)
def test_any_sizes_get_their_own_rows_in_full_steps(tmp_path, options):
    path = saved(tmp_path, LAYERS.format("n"), **WEIGHTS)
    requests = [{"x": rows(count)} for count in (1, 3, 9, 1, 4, 41, 2, 3)]
    _, results, metric = together(path, "--batch", 4, *options, requests=requests)
    assert_right(path, requests, results)
    assert [metric(f"ipu_{name}_total") for name in ("rows", "batches", "padding_rows")] == [64, 16, 0]
    assert metric("ipu_step_seconds_count") == {0: 16, 2: 8, 4: 2}[len(options)]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("as_bundle", [False, True])
def test_a_fixed_batch_is_padded_and_split(tmp_path, size, as_bundle):
    fixed = saved(tmp_path, LAYERS.format(size), **WEIGHTS)
    ipu.compile(fixed).save(tmp_path / "bundle")
    requests = [{"x": rows(count)} for count in (1, 6, 2)]
    results = together(tmp_path / "bundle" if as_bundle else fixed, requests=requests)[1]
    assert_right(saved(tmp_path, LAYERS.format("n"), **WEIGHTS), requests, results)


CONSTANTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "axis": np.array(0),
    "big": np.float32(1e6),
    "tiny": np.float32(1e-9),
    "flat": np.array([-1, 2]),
    "back": np.array([-1, 4]),
    "wide": np.array([4, -1]),
    "last": np.array([-1]),
    "end": np.array([99]),
    "start": np.array([-99]),
    "pads": np.array([1, 0, 0, 0]),
    "upright": np.array([1, 1, -1, 4]),
    "kernel": np.ones((1, 1, 3, 1), np.float32),
    "sizes": np.array([1, 1, 8]),
    "roi": np.float32([]),
    "halves": np.array([2, -1]),
    "across": np.array(1),
    "unit": np.float32(1),
    "true": np.array(True),
}
RARE = "e = Equal(x, big)\n f = Cast<to = 1>(e)\n {}\n y = Add(x, m)"  # trials see f as zeros, whatever is done to it
LOOP = """s = Shape(x)\n z = Expand(tiny, s)\n l = ReduceMax<keepdims = 0>(end)\n m = Loop(l, true, z) <
    body = b (int64 i, bool c, float[n, 4] old) => (bool d, float[n, 4] new) {{
        d = Identity(c)\n most = ReduceMax(old, {})\n new = Max(f, most) }}>"""
DEPENDENT = {
    "mean": "m = ReduceMean(x, zero)\n y = Sub(x, m)",
    "softmax": "y = Softmax<axis = 0>(x)",
    "running sum": "y = CumSum(x, axis)",
    "attention": "t = Transpose(x)\n s = MatMul(x, t)\n y = MatMul(s, x)",
    "first row": "m = Slice(x, zero, one, zero)\n y = Sub(x, m)",
    "reshaped": "r = Reshape(x, wide)\n y = Transpose(r)",
    "below rounding": "m = ReduceSum(x)\n t = Mul(m, tiny)\n y = Add(x, t)",
    "one rare value": "e = Equal(x, big)\n f = Cast<to = 1>(e)\n m = ReduceMax(f)\n y = Add(x, m)",
    "rare in the first row": RARE.format("m = Slice(f, zero, one, zero)"),
    "rare flipped": RARE.format("m = Slice(f, last, start, zero, last)"),
    "rare rolled": RARE.format(
        "a = Slice(f, one, end, zero)\n b = Slice(f, zero, one, zero)\n m = Concat<axis = 0>(a, b)"
    ),
    "rare shifted": RARE.format("p = Pad(f, pads)\n m = Slice(p, zero, last, zero)"),
    "rare running sum": RARE.format("m = CumSum(f, axis)"),
    "rare normalised": RARE.format("s = Shape(x)\n g = Expand(unit, s)\n m = LayerNormalization<axis = 0>(f, g)"),
    "rare convolved": RARE.format(
        "u = Reshape(f, upright)\n c = Conv<pads = [1, 0, 1, 0]>(u, kernel)\n m = Reshape(c, back)"
    ),
    "rare in pairs": RARE.format("p = Reshape(f, halves)\n q = CumSum(p, across)\n m = Reshape(q, back)"),
    "rare in a loop": RARE.format(LOOP.format("zero")),
    "rare constant matrix": RARE.format(
        "s = Shape<end = 1>(x)\n q = Concat<axis = 0>(s, s)\n o = Expand(unit, q)\n m = MatMul(o, f)"
    ),
    "size of the batch": "s = Shape<end = 1>(x)\n f = Cast<to = 1>(s)\n y = Div(x, f)",
    "place": "s = Shape(x)\n c = Expand(tiny, s)\n p = CumSum(c, axis)\n q = Div(p, tiny)\n y = Add(x, q)",
}
INDEPENDENT = {
    "softmax": "y = Softmax<axis = 1>(x)",
    "mean": "m = ReduceMean(x, one)\n y = Sub(x, m)",
    "merged axes": "r = Reshape(x, flat)\n s = Softmax(r)\n y = Reshape(s, back)",
    "transposed": "t = Transpose(x)\n m = ReduceMax(t, zero)\n d = Sub(t, m)\n y = Transpose(d)",
    "loop": RARE.format(LOOP.format("one")),
    "flipped": RARE.format("m = Slice(f, last, start, one, last)"),
    "resized": """s = Shape<end = 1>(x)\n u = Unsqueeze(x, one)\n v = Unsqueeze(u, one)\n t = Concat<axis = 0>(s, sizes)
        r = Resize<mode = "linear">(v, roi, roi, t)\n p = MaxPool<kernel_shape = [1, 2], strides = [1, 2]>(r)
        y = Reshape(p, back)""",
    "expanded": "m = ReduceMax(x, one)\n s = Shape(x)\n e = Expand(m, s)\n y = Mul(x, e)",
}


@pytest.mark.parametrize(
    ("nodes", "mixes"),
    [(nodes, table is INDEPENDENT) for table in (DEPENDENT, INDEPENDENT) for nodes in table.values()],
    ids=[*DEPENDENT, *(f"independent {name}" for name in INDEPENDENT)],
)
def test_only_independent_rows_are_mixed(tmp_path, nodes, mixes):
    path = saved(tmp_path, f"g (float[n, 4] x) => (float[n, 4] y) {{ {nodes} }}", **CONSTANTS)
    requests = [{"x": rows(2)}, {"x": np.full((1, 4), 1e6, np.float32)}, {"x": rows(1) * np.nan}, {"x": rows(3)}]
    summary, results, metric = together(path, "--batch", 4, requests=requests)
    assert_right(path, requests, results)
    assert ("share batches of 4" in summary, metric("ipu_batches_total")) == ((True, 2) if mixes else (False, 4))


@pytest.mark.parametrize("kind", ["mean", "size of the batch"])
def test_a_batch_of_one_does_not_split_dependent_rows(tmp_path, kind):
    path = saved(tmp_path, f"g (float[n, 4] x) => (float[n, 4] y) {{ {DEPENDENT[kind]} }}", **CONSTANTS)
    requests = [{"x": rows(3)}]
    assert_right(path, requests, together(path, "--batch", 1, requests=requests)[1])


@pytest.mark.parametrize("group", [2, 5])
def test_a_first_axis_that_only_some_sizes_suit(tmp_path, group):
    text = "g (float[n, 4] x) => (float[n, 4] y) { p = Reshape(x, groups)\n s = Softmax(p)\n y = Reshape(s, back) }"
    path = saved(tmp_path, text, groups=np.array([-1, 4 * group]), back=np.array([-1, 4]))
    requests = [{"x": rows(group)}, {"x": rows(2 * group)}]
    assert_right(path, requests, together(path, requests=requests)[1])


def test_inputs_whose_first_axes_are_open_but_differ(tmp_path):
    path = saved(tmp_path, "g (float[a, 4] x, float[b, 4] z) => (float[a, b] y) { y = Gemm<transB = 1>(x, z) }")
    requests = [{"x": rows(a), "z": rows(b)} for a, b in [(2, 3), (2, 2), (2, 2)]]
    assert_right(path, requests, together(path, requests=requests)[1])


def test_a_norms_statistics_are_not_taken_for_moved_rows(tmp_path):
    with bF.Graph() as graph:
        y = bF.group_norm(bF.placeholder("float32", [4, 4, 3], "x"), 2)
    ipu.compile(graph, {"y": y}).save(tmp_path / "bundle")
    assert "share batches of 4" in together(tmp_path / "bundle", requests=[])[0]


def test_a_fixed_batch_whose_rows_are_sliced_is_never_shared(tmp_path):
    path = saved(tmp_path, f"g (float[4, 4] x) => (float[4, 4] y) {{ {DEPENDENT['rare rolled']} }}", **CONSTANTS)
    requests = [{"x": rows(1)}, {"x": np.full((1, 4), 1e6, np.float32)}]
    np.testing.assert_array_equal(together(path, requests=requests)[1][0]["y"], requests[0]["x"])


def test_a_fixed_batch_of_dependent_rows_takes_only_its_own_shape(tmp_path):
    path = saved(tmp_path, f"g (float[4, 4] x) => (float[4, 4] y) {{ {DEPENDENT['mean']} }}", **CONSTANTS)
    requests = [{"x": rows(4)}, {"x": rows(4)}, {"x": rows(3)}]
    _, results, metric = together(path, "--replicas", 2, requests=requests)
    assert_right(path, requests[:2], results)
    assert isinstance(results[2], Refused) and "takes [4, 4]" in str(results[2]) and "combines rows" in str(results[2])
    assert metric("ipu_step_seconds_count") == 1  # a replica for each


def test_an_index_cannot_reach_a_neighbour(tmp_path):
    path = saved(tmp_path, "g (float[n, 4] x, int64[n, 1] i) => (float[n, 1] y) { y = GatherElements<axis = 1>(x, i) }")
    requests = [{"x": rows(1), "i": np.array([[5]])}, {"x": rows(3), "i": np.array([[3], [0], [1]])}]
    results = together(path, "--batch", 4, requests=requests)[1]
    assert isinstance(results[0], Exception) or results[0]["y"].item() in requests[0]["x"]
    assert_right(path, requests[1:], results[1:])


def test_inputs_and_outputs_without_rows_or_with_them_elsewhere(tmp_path):
    text = """g (float[n, 4] x, float[4, n] state, float scale) => (float[4, n] y, float doubled) {
        t = Transpose(x)
        s = Add(t, state)
        y = Mul(s, scale)
        doubled = Add(scale, scale)
    }"""
    path, scales = saved(tmp_path, text), (1, 2, 1, 2)
    requests = [{"x": rows(2), "state": rows(4, 2), "scale": np.array(scale, np.float32)} for scale in scales]
    _, results, metric = together(path, "--batch", 4, requests=requests)
    assert_right(path, requests, results)
    assert metric("ipu_batches_total") == 2


@pytest.mark.parametrize("nodes", ["y = ReduceSum<keepdims = 0>(x)", "y = NonZero(x)", "y = Reshape(x, flat)"])
def test_results_without_an_axis_of_rows(tmp_path, nodes):
    kind = "int64[2, k]" if "NonZero" in nodes else "float[k, 2]" if "flat" in nodes else "float"
    path = saved(tmp_path, f"g (float[n, 4] x) => ({kind} y) {{ {nodes} }}", **CONSTANTS)
    requests = [{"x": rows(count).clip(0)} for count in (1, 3, 3)]
    assert_right(path, requests, together(path, requests=requests)[1])


def test_a_batch_that_is_open_only_in_name(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 2, 2] y) { y = Reshape(x, shape) }"
    path, x = saved(tmp_path, text, shape=np.array([1, 2, 2])), rows(3)
    np.testing.assert_array_equal(together(path, requests=[{"x": x}])[1][0]["y"], x.reshape(3, 2, 2))


def test_other_open_axes_are_compiled_when_seen_and_few_are_kept(tmp_path):
    text = "g (float[n, t] x) => (float[n, t] y) { s = Softmax(x)\n m = Shape<start = 1>(x)\n z = Slice(w, zero, m)\n"
    path = saved(tmp_path, text + "y = Add(s, z) }", w=np.arange(6, dtype=np.float32), zero=np.array([0]))
    with serving(path, "--max-shapes", 2) as endpoint:
        for width, compiled in [(2, 1), (3, 2), (2, 2), (4, 3), (2, 3), (3, 4)]:
            feeds = {"x": rows(width, width)}
            assert_right(path, [feeds], [endpoint.infer(feeds)])
            assert endpoint.metric("ipu_compilations_total") == compiled
        with pytest.raises(InferenceServerException, match=r"(?s)400.*Add"):
            endpoint.infer({"x": rows(1, 7)})
        assert endpoint.infer({"x": rows(1, 3)}) and endpoint.metric("ipu_batches_total") == 7


def test_an_empty_tensor_cannot_ask_for_a_huge_program(tmp_path):
    path = saved(tmp_path, "g (float[n, t] x) => (float[n, t] y) { y = Neg(x) }")
    _, (huge, usual), metric = together(path, requests=[{"x": np.empty((0, size), np.float32)} for size in (10**7, 3)])
    assert (huge.status, usual["y"].shape, metric("ipu_compilations_total")) == (413, (0, 3), 1)


def test_state_sees_each_request_once_and_no_padding(tmp_path):
    with bF.Graph() as graph:
        total = bF.variable(np.zeros((2, 4), np.float32), "total")
        updated = bF.assign(total, total + bF.placeholder("float32", [2, 4], "x"))
    ipu.compile(graph, {"total": updated}, replicas=2).save(tmp_path / "bundle")
    requests = [{"x": rows(2)} for _ in range(3)]
    summary, results, _ = together(tmp_path / "bundle", requests=requests)
    assert "keeps state" in summary
    np.testing.assert_allclose([x["total"] for x in results], np.cumsum([x["x"] for x in requests], 0), rtol=1e-6)


def test_a_fault_on_the_device_harms_no_neighbour(tmp_path):
    path = saved(tmp_path, "g (int64[n] ids) => (float[n, 4] y) { y = Gather(w, ids) }", **WEIGHTS)
    requests = [{"ids": np.array(ids)} for ids in ([0, 1], [2], [3, 99], [1] * 9, [0] * 8 + [77], [3])]
    results = together(path, "--batch", 4, "--replicas", 2, requests=requests)[1]
    assert "99" in str(results.pop(2)) and "77" in str(results.pop(3))
    assert_right(path, [requests[index] for index in (0, 1, 3, 5)], results)


def test_a_large_request_lets_a_small_one_by(tmp_path):
    model = prepared(saved(tmp_path, LAYERS.format("n"), **WEIGHTS), "--batch", 2)[1]()

    async def ask():
        with model._device.lock:
            large, small = (asyncio.ensure_future(model.infer({"x": rows(count)})) for count in (400, 1))
            await asyncio.sleep(0)
        order = []
        for task in (large, small):
            task.add_done_callback(order.append)
        await asyncio.gather(large, small)
        return order == [small, large]

    assert asyncio.run(ask())
    model.close()


def test_clients_that_ask_again_end_up_in_the_same_step(tmp_path, monkeypatch):
    """Half of them start while the device works for the others."""
    service, load = prepared(saved(tmp_path, LAYERS.format("n"), **WEIGHTS), "--batch", 4, "--max-wait", 200)
    model, usual = load(), Program.run
    monkeypatch.setattr(Program, "run", lambda *arguments: time.sleep(0.2) or usual(*arguments))

    async def client(delay, count):
        await asyncio.sleep(delay)
        for _ in range(count):
            await model.infer({"x": rows(1)})
            await asyncio.sleep(0.01)

    async def ask():
        await asyncio.gather(client(0, 4), client(0, 4), client(0.1, 3), client(0.1, 3))

    asyncio.run(ask())
    model.close()
    assert service.metrics.registry.get_sample_value("ipu_batches_total") <= 5  # 7 in two groups


def test_clients_that_leave_cost_nothing_and_disturb_nobody(tmp_path):
    path = saved(tmp_path, LAYERS.format("n"), **WEIGHTS)
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]})
    requests = [{"x": rows(1)} for _ in range(9)]
    with serving(path, "--batch", 1) as endpoint, ThreadPoolExecutor(9) as pool:
        with held(endpoint):
            answers = [pool.submit(endpoint.infer, feeds) for feeds in requests]
            until(lambda: endpoint.metric("ipu_queue_length") == 9)
            for sent in (body, body[:20]):
                with endpoint.connect() as connection:
                    connection.request("POST", "/v2/models/model/infer", sent, {"Content-Length": len(body)})
                    until(lambda: endpoint.metric("ipu_queue_length") == 10)
                until(lambda: endpoint.metric("ipu_queue_length") == 9)
        assert_right(path, requests, [answer.result() for answer in answers])
        assert (endpoint.metric("ipu_rows_total"), endpoint.metric("ipu_requests_total", status="499")) == (9, 2)
