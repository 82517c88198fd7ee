"""Session options that change what a run does."""

import numpy as np
import pytest

from ipu.sim import popart
from support.popart_scripts import apply, builder, options, run, session

Mode, Tracking = popart.SyntheticDataMode, popart.GradientTensorTrackingMethod


def test_enums_have_their_cpp_numbers():
    members = [popart.ReductionType.Mean, popart.ScatterReduction.Mul, popart.DataType.FLOAT, Mode.RandomNormal]
    assert [int(member) for member in members] == [1, 3, 11, 2]
    assert [type(member)(int(member)) for member in members] == members


def test_stochastic_rounding_warns_once():
    with pytest.warns(UserWarning, match="stochastic rounding") as caught:
        assert apply(lambda b, x: b.aiOnnx.neg([x]), np.float16([2]), enableStochasticRounding=True) == -2
    assert len(caught) == 1


def test_synthetic_data_passes_nothing_to_or_from_the_host():
    b = builder()
    y = b.aiOnnx.exp([b.addInputTensor("FLOAT", [2])])
    anchors = {y: np.float32([7, 7])}
    session(b, [y], syntheticDataMode=Mode.Zeros).run(popart.PyStepIO({}, anchors))
    assert anchors[y].tolist() == [7, 7]


def test_synthetic_data_is_computed_with():
    b = builder()
    y = b.aiOnnx.reciprocal([b.addInputTensor("FLOAT", [2])])
    run(session(b, [y], syntheticDataMode=Mode.RandomNormal, enableFloatingPointChecks=True), {})
    with pytest.raises(popart.poplar_application_runtime_error):
        run(session(b, [y], syntheticDataMode=Mode.Zeros, enableFloatingPointChecks=True), {})


def scaled(batches, scale=(1024, False), dtype=np.float16, reduction=popart.ReductionType.Sum, size=4, **settings):
    """Trains w in sum(w * x) from 0, with x all ones."""
    b = builder()
    x = b.addInputTensor(popart.TensorInfo(np.ones(size, dtype)), "x")
    w = b.addInitializedInputTensor(np.zeros(size, dtype), "w")
    loss = b.aiGraphcore.identityloss([b.aiOnnx.mul([w, x])], reduction)
    made = popart.TrainingSession(
        b.getModelProto(),
        popart.DataFlow(batches, ["finalLossScale", "w"]),
        loss,
        popart.SGD({"defaultLearningRate": (1, True), "lossScaling": scale}),
        popart.DeviceManager().createCpuDevice(),
        userOptions=options(automaticLossScalingSettings=popart.AutomaticLossScalingSettings(True, **settings)),
    )
    made.prepareDevice()
    made.weightsFromHost()
    found = run(made, {x: np.ones((batches, size), dtype)})
    return found["finalLossScale"].tolist(), found["w"][:, 0].tolist()


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, [1024, 2048, 4096, 8192, 4096, 8192]),  # the edge is 65504 / 8 = 8188
        ({"binEdgeLocation": 0.03}, [1024, 2048, 1024, 2048, 1024, 2048]),
        ({"updatePeriod": 2}, [1024, 2048, 2048, 4096, 4096, 8192]),
        (
            {"toTrackTensors": ["w"], "gradientTensorTrackingMethod": Tracking.GradientsOfUserSpecifiedTensors},
            [1024, 2048, 4096, 8192, 4096, 8192],
        ),
    ],
)
def test_the_loss_scale_follows_the_gradients_and_leaves_the_updates_alone(settings, scales):
    assert scaled(6, **settings) == (scales, [-1, -2, -3, -4, -5, -6])


def test_the_loss_scale_may_pass_the_range_of_float16():
    found = scaled(3, (2**16, False), reduction=popart.ReductionType.Mean, size=64)
    assert found == ([2**16, 2**17, 2**18], [-1 / 64, -2 / 64, -3 / 64])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"scale": (8, True)}, "non-const loss scaling"),
        ({"dtype": np.float32}, "No tracked gradient tensors"),
        ({"binEdgeLocation": 2}, "binEdgeLocation"),
        ({"toTrackTensors": ["w"]}, "GradientsOfUserSpecifiedTensors"),
    ],
)
def test_loss_scaling_refuses(given, message):
    with pytest.raises(popart.popart_exception, match=message):
        scaled(2, **given)
