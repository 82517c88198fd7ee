"""Session options that change what a run does."""

import numpy as np
import pytest

from ipu.sim import popart, stand_ins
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


def test_with_virtual_graphs_off_placements_are_forgotten():
    def build(b, x):
        with b.virtualGraph(3):
            x = b.aiOnnx.neg([x])
        return b.aiOnnx.abs([x])

    assert apply(build, np.float32([2])) == 2


def pipeline(called=False, **settings):
    """loss = x * w0 * w1 * w2, with a stage for each weight."""
    b = builder()
    y = b.addInputTensor("FLOAT", [1], "x")
    for stage in range(3):
        w = b.addInitializedInputTensor(np.float32([1 + stage]), f"w{stage}")
        with b.virtualGraph(stage):
            inner = b.createSubgraphBuilder()
            inner.addOutputTensor(inner.aiOnnx.mul([inner.addUntypedInputTensor() for _ in range(2)]))
            y = b.aiGraphcore.call([y, w], 1, inner)[0] if called else b.aiOnnx.mul([y, w])
    made = popart.TrainingSession(
        b.getModelProto(),
        popart.DataFlow(8, [y]),
        y,
        popart.ConstSGD(0.02),
        popart.DeviceManager().createIpuModelDevice({"numIPUs": 3}),
        userOptions=options(enablePipelining=True, virtualGraphMode=popart.VirtualGraphMode.Manual, **settings),
    )
    made.prepareDevice()
    made.weightsFromHost()
    return made, y


@pytest.mark.parametrize("called", [False, True])
def test_a_pipeline_without_accumulation_trains_on_stale_weights(called):
    """Against the pipeline itself, cycle by cycle: three forward stages, and then two backward ones."""
    (made, y), w, x = pipeline(called), [1.0, 2.0, 3.0], np.linspace(1, 2, 8, dtype=np.float32)
    for _ in range(2):
        stashes, gradients = [[value] for value in x], [1.0] * 8
        for cycle in range(8 + 4):
            for stage in range(3):
                if 0 <= (batch := cycle - stage) < 8:
                    stashes[batch].append(stashes[batch][stage] * w[stage])
                if 0 <= (batch := cycle - (4 - stage)) < 8:
                    dy = gradients[batch]
                    gradients[batch], w[stage] = dy * w[stage], w[stage] - 0.02 * dy * stashes[batch][stage]
        np.testing.assert_allclose(run(made, {"x": x})[y].ravel(), [s[-1] for s in stashes], rtol=1e-4, atol=1e-6)


def test_stale_weights_with_recomputation_are_refused():
    with pytest.raises(popart.popart_exception, match="autoRecomputation is not simulated"):
        pipeline(autoRecomputation=popart.RecomputationType.Pipeline)


def test_importing_popxl_says_that_it_is_not_simulated(monkeypatch):
    monkeypatch.syspath_prepend(stand_ins.FOLDER)
    with pytest.raises(ImportError, match="PopXL is not simulated"):
        import popxl  # noqa: F401


@pytest.mark.parametrize(("fused", "gradient"), [(True, [[1, -1]]), (False, [[0, 0]])])
def test_a_confident_mistake_has_a_gradient_by_the_default_patterns(fused, gradient):
    b = builder()
    x, label = b.addInputTensor("FLOAT", [1, 2], "x"), b.addInputTensor("INT32", [1])
    chances = b.aiOnnx.softmax([x])
    loss, best = b.aiGraphcore.nllloss([chances, label]), b.aiOnnx.argmax([chances], 1)
    flow, device = popart.DataFlow(1, [loss, best, "Gradient___x"]), popart.DeviceManager().createCpuDevice()
    patterns = popart.Patterns()
    patterns.SoftMaxGradDirect = fused
    made = popart.TrainingSession(b.getModelProto(), flow, loss, popart.ConstSGD(1), device, patterns=patterns)
    made.prepareDevice()
    found = run(made, {x: np.float32([[200, 0]]), label: np.int32([1])})
    assert found["Gradient___x"].tolist() == gradient
    assert found[loss] == pytest.approx(-np.log(1e-7))


def negated(**values):
    return apply(lambda b, x: b.aiOnnx.neg([x]), np.float32([2]), **values)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: popart.Patterns().enablePattern("SoftMaxGradDirect", False), "Unknown pattern SoftMaxGradDirect"),
        (lambda: popart.Patterns(["Inplace"]), "Unknown pattern Inplace"),
        (lambda: setattr(popart.Patterns(), "SoftmaxGradDirect", False), "Patterns.SoftmaxGradDirect"),
        (lambda: setattr(popart.Patterns(), "MatMulOp", False), "'MatMulOp' is mandatory"),
        (lambda: negated(patterns=popart.Patterns(["InPlace"])), "must be enabled"),
        (lambda: setattr(options().automaticLossScalingSettings, "enable", True), "ScalingSettings.enable "),
        (lambda: negated(executionPhaseSettings=popart.ExecutionPhaseSettings(phases=2)), "requires VirtualGraphMode"),
        (lambda: negated(enableExplicitMainLoops=True), "requires useHostCopyOps"),
    ],
)
def test_a_setting_that_popart_refuses_is_not_ignored(use, message):
    with pytest.raises(popart.popart_exception, match=message):
        use()


def test_mandatory_patterns_may_be_left_out_without_asserts():
    assert negated(patterns=popart.Patterns(["InPlace"]).enableRuntimeAsserts(False)) == -2


def test_a_tensor_location_takes_its_tile_sets_or_not():
    off, io, on = popart.TensorStorage.OffChip, popart.TileSet.IO, popart.ReplicatedTensorSharding.On
    for place, tiles in ((popart.TensorLocation(off, on), 0), (popart.TensorLocation(off, io, io, on), 1)):
        assert (place.storage, int(place.storageTileSet), place.replicatedTensorSharding) == (off, tiles, on)


def test_execution_phases_need_only_some_ops_placed():
    def build(b, x):
        with b.executionPhase(0), b.virtualGraph(0):
            y = b.aiOnnx.mul([x, x])
        with b.executionPhase(1):
            return b.aiOnnx.sub([y, x])

    mode, phases = popart.VirtualGraphMode.ExecutionPhases, popart.ExecutionPhaseSettings(phases=2)
    assert apply(build, np.float32([3]), ipus=2, virtualGraphMode=mode, executionPhaseSettings=phases) == 6
