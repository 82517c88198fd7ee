"""The simulator's TrainingSession, driven as a PopART script drives it."""

import numpy as np
import onnx
import pytest

from ipu.sim import popart

ONES = np.ones(4, np.float32)


def dot(through=lambda builder, w: w):
    """loss = sum(through(w) * x), so without `through` the gradient is x."""
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [4], "x"), builder.addInitializedInputTensor(ONES, "w")
    product = builder.aiOnnx.mul([through(builder, w), x])
    return builder, builder.aiGraphcore.identityloss([product], popart.ReductionType.Sum)


def start(model, loss, optimizer=None, anchors=(), batches=1, ipus=1, **settings):
    options = popart.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    session = popart.TrainingSession(
        model.getModelProto() if isinstance(model, popart.Builder) else model,
        popart.DataFlow(batches, list(anchors)),
        loss,
        optimizer or popart.ConstSGD(1.0),
        popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus}),
        userOptions=options,
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, x):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": np.asarray(x, np.float32)}, anchors))
    return anchors


def weight(session, name="w"):
    array = np.empty(4, np.float32)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [
        ({}, 1),
        ({"accumulationAndReplicationReductionType": popart.ReductionType.Mean}, 6),
        (
            {
                "accumulationAndReplicationReductionType": popart.ReductionType.Mean,
                "meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy.Running,
            },
            6,
        ),
    ],
)
def test_gradients_are_summed_unless_mean_is_asked_for(settings, divisor):
    layout = {"accumulationFactor": 3, "replicatedGraphCount": 2, "batches": 2, "ipus": 2}
    switches = {"enableGradientAccumulation": True, "enableReplicatedGraphs": True}
    name = popart.reservedGradientPrefix() + "w"
    session = start(*dot(), popart.ConstSGD(1.0, loss_scaling=4), [name], **layout, **switches, **settings)
    x = np.arange(48).reshape(2, 3, 2, 4)
    np.testing.assert_array_equal(step(session, x)[name], 4 * x)
    np.testing.assert_allclose(weight(session), 1 - x.sum((0, 1, 2)) / divisor, rtol=1e-6)


def test_only_values_that_are_not_constant_can_be_replaced():
    session = start(*dot(), popart.SGD({"defaultLearningRate": (1, False)}))
    session.updateOptimizerFromHost(popart.SGD({"defaultLearningRate": (3, False)}))
    for wrong, message in [
        (popart.ConstSGD(3), "learningRate is constant in only one"),
        (popart.SGD({"defaultLearningRate": (9, False), "defaultMomentum": (0.5, True)}), "momentum is the constant 0"),
        (popart.Adam({}), "one is Adam"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            session.updateOptimizerFromHost(wrong)
    step(session, ONES)
    assert weight(session).tolist() == [-2] * 4


@pytest.mark.parametrize("optimizer", [popart.Adam({}), popart.SGD({"defaultMomentum": (0.9, True)})])
def test_a_saved_model_holds_the_optimizer_state(tmp_path, optimizer):
    builder, loss = dot()
    first = start(builder, loss, optimizer)
    step(first, [1, 2, 3, 4])
    first.modelToHost(str(tmp_path / "saved.onnx"))
    assert list(onnx.load(tmp_path / "saved.onnx").graph.initializer[0].float_data) == weight(first).tolist()
    second = start(str(tmp_path / "saved.onnx"), loss, optimizer)
    for session in (first, second):
        step(session, -ONES)
    np.testing.assert_array_equal(weight(first), weight(second))


def test_a_weight_with_a_gradient_of_zero_decays_and_is_anchored_after_the_update():
    builder, loss = dot(lambda builder, w: builder.aiOnnx.floor([w]))
    session = start(builder, loss, popart.ConstSGD(1, 0.25), ["w", "Gradient___w", loss])
    assert [array.tolist() for array in step(session, ONES).values()] == [[0.75] * 4, [0] * 4, 4]


def test_dropout_drops_and_its_gradient_follows_the_mask():
    builder, loss = dot(lambda builder, w: builder.aiOnnx.dropout([w], 1, 0.75)[0])
    session = start(builder, loss, popart.SGD({"defaultLearningRate": (0, False)}), [loss, "Gradient___w"], 200)
    runs = []
    for seed in (1, 1, 2):
        session.setRandomSeed(seed)
        runs.append(step(session, np.ones((200, 4))))
    gradients = [run["Gradient___w"] for run in runs]
    assert set(gradients[0].flat) == {0, 4} and 0.2 < (gradients[0] > 0).mean() < 0.3
    np.testing.assert_array_equal(runs[0][loss], gradients[0].sum(1))
    assert [np.array_equal(gradients[0], other) for other in gradients[1:]] == [True, False]


def staged():
    builder = popart.Builder()
    h = builder.addInputTensor("FLOAT", [4], "x")
    for stage in range(2):
        with builder.virtualGraph(stage):
            h = builder.aiOnnx.mul([h, builder.addInitializedInputTensor(ONES)])
            loss = builder.aiGraphcore.identityloss([h])
    return builder, loss


def with_integers(builder, w):
    return builder.aiOnnx.gather([w, builder.addInitializedInputTensor(np.arange(4, dtype=np.int32), "i")])


PIPELINE = {"ipus": 2, "enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}
ACCUMULATE = {**PIPELINE, "enableGradientAccumulation": True}
CLIPPED = popart.ConstSGD(1, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: start(dot()[0], "w"), "must be a scalar"),
        (lambda: start(*dot(lambda b, w: b.aiOnnx.prelu([w, w]))), "no gradient for PRelu"),
        (lambda: start(*dot(lambda b, w: b.aiOnnx.pad([w], [1, -1], "edge"))), "no gradient for padding"),
        (lambda: start(*dot(with_integers)), "'i' is not one"),
        (lambda: start(*dot(lambda b, w: b.aiGraphcore.detach([w])), anchors=["Gradient___w"]), "leads to the loss"),
        (lambda: start(*staged(), **ACCUMULATE, accumulationFactor=2), "accumulationFactor must be at least 3"),
        (lambda: start(*staged(), **PIPELINE, batches=2), "batchesPerStep must be at least 3"),
        (lambda: start(*staged(), CLIPPED, **ACCUMULATE, accumulationFactor=3), "must not be Serial"),
        (lambda: popart.SGD({"defaultLearningRate": 0.1}), r"\(value, isConst\) tuple"),
        (lambda: popart.SGD({"learningRate": (0.1, True)}), "Invalid key 'learningRate'"),
        (lambda: popart.ConstSGD(0), "Constant, zero learning rate"),
        (lambda: popart.Adam({"defaultBeta1": (-1, True)}), "Negative beta1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(popart.popart_exception, match=message):
        call()


def test_running_needs_the_weights_on_the_device():
    builder, loss = dot()
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(builder.getModelProto(), popart.DataFlow(1, {}), loss, popart.ConstSGD(1), device)
    session.prepareDevice()
    with pytest.raises(popart.popart_exception, match="weightsFromHost"):
        step(session, ONES)


def test_a_weight_behind_an_empty_tensor_has_a_gradient_of_zeros():
    builder = popart.Builder()
    w, bound = builder.addInitializedInputTensor(ONES, "w"), builder.aiOnnx.constant(np.int64([4]))
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.slice([w, bound, bound])], popart.ReductionType.Sum)
    session = start(builder, loss, anchors=["Gradient___w"])
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({}, anchors))
    assert anchors["Gradient___w"].tolist() == [0] * 4
