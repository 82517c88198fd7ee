"""If, Loop, Scan and Call through PopART's own API."""

import numpy as np
import pytest

from ipu.sim import popart
from support.graphs import normal
from support.popart_scripts import apply, builder, run, session

X = normal(3, 4)


def nested(b, inputs, build):
    inner = b.createSubgraphBuilder()
    for result in build(inner.aiOnnx, *(inner.addUntypedInputTensor() for _ in range(inputs))):
        inner.addOutputTensor(result)
    return inner


def loop(b, trips, state, build):
    start = [trips if isinstance(trips, str) else b.aiOnnx.constant(np.int64(trips)), b.aiOnnx.constant(np.array(True))]
    return b.aiOnnx.loop([*start, *state], len(state), nested(b, 2 + len(state), build))


@pytest.mark.parametrize("flag", [True, False])
def test_if(flag):
    def build(b, condition, x):
        negated, doubled = nested(b, 0, lambda op: [op.neg([x])]), nested(b, 0, lambda op: [op.add([x, x])])
        return b.aiOnnx.logical_if([condition], 1, negated, doubled)[0]

    np.testing.assert_array_equal(apply(build, np.array(flag), X), 2 * X if flag else -X)


def test_a_loop_compares_its_counter_with_a_64_bit_constant():
    def build(b, x):
        last, inner = b.aiOnnx.constant(np.int64(2)), b.createSubgraphBuilder()
        number = inner.addInputTensor(popart.TensorInfo("INT64", []))
        inner.addUntypedInputTensor()
        total = inner.aiOnnx.add([inner.addUntypedInputTensor(), x])
        inner.addOutputTensor(inner.aiOnnx.less([number, last]))
        inner.addOutputTensor(total)
        return b.aiOnnx.loop([b.aiOnnx.constant(np.int64(9)), b.aiOnnx.constant(np.array(True)), x], 1, inner)[0]

    np.testing.assert_allclose(apply(build, X), 4 * X, rtol=1e-6)


@pytest.mark.parametrize("backward", [0, 1])
@pytest.mark.parametrize(("x", "axis"), [(X, 0), (X, -1), (X[0], 0)])
def test_a_scan_concatenates_what_onnx_would_stack(x, axis, backward):
    rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)[:: -1 if backward else 1]

    def build(b, start, scanned):
        body = nested(b, 2, lambda op, total, row: [op.add([total, row]), op.add([total, row])])
        walk = {"scan_input_axes": [axis], "scan_input_directions": [backward]}
        return b.aiOnnx.scan([start, scanned], 2, body, 1, **walk)[1]

    np.testing.assert_allclose(apply(build, np.zeros_like(rows[0]), x), rows.cumsum(0).ravel(), rtol=1e-5)


def test_one_graph_is_called_twice():
    def build(b, x):
        callee = nested(b, 1, lambda op, value: [op.mul([value, value])])
        return b.aiGraphcore.call(b.aiGraphcore.call([x], 1, callee), 1, callee)[0]

    np.testing.assert_allclose(apply(build, X), X**4, rtol=1e-5)


def test_a_loop_reads_the_weights_that_the_host_wrote():
    b = builder()
    w, x = b.addInitializedInputTensor(X), b.addInputTensor(popart.TensorInfo(X))
    (y,) = loop(b, 3, [x], lambda op, number, going, total: [going, op.add([total, w])])
    made = session(b, [y], constantWeights=False)
    made.writeWeights(popart.PyWeightsIO({w: np.ones_like(X)}))
    made.weightsFromHost()
    np.testing.assert_allclose(run(made, {x: X})[y], X + 3, rtol=1e-6)


def test_a_count_that_is_fed_is_refused():
    def build(b, trips, x):
        return loop(b, trips, [x], lambda op, number, going, value: [going, op.neg([value])])[0]

    with pytest.raises(popart.popart_exception, match="constant"):
        apply(build, np.array(3, np.int32), X)


def test_a_loop_cannot_be_trained():
    b = builder()
    w = b.addInitializedInputTensor(X)
    (y,) = loop(b, 3, [w], lambda op, number, going, value: [going, op.tanh([value])])
    loss = b.aiGraphcore.l1loss([y], 1.0)
    device = popart.DeviceManager().acquireAvailableDevice(1)
    with pytest.raises(popart.popart_exception, match="Loop"):
        popart.TrainingSession(b.getModelProto(), popart.DataFlow(1, [y]), loss, popart.ConstSGD(0.1), device)


@pytest.mark.parametrize("options", [{}, {"explicitRecomputation": True, "enablePipelining": True}])
def test_alias_zero_copy_needs_explicit_recomputation_and_no_pipeline(options):
    with pytest.raises(popart.popart_exception, match=r"(?i)alias ?zero ?copy"):
        apply(lambda b, x: b.aiOnnx.neg([x]), X, aliasZeroCopy=True, **options)
