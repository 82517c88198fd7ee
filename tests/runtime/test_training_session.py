import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import EGDD, SGD, Accumulator, Adam, cosine, piecewise
from support.training import INITIAL, assert_close, batches, loss_and_gradients, network, session, trained

OPTIMIZERS = {
    "sgd": SGD(0.3, weight_decay=0.1, max_norm=0.2, loss_scaling=8),
    "momentum": SGD(piecewise(0.3, [2]), 0.9, weight_decay=0.1, no_decay=["w1"], max_norm=0.5),
    "adam": Adam(cosine(0.05, 4, warmup=2), weight_decay=0.1, max_norm=0.2),
    "egdd": EGDD(piecewise(0.3, [2]), 0.9, use_signs=False, loss_scaling=8),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def assert_same(found, expected):
    assert_close(found, expected, 0)


def test_sgd_follows_the_gradient_at_the_scheduled_rate():
    weights = dict(INITIAL)
    with session(SGD(lambda step: 0.5 / (step + 1))) as training:
        for step, feed in enumerate(batches(4)):
            assert (training.step, training.learning_rate) == (step, 0.5 / (step + 1))
            loss, gradients = loss_and_gradients(weights, feed)
            assert training.run(feed) == pytest.approx(loss, rel=1e-5)
            weights = {name: weights[name] - 0.5 / (step + 1) * gradients[name] for name in weights}
        assert_close(training.weights(), weights)


@pytest.mark.parametrize("layout", [{}, {"replicas": 2}], ids=["accumulated", "replicated"])
def test_max_norm_limits_the_mean_gradient(layout):
    found = trained(Accumulator(SGD(1.0, max_norm=0.01, loss_scaling=64), 2), 2 * layout.get("replicas", 1), **layout)
    assert np.linalg.norm([found[name] - INITIAL[name] for name in INITIAL]) == pytest.approx(0.01, rel=1e-3)


@each_optimizer
@pytest.mark.parametrize(
    ("accumulate", "layout"),
    [
        (12, {}),
        (3, {"replicas": 4}),
        (12, {"staged": True}),
        (6, {"staged": True, "replicas": 2}),
        (12, {"ipus": 2}),
    ],
)
def test_any_layout_gives_the_weights_of_one_ipu_on_the_global_batch(optimizer, accumulate, layout):
    expected = trained(optimizer, 3, rows=24)
    assert abs(expected["w0"] - INITIAL["w0"]).max() > 1e-3
    assert_close(trained(Accumulator(optimizer, accumulate), 36, **layout), expected)


@each_optimizer
def test_weights_are_untouched_between_updates_and_every_run_has_its_result(optimizer):
    with session(Accumulator(optimizer, 3), replicas=2) as training:
        assert training.micro_batches_per_step == 6
        weights = training.weights()
        for index, feed in enumerate(batches(13), start=1):
            assert training.run(feed) == pytest.approx(loss_and_gradients(weights, feed)[0], rel=1e-5)
            if index % 6:
                assert_same(training.weights(), weights)
            weights = training.weights()
            assert training.step == index // 6
    assert_same(weights, trained(Accumulator(optimizer, 3), 12, replicas=2))


@settings(max_examples=12)
@given(st.sampled_from(list(OPTIMIZERS)), st.integers(1, 3), st.integers(1, 2), st.integers(0, 12))
def test_a_run_resumed_anywhere_is_bit_exact(name, accumulate, replicas, cut):
    optimizer, feeds = Accumulator(OPTIMIZERS[name], accumulate), batches(12)
    with session(optimizer, replicas=replicas) as whole:
        losses = list(whole.stream(feeds))
        expected = whole.state()
    with session(optimizer, replicas=replicas) as first, session(optimizer, replicas=replicas) as second:
        found = list(first.stream(feeds[:cut]))
        second.run(feeds[0])  # loading replaces whatever was there
        second.load_state(first.state())
        assert found + list(second.stream(feeds[cut:])) == losses
        assert_same(second.state(), expected)


@each_optimizer
def test_state_loads_into_another_layout(optimizer):
    with session(optimizer, rows=12) as one, session(Accumulator(optimizer, 6), staged=True) as pipeline:
        one.run(batches(1, 12)[0])
        pipeline.load_state(one.state())
        list(pipeline.stream(batches(12)[6:]))
        assert_close(pipeline.weights(), trained(optimizer, 2, rows=12))


def test_stream_reads_no_further_than_the_step():
    feeds = iter(batches(9))
    with session(Accumulator(SGD(0.1), 4)) as training:
        next(training.stream(feeds))
    assert len(list(feeds)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": np.array(2)}, "version 1"),
        ({"weights/w0": np.zeros((4, 5), np.float32)}, r"'weights/w0' is float32\[4, 5\]"),
        ({"optimizer/w1/v": None}, "lacks 'optimizer/w1/v'"),
        ({"progress": np.array([0, 1, 2, 1])}, "middle of a step with accum_steps=2"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(change, message):
    with session(Adam(0.1)) as training:
        old = training.state()
        training.run(batches(1)[0])
        before = training.state()
        with pytest.raises(ipu.Error, match=message):
            training.load_state({key: value for key, value in {**old, **change}.items() if value is not None})
        assert_same(training.state(), before)


@each_optimizer
def test_frozen_weights_pass_gradients_on_and_stay(optimizer):
    with session(optimizer, frozen=["w2"]) as training:
        training.run(batches(1)[0])
        assert [np.array_equal(w, INITIAL[name]) for name, w in training.weights().items()] == [False, False, True]
        assert list(training.optimizer_state()) == ["w0", "w1"]


@each_optimizer
def test_the_graph_is_left_as_it_was(optimizer):
    graph, loss = network()
    before = graph.builder.getModelProto()
    with ipu.Session(graph, loss=loss, optimizer=Accumulator(optimizer, 2), device="sim") as training:
        assert [training.run(feed) for feed in batches(3)] == [{}] * 3
        assert training.step == 1
    assert graph.builder.getModelProto() == before


@pytest.mark.parametrize("optimizer", [SGD(0.5), EGDD(0.5, 0)])
def test_assigned_variables_count_real_micro_batches_only(optimizer):
    with bF.Graph() as graph:
        x, seen = bF.placeholder("float32", [], "x"), bF.variable(0.0, "seen")
        order = bF.variable([1, 0], "order")
        loss = bF.gather(bF.variable([1.0, 2.0], "w"), order)[0] * x + seen
        count = bF.assign(seen, seen + 1)
    with ipu.Session(graph, count, loss=loss, optimizer=Accumulator(optimizer, 3), device="sim") as training:
        assert [training.run({x: 1.0}) for _ in range(3)] == [1, 2, 3]
        assert_close(training.weights(), {"seen": 3, "order": [1, 0], "w": [1, 1.5]})


def test_a_micro_batch_that_fails_is_dropped():
    with bF.Graph() as graph:
        loss = bF.embedding(bF.variable([1.0, 2.0], "w"), bF.placeholder("int32", [], "i"))
    with ipu.Session(graph, loss, loss=loss, optimizer=Accumulator(SGD(1), 2), device="sim") as training:
        for good in (0, 1):
            with pytest.raises(ipu.Error, match="index 7"):
                training.run({"i": 7})
            training.run({"i": good})
        assert training.weights()["w"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize("make", [SGD, lambda rate, **options: EGDD(rate, 0, **options)], ids=["sgd", "egdd"])
def test_loss_scaling_keeps_small_float16_gradients(make):
    def moved(scale):
        with bF.Graph() as graph:
            loss = bF.variable(0.0, "w", dtype="float16") * 1e-4 * 1e-4
        with ipu.Session(graph, loss=loss, optimizer=make(1e6, loss_scaling=scale), device="sim") as training:
            training.run({})
            return training.weights()["w"]

    assert (moved(1), moved(4096)) == (0, pytest.approx(-0.01, rel=5e-3))


@each_optimizer
def test_mixed_precision_keeps_float32_weights(optimizer):
    found = trained(Accumulator(optimizer, 5), 10, staged=True, precision="float16")
    expected = trained(optimizer, 2, rows=10)
    assert found["w0"].dtype == np.float32 and not np.allclose(found["w0"], expected["w0"], rtol=0, atol=1e-6)
    assert_close(found, expected, 3e-3)


def egdd_trajectory(start, gradients, **parameters):
    with bF.Graph() as graph:
        gradient = bF.placeholder("float32", np.shape(start))
        loss = bF.sum(bF.variable(start, "w") * gradient)
    with ipu.Session(graph, loss=loss, optimizer=EGDD(**parameters), device="sim") as training:
        for value in gradients:
            training.run({gradient: value})
            yield {"var": training.weights()["w"], **training.optimizer_state().w}


def test_egdd_reaches_lingvos_values():
    first, second = egdd_trajectory([0.5, 1.0], [[0.1, -0.5], [-1.0, -1.5]], learning_rate=0.1, momentum=0.9, beta=0.1)
    np.testing.assert_allclose([first["var"], second["var"]], [[0.49, 1.05], [0.5801, 1.2466]], atol=1e-4)


def test_egdd_matches_every_recorded_trajectory(golden):
    arrays, cases = np.load(golden / "egdd/arrays.npz"), json.loads((golden / "egdd/cases.json").read_text())["cases"]
    assert len(cases) == 16
    for case in cases:
        name = case["name"]
        steps = list(egdd_trajectory(arrays[f"{name}/var"][0], arrays[f"{case['problem']}/grads"], **case["params"]))
        for slot in steps[0]:
            expected = arrays[f"{name}/{slot}"][1:]
            found = np.reshape([step[slot] for step in steps], expected.shape)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=f"{name}/{slot}")


def test_schedules():
    assert [cosine(1, 6, warmup=2, final=0.2)(s) for s in (0, 1, 2, 4, 6, 9)] == pytest.approx(
        [0.5, 1, 1, 0.6, 0.2, 0.2]
    )
    assert [piecewise(1, [5, 3], warmup=2)(s) for s in (0, 2, 3, 5)] == pytest.approx([0.5, 1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: session(Accumulator(SGD(0.1), 4), staged=True), r"3 stages has 5.*Accumulator\(optimizer, 5\)"),
        (lambda: session(EGDD(0.1, 0.9), recompute=True), "EGDD cannot take recompute"),
        (lambda: session(SGD(0.1), frozen=INITIAL), "no variable that can be trained"),
        (lambda: session(SGD(0.1), frozen=["w9"]), "'w9' is listed as frozen"),
        (lambda: session(SGD(0.1, no_decay="bias")), "'bias' is listed"),
        (lambda: session(SGD), "must be one of bF.optimizers"),
        (lambda: session(None), "both `loss` and `optimizer`"),
        (lambda: session(SGD(lambda step: float("nan"))), "learning rate at step 0 must be 0 or more"),
        (lambda: session(SGD(0.1), batches_per_step=4), "Accumulator instead"),
        (lambda: SGD(-1), "learning_rate must be 0 or more, not -1"),
        (lambda: SGD(0.1, nesterov=True), "nesterov needs a momentum"),
        (lambda: Adam(0.1, 1.0), "beta1 must be from 0 to below 1"),
        (lambda: Accumulator(SGD(0.1), 2.5), "whole number"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ipu.Error, match=message):
        call()


@pytest.mark.parametrize("optimizer", [Accumulator(SGD(0.1), 5), EGDD(0.1, 0)])
@pytest.mark.parametrize("home", [0, 2])
def test_a_tied_weight_must_stay_on_one_ipu(optimizer, home):
    with bF.Graph() as graph:
        w, h = bF.variable(2.0, "w"), bF.placeholder("float32", [], "x")
        for stage, number in enumerate([0, 1, home]):
            with bF.stage(stage, number):
                h = h * (3.0 if stage == 1 else w)
    if home:
        with pytest.raises(ipu.Error, match="'w'.*one IPU"):
            ipu.Session(graph, loss=h, optimizer=optimizer, device="sim")
        return
    with ipu.Session(graph, loss=h, optimizer=optimizer, device="sim") as training:
        list(training.stream([{"x": 1.0}] * training.micro_batches_per_step))
        assert training.weights()["w"] == pytest.approx(2 - 0.1 * 12)


def test_a_frozen_weight_on_two_ipus_is_saved_once_and_restored_on_both():
    with bF.Graph() as graph:
        frozen, h = bF.variable(2.0, "frozen", trainable=False), bF.variable(1.0, "w")
        for stage in range(2):
            with bF.stage(stage):
                h = h * frozen
    with ipu.Session(graph, h, loss=h, optimizer=Accumulator(SGD(1), 3), device="sim") as training:
        state = training.state()
        assert set(state) == {"weights/w", "weights/frozen", "step", "version"}
        training.load_state({**state, "weights/frozen": np.float32(3)})
        assert list(training.stream([{}] * 3)) == [9] * 3
        assert training.weights() == {"w": -8, "frozen": 3}


def test_an_infeed_trains_every_replica_on_its_shard():
    with bF.Graph() as graph:
        queue = ipu.infeed.InfeedQueue(1)
        queue.set_number_of_shards(2)
        x = bF.placeholder("float32", [2])
        enqueue = queue.split_inputs_and_generate_enqueue_ops([x])
        loss = bF.sum(queue.generate_dequeue_op()[0] * bF.variable(1.0, "w"))
    with ipu.Session(graph, loss, loss=loss, optimizer=Accumulator(SGD(1), 2), device="sim") as training:
        for values in ([1, 2], [3, 6]):
            training.run(enqueue, feed_dict={x: values})
            assert training.run().tolist() == values
        assert training.weights()["w"] == -2
