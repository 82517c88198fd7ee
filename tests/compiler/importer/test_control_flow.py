"""If, Loop and Scan: which are kept and which unrolled, against NumPy and torch."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder import optimizers
from ipu.compiler.importer import import_onnx
from ipu.compiler.importer.reading import all_nodes
from support.onnx_models import assert_same, parse

X = np.float32([[0.5, -1, 2], [1, 0.25, -2]])
W = np.random.default_rng(0).normal(0, 0.6, (12, 3, 3)).astype(np.float32)
ONE, NO_LIMIT = np.float32(1), np.int64(2**63 - 1)


def ops(bundle):
    return [node.op_type for node in all_nodes(bundle.onnx)]


def run(bundle, **feeds):
    with ipu.Session(bundle, device="sim") as session:
        return dict(session.run(feeds))


def loop(body, trips, *, outputs="y", results="float[2,3] w", **weights):
    """`body` takes the iteration `i` and the state `v`, which starts as `x`. It gives `on` and the `results`."""
    text = f"""g (float[2,3] x) => ({outputs}) {{ {outputs} = Loop(trips, yes, x) <
        body = b (int64 i, bool c, float[2,3] v) => (bool on, {results}) {{ {body} }}> }}"""
    return parse(text, trips=np.int64(trips), yes=True, **weights)


def recurrence(trips):
    return loop("h = MatMul(v, m)  w = Tanh(h)  on = Identity(c)", trips, m=W[0])


def states(matrices):
    found = [X]
    for matrix in matrices:
        found.append(np.tanh(found[-1] @ matrix))
    return np.stack(found[1:])


def layers(count):
    text = """g (float[2,3] x) => (y, all) { y, all = Scan(x, stack) <num_scan_inputs = 1, body =
        b (float[2,3] v, float[3,3] m) => (float[2,3] w, float[2,3] u) { h = MatMul(v, m) w = Tanh(h) u = Neg(w) }> }"""
    return parse(text, stack=W[:count])


@pytest.mark.parametrize(("trips", "loops", "copies"), [(1, 0, 1), (2, 0, 2), (12, 1, 1)])
def test_a_loop_or_a_scan_is_kept_where_that_is_smaller(trips, loops, copies):
    looped, scanned = ipu.compile(recurrence(trips)), ipu.compile(layers(trips))
    for bundle in (looped, scanned):
        assert (ops(bundle).count("Loop"), ops(bundle).count("Tanh")) == (loops, copies)
    assert_same(run(looped, x=X), {"y": states([W[0]] * trips)[-1]})
    assert_same(run(scanned, x=X), {"y": states(W[:trips])[-1], "all": -states(W[:trips])})


def test_a_loop_of_100_000_iterations_is_small():
    bundle = ipu.compile(loop("w = Add(v, one)  on = Identity(c)", 100_000, one=ONE))
    assert bundle.onnx.ByteSize() < 50_000
    np.testing.assert_array_equal(run(bundle, x=X)["y"], X + 100_000)


@pytest.mark.parametrize("trips", ["", "forever"])
def test_a_while_loop_that_a_counter_ends(trips):
    text = """g (float[2,3] x) => (n, y, all) { n, y, all = Loop(forever, yes, zero, x) <body =
        b (int64 i, bool c, int64 k, float[2,3] v) => (bool on, int64 j, float[2,3] w, float[2,3] u) {
            j = Add(k, three)  on = Less(j, limit)  w = Add(v, x)  u = Identity(v) }> }"""
    numbers = {"zero": np.int64(0), "three": np.int64(3), "limit": np.int64(100), "forever": NO_LIMIT}
    model = parse(text, yes=True, **numbers)
    model.graph.node[0].input[0] = trips  # an older onnx cannot parse an input that is left out
    bundle = ipu.compile(model)
    assert ops(bundle).count("Loop") == 1
    every = X * np.arange(1, 35, dtype=np.float32)[:, None, None]
    assert_same(run(bundle, x=X), {"n": np.int64(102), "y": X * 35, "all": every})


@pytest.mark.parametrize(("scale", "doublings"), [(1, 9), (64, 3), (4096, 1)])
def test_the_data_ends_a_loop_long_before_its_bound(scale, doublings):
    body = "w = Add(v, v)  top = ReduceMax<keepdims=0>(w)  on = Less(top, limit)"
    bundle = ipu.compile(loop(body, 10**6, limit=np.float32(1000)))
    assert len(ops(bundle)) < 30
    assert_same(run(bundle, x=X * scale), {"y": X * scale * 2**doublings})


def test_scan_outputs_see_the_iteration_number():
    body = "f = Cast<to=1>(i)  w = Add(v, f)  on = Identity(c)  k = Mul(i, i)"
    bundle = ipu.compile(loop(body, 20, outputs="y, all, squares", results="float[2,3] w, float[2,3] v, int64 k"))
    sums = np.cumsum([0, *range(20)]).astype(np.float32)[:, None, None]
    assert ops(bundle).count("Loop") == 1
    assert_same(run(bundle, x=X), {"y": X + sums[-1], "all": X + sums[:-1], "squares": np.arange(20) ** 2})


def test_scan_outputs_whose_length_the_data_decides_are_refused():
    body = "w = Add(v, v)  top = ReduceMax<keepdims=0>(w)  on = Less(top, one)"
    with pytest.raises(ipu.Error, match="steps depends on the data"):
        import_onnx(loop(body, 50, outputs="y, all", results="float[2,3] w, float[2,3] v", one=ONE))


def test_a_kept_scan_along_other_axes_and_directions():
    text = """g (float[2,20] x) => (y, all) { y, all = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
        body = b (float[2] s, float[2] v) => (float[2] t, float[2] u) { t = Add(s, v) u = Neg(t) }> }"""
    bundle, x = ipu.compile(parse(text, zero=np.zeros(2, np.float32))), np.arange(40, dtype=np.float32).reshape(2, 20)
    assert ops(bundle).count("Loop") == 1
    assert_same(run(bundle, x=x), {"y": x.sum(1), "all": -x[:, ::-1].cumsum(1)[:, ::-1]})


def test_nested_loops_and_branches_read_outer_values():
    body = """on = Identity(c)  f = Cast<to=1>(i)
        w = Loop(trips, yes, v) <body = inner (int64 j, bool d, float[2,3] p) => (bool more, float[2,3] q) {
            more = Identity(d)  below = Less(j, i)
            q = If(below) <then_branch = t () => (float[2,3] a) { h = MatMul(p, m)  s = Add(h, x)  a = Tanh(s) },
                           else_branch = e () => (float[2,3] z) { r = Mul(v, f)  k = Sin(r)  z = Add(p, k) }> }>"""
    bundle, v = ipu.compile(loop(body, 4, m=W[0])), X
    for i in range(4):
        p = v
        for j in range(4):
            p = np.tanh(p @ W[0] + X) if j < i else p + np.sin(v * i)
        v = p
    assert (ops(bundle).count("Loop"), ops(bundle).count("If")) == (2, 1)
    assert_same(run(bundle, x=X), {"y": v}, atol=1e-4)


def test_only_the_branch_taken_runs():
    text = """g (float[2,3] x, int64 row) => (y) { inside = Less(row, two)  y = If(inside) <
        then_branch = t () => (float[3] a) { a = Gather(x, row) },
        else_branch = e () => (float[3] b) { b = ReduceSum<keepdims=0>(x, axes) }> }"""
    bundle = ipu.compile(parse(text, two=np.int64(2), axes=np.int64([0])))
    assert "Gather" not in [node.op_type for node in bundle.onnx.graph.node]
    assert_same(run(bundle, x=X, row=np.int64(1)), {"y": X[1]})
    assert_same(run(bundle, x=X, row=np.int64(1000)), {"y": X.sum(0)})


def test_a_scan_over_stacked_weights_is_split_with_its_weights():
    stack = np.random.default_rng(0).normal(0, 0.1, (12, 128, 128)).astype(np.float32)
    text = """g (float[2,128] x) => (y) { y = Scan(x, stack) <num_scan_inputs = 1,
        body = b (float[2,128] v, float[128,128] m) => (float[2,128] w) { h = MatMul(v, m)  w = Tanh(h) }> }"""
    bundle, x = ipu.compile(parse(text, stack=stack), ipus=2), stack[0, :2] * 10
    held = [each.memory.weights for each in bundle.plan.ipus]
    assert len(held) == 2 and stack.nbytes / 4 < min(held) and sum(held) < 1.1 * stack.nbytes
    y = x
    for matrix in stack:
        y = np.tanh(y @ matrix)
    assert_same(run(bundle, x=x), {"y": y})


@pytest.mark.parametrize("scanned", [False, True])
def test_an_imported_loop_of_fixed_count_is_trained(scanned):
    torch = pytest.importorskip("torch")
    graph = import_onnx(layers(12) if scanned else recurrence(12))
    assert "Loop" in [node.op for node in graph.model.nodes]
    outputs, _ = graph.subgraphs["default"]
    with graph:
        loss = bF.sum(bF.square(outputs["y"]))
    with ipu.Session(graph, {"loss": loss}, loss=loss, optimizer=optimizers.SGD(0.1), device="sim") as session:
        session.run({"x": X})
        (trained,) = session.weights().values()
    weight, y = torch.tensor(W if scanned else W[0], requires_grad=True), torch.tensor(X)
    for matrix in weight if scanned else [weight] * 12:
        y = torch.tanh(y @ matrix)
    y.square().sum().backward()
    np.testing.assert_allclose((weight.detach().numpy() - trained) / 0.1, weight.grad, rtol=1e-3, atol=1e-5)


def test_a_body_whose_shapes_depend_on_the_iteration_is_unrolled():
    body = """on = Identity(c)  end = Add(i, one)  part = Slice(ramp, zero, end)  scaled = Mul(part, part)
        total = ReduceSum<keepdims=0>(scaled)  s = Mul(x, total)  w = Add(v, s)"""
    ramp = np.arange(1, 21, dtype=np.float32)
    bundle = ipu.compile(loop(body, 20, one=np.int64([1]), zero=np.int64([0]), ramp=ramp))
    assert "Loop" not in ops(bundle)
    assert_same(run(bundle, x=X), {"y": X + X * np.cumsum(ramp**2).sum()})


def test_a_state_that_grows_is_unrolled():
    text = """g (float[2,3] x) => (y) { y = Loop(trips, yes, x) <body =
        b (int64 i, bool c, float[N,3] v) => (bool on, float[M,3] w) { on = Identity(c) w = Concat<axis=0>(v, x) }> }"""
    bundle = ipu.compile(parse(text, trips=np.int64(20), yes=True))
    assert "Loop" not in ops(bundle)
    assert_same(run(bundle, x=X), {"y": np.tile(X, (21, 1))})


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_torch_loop():
    torch = pytest.importorskip("torch")

    class Repeated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, x):
            for _ in range(100):  # torch itself unrolls shorter ones
                x = torch.tanh(self.layer(x)) + x / 2
            return x

    module, x = Repeated(), torch.tensor(X)
    bundle = ipu.compile(torch.jit.script(module), x)
    assert "Loop" in ops(bundle) and ops(bundle).count("Tanh") < 20  # torch repeats the body a few times
    assert_same(run(bundle, **{bundle.onnx.graph.input[0].name: X}), {"output": module(x).detach().numpy()})


def test_a_program_of_several_entry_points_is_imported_as_one():
    with bF.Graph() as graph:
        x, w = bF.placeholder("float32", [2, 3], "x"), bF.variable(W[0], "w")
        graph.add_subgraph("a", {"a": bF.tanh(x @ w)}, {"x": x})
        graph.add_subgraph("b", {"b": bF.sin(x @ w)}, {"x": x})
    with ipu.Session(graph, subgraph=["a", "b"], device="sim") as session:
        model = session.onnx
    assert "__entry" in {item.name for node in all_nodes(model) for item in node.attribute}
    assert not any("__entry" in node.attrs for node in import_onnx(model).module.graph.walk())


@pytest.mark.parametrize("rate", [16000, np.int64(16000)])
def test_a_constant_resolves_a_branch_and_the_other_is_not_examined(rate):
    model = parse("""g (float[2,3] x, int64 rate) => (float[2,3] y) {
        wide = Constant<value = int64 {16000}>()
        is_wide = Equal(rate, wide)
        y = If(is_wide) <
            then_branch = yes () => (float[2,3] a) { a = Neg(x) },
            else_branch = no () => (float[2,3] b) { n = NonZero(x) b = Cast<to = 1>(n) }>
    }""")
    bundle, x = ipu.compile(model, constants={"rate": rate}), np.ones((2, 3), "f")
    assert list(bundle.subgraph().feeds) == ["x"]
    np.testing.assert_array_equal(run(bundle, x=x)["y"], -x)
    for constants, message in (({}, "NonZero"), ({"speed": 1}, "'speed'"), ({"rate": 0.5}, "'rate'")):
        with pytest.raises(ipu.Error, match=message):
            ipu.compile(model, constants=constants)
