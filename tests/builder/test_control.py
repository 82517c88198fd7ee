"""bF.cond and bF.while_loop give what Python's `if` and `while` give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import EGDD, SGD, Accumulator
from support.graphs import normal


def session_of(function, *, options=None, **feeds):
    with bF.Graph() as graph:
        result = function(**{name: bF.placeholder(np.asarray(x).dtype, np.shape(x), name) for name, x in feeds.items()})
    return ipu.Session(graph, result, device="sim", **options or {})


def run(function, **feeds):
    return session_of(function, **feeds).run(feeds)


def ops(session):
    return [node.op_type for node in session.onnx.graph.node]


def test_only_the_branch_taken_runs():
    def guarded(x, i):
        return bF.cond(i < 3, lambda: {"y": x[i], "n": 12 // (3 - i)}, lambda: {"n": 0, "y": -1})

    x = np.float32([10, 20, 30])
    assert run(guarded, x=x, i=1) == {"y": 20, "n": 6}
    assert run(guarded, x=x, i=3) == {"y": -1, "n": 0}


def test_a_branch_may_return_what_it_is_given_and_the_same_twice():
    def pick(p, x):
        return bF.cond(p, lambda: (x, x, True), lambda: (-x, bF.variable([5.0]), False))

    np.testing.assert_equal(run(pick, p=True, x=[2.0]), ([2], [2], True))
    np.testing.assert_equal(run(pick, p=False, x=[2.0]), ([-2], [5], False))


@given(st.integers(1, 200), st.integers(0, 60))
def test_collatz_stops_at_its_condition_or_at_the_limit(start, limit):
    def collatz(n):
        def step(s):
            return {"n": bF.cond(s.n % 2 == 0, lambda: s.n // 2, lambda: 3 * s.n + 1), "steps": s.steps + 1}

        return bF.while_loop(lambda s: s.n != 1, step, {"steps": 0, "n": n}, max_iterations=limit)

    n, steps = start, 0
    while n != 1 and steps < limit:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    assert run(collatz, n=start) == {"steps": steps, "n": n}


def test_nested_loops_read_what_is_around_them():
    def triangle(n):
        def row(s):
            _, total = bF.while_loop(
                lambda t: t[0] < s[0], lambda t: (t[0] + 1, t[1] + t[0] * n), (0, s[1]), max_iterations=99
            )
            return s[0] + 1, total

        return bF.while_loop(lambda s: s[0] < n, row, (0, 0), max_iterations=99)[1]

    assert run(triangle, n=7) == sum(j * 7 for i in range(7) for j in range(i))


def test_a_long_loop_is_a_small_model():
    def count(x):
        return bF.while_loop(lambda s: s[0] < 100_000, lambda s: (s[0] + 1, s[1] + 1), (0, x), max_iterations=100_000)

    session = session_of(count, x=0.0)
    assert session.onnx.ByteSize() < 50_000 and session.run({"x": 0.0}) == (100_000, 100_000)


def test_a_custom_op_and_random_numbers_run_in_a_branch():
    def maybe(p, scores):
        boxes = bF.constant([[[0, 0, 9, 9], [0, 0, 9, 10], [20, 20, 30, 30]]], "float32")
        return bF.cond(
            p, lambda: bF.batched_nms(scores, boxes, max_detections=2).indices, lambda: [[7, 7]] * np.ones(1, int)
        )

    assert run(maybe, p=True, scores=[[1.0, 2, 0]]).tolist() == [[1, 2]]
    assert run(maybe, p=False, scores=[[1.0, 2, 0]]).tolist() == [[7, 7]]


@pytest.mark.parametrize("options", [{}, {"ipus": 2}, {"batches_per_step": 3}])
def test_an_assignment_happens_only_in_the_branch_taken(options):
    def add_if_positive(x):
        total = bF.variable(0.0, "total")
        return bF.exp(bF.cond(bF.tanh(x) > 0, lambda: bF.assign(total, total + x), lambda: total) * 0) + total

    session = session_of(add_if_positive, x=1.0, options=options)
    assert [session.run({"x": x}) for x in (2.0, -9.0, 3.0, 1.0)] == [1, 3, 3, 6]
    assert session.weights()["total"] == 6


def test_each_iteration_sees_what_the_last_assigned():
    def double(n):
        v = bF.variable(1.0, "v")
        return bF.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, bF.assign(v, v * 2)), (0, 0.0), max_iterations=9)[
            1
        ]

    session = session_of(double, n=0)
    assert [session.run({"n": n}) for n in (3, 0, 2)] == [8, 0, 32] and session.weights()["v"] == 32


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: bF.cond(x[0] > 0, lambda: x, lambda: x[:2]), r"cond: .*float32\[3\] and .*float32\[2\]"),
        (lambda x: bF.cond(x[0] > 0, lambda: x, lambda: x.cast("int32")), r"float32\[3\] and .*int32\[3\]"),
        (lambda x: bF.cond(x[0] > 0, lambda: {"a": x}, lambda: {"b": x}), "gives 'a' and if_false gives 'b'"),
        (lambda x: bF.cond(x > 0, lambda: x, lambda: x), r"predicate must be one bool.*bool\[3\]"),
        (lambda x: bF.cond(x[0] > 0, x, x), "if_true must be a function"),
        (lambda x: bF.cond(x[0] > 0, lambda: None, lambda: None), "must be a tensor"),
        (lambda x: bF.cond(x[0] > 0, lambda: x @ x[:2], lambda: x), "^matmul: the inner sizes"),
        (
            lambda x: bF.while_loop(lambda s: True, lambda s: {"x": bF.concat([s.x, s.x])}, {"x": x}, max_iterations=2),
            r"while_loop: .*float32\[3\] into float32\[6\] at 'x'",
        ),
        (lambda x: bF.while_loop(lambda s: s.sum(), lambda s: s, x, max_iterations=2), "condition must be one bool"),
        (lambda x: bF.while_loop(lambda s: True, lambda s: s, x, max_iterations=2**31), "max_iterations must be"),
    ],
)
def test_what_is_wrong_is_refused_at_the_call(build, message):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [3], "x")
        with pytest.raises(ipu.Error, match=message):
            build(x)
        y = x + 1
    assert ipu.Session(graph, y, device="sim").run({"x": [1, 2, 3]}).tolist() == [2, 3, 4]  # the graph is still sound


def test_a_tensor_cannot_leave_its_branch():
    with bF.Graph() as graph:
        x, inside = bF.placeholder("float32", [], "x"), []
        bF.cond(x > 0, lambda: inside.append(x * 2) or inside[0], lambda: x)
        for use in (
            lambda: inside[0] + 1,
            lambda: ipu.compile(graph, inside[0]),
            lambda: bF.cond(x > 1, lambda: x, inside.pop),
        ):
            with pytest.raises(ipu.Error, match="exists only inside the branch"):
                use()


def test_the_branch_not_taken_brings_no_nan_into_a_gradient():
    def slope(x):
        return bF.gradients(bF.cond(x > 0, lambda: bF.sqrt(x), lambda: 3 * x), x)

    assert [run(slope, x=x) for x in (4.0, -4.0)] == [0.25, 3]


@pytest.mark.parametrize(("x", "power"), [(1.5, 6), (4.0, 2), (20.0, 1), (1.01, 9)])
def test_the_gradient_of_a_loop_that_the_data_ends(x, power):
    def slope(x):
        return bF.gradients(bF.while_loop(lambda s: s < 10, lambda s: s * x, x, max_iterations=8), x)

    assert run(slope, x=x) == pytest.approx(power * x ** (power - 1), rel=1e-5)


def recurrence(looped):
    with bF.Graph() as graph:
        x, w = bF.placeholder("float32", [2, 4], "x"), bF.variable(normal(4, 4) / 2, "w")
        h = bF.tanh(x @ bF.variable(normal(4, 4, seed=1), "first", trainable=False))
        if looped:
            _, h = bF.while_loop(
                lambda s: s[0] < 3, lambda s: (s[0] + 1, bF.tanh(s[1] @ w)), (0, h), max_iterations=10**6
            )
            h = bF.cond(x.sum() > 0, lambda: h * w[0], lambda: h)
        else:
            h = bF.tanh(bF.tanh(bF.tanh(h @ w) @ w) @ w)
            h = bF.where(x.sum() > 0, h * w[0], h)
        return graph, bF.mean(h * h)


@pytest.mark.parametrize("optimizer", [SGD(0.5), EGDD(0.5, 0.9)], ids=["SGD", "EGDD"])
@pytest.mark.parametrize("options", [{}, {"ipus": 2}, {"precision": "float16"}], ids=str)
def test_training_unrolls_a_loop_of_fixed_count(optimizer, options):
    found = []
    for graph, loss in map(recurrence, (True, False)):
        session = ipu.Session(graph, loss, loss=loss, optimizer=Accumulator(optimizer, 3), device="sim", **options)
        list(session.stream({"x": normal(2, 4, seed=seed)} for seed in range(9)))
        assert "Loop" not in ops(session)
        found.append(session.weights()["w"])
    assert np.abs(found[1] - normal(4, 4) / 2).max() > 0.01
    np.testing.assert_allclose(*found, atol=2e-3 if "precision" in options else 1e-5)


def test_a_loop_too_long_to_train_through_is_refused():
    with bF.Graph() as graph:
        w = bF.variable(2.0)
        loss = bF.while_loop(lambda s: s < 10, lambda s: s * w, bF.placeholder("float32", []), max_iterations=10**6)
    with pytest.raises(ipu.Error, match="too long to unroll: up to 1,000,000 iterations.*max_iterations"):
        ipu.Session(graph, loss, loss=loss, optimizer=SGD(0.1), device="sim")


def test_a_loop_that_no_gradient_crosses_stays():
    with bF.Graph() as graph:
        x = bF.while_loop(lambda s: s < 10, lambda s: s * 2, bF.placeholder("float32", [], "x"), max_iterations=10**6)
        loss = x * bF.variable(1.0, "w")
    session = ipu.Session(graph, loss, loss=loss, optimizer=SGD(0.5), device="sim")
    session.run({"x": 3.0})
    assert "Loop" in ops(session) and session.weights()["w"] == 1 - 0.5 * 12


def test_float16_converts_a_body_and_keeps_the_state():
    w, x = normal(16, 16) / 4, normal(2, 16)

    def loop(x):
        weight = bF.variable(w, "w")
        return bF.while_loop(
            lambda s: s[0] < 20, lambda s: (s[0] + 1, s[1] + bF.tanh(x @ weight)), (0, x), max_iterations=20
        )[1]

    session = session_of(loop, x=x, options={"precision": "float16"})
    assert session.weights()["w"].dtype == np.float16
    np.testing.assert_allclose(session.run({"x": x}), x + 20 * np.tanh(x @ w), atol=0.05)


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_the_condition_sees_what_the_body_assigned(in_a_branch):
    def counting(step):
        v = bF.variable(0.0, "v")

        def body(trips):
            bF.cond(step > 0, lambda: bF.assign(v, v + step), lambda: v) if in_a_branch else bF.assign(v, v + step)
            return trips + 1

        return bF.while_loop(lambda _: v < 3, body, 0, max_iterations=9)

    session = session_of(counting, step=np.float32(1))
    assert [session.run({"step": 1}) for _ in range(2)] == [3, 0] and session.weights()["v"] == 3


def test_a_branch_may_only_assign():
    def update(x):
        v = bF.variable(1.0, "v")
        return [bF.cond(x > 0, lambda: bF.group(bF.assign(v, v * x)), lambda: None)]

    session = session_of(update, x=np.float32(0))
    assert [session.run({"x": x}) for x in (2, -5, 3)] == [[None]] * 3 and session.weights()["v"] == 6


def test_the_gradient_of_a_loop_that_assigns():
    def factorial_times(x):
        c = bF.variable(0.0, "c")
        _, y = bF.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * bF.assign(c, c + 1)), (0, x), max_iterations=9
        )
        return y, bF.gradients(y, x)

    session = session_of(factorial_times, x=np.float32(0))
    assert [session.run({"x": 2}) for _ in range(2)] == [(12, 6), (240, 120)] and session.weights()["c"] == 6


def test_a_gradient_inside_a_branch_follows_what_was_computed_outside():
    def descend(x):
        v = bF.variable(0.0, "v")
        loss = (v - x) ** 2
        return bF.cond(x > 0, lambda: bF.assign(v, v - bF.gradients(loss, v) / 4), lambda: v)

    session = session_of(descend, x=np.float32(0))
    assert [session.run({"x": x}) for x in (8, -1, 8)] == [4, 4, 6]


@pytest.mark.parametrize("ipus", [None, 2])
def test_an_input_that_only_unused_state_needs(ipus):
    def two_states(x, z):
        step = lambda s: (s[0] + 1, s[1] * s[1], s[2] + 1)  # noqa: E731
        return bF.while_loop(lambda s: s[0] < 2, step, (0, x, z), max_iterations=5)[1]

    feeds = {"x": np.float32(3), "z": np.float32(0)}
    session = session_of(two_states, options={"ipus": ipus}, **feeds)
    assert [session.run(feeds), *session.stream([feeds])] == [81, 81]


def test_nesting_works_up_to_the_limit_and_is_refused_past_it(tmp_path):
    def chain(x, depth):
        return bF.cond(x == depth, lambda: x * 10, lambda: chain(x, depth - 1)) if depth else x

    with bF.Graph() as graph:
        x = bF.placeholder("int32", [], "x")
        graph.add_subgraph("chain", chain(x, 30))
        graph.add_subgraph("other", -x)
        with pytest.raises(ipu.Error, match="at most 30 deep"):
            chain(x, 31)
    ipu.compile(graph).save(tmp_path)
    session = ipu.Session(ipu.load(tmp_path), subgraph=["chain", "other"], device="sim")
    assert session.run({"x": 1}, subgraph="chain") == 10
