"""Input and anchor buffers, callbacks and weights."""

import numpy as np
import pytest

from ipu.sim import popart
from support.popart_scripts import builder, run, session

Anchor = popart.AnchorReturnType
DATA = np.arange(4 * 2 * 3, dtype=np.float32).reshape(4, 2, 1, 3)  # [batches, replicas, *shape]


def scaling(anchor="All", batches=4, replicas=2, **options):
    b = builder()
    x, w = b.addInputTensor("FLOAT", [1, 3], "x"), b.addInitializedInputTensor(np.full(3, 2, np.float32), "w")
    b.addInputTensor("FLOAT", [1], "unused")
    anchors = {b.aiOnnx.mul([x, w], "y"): Anchor(anchor) if isinstance(anchor, str) else anchor}
    return session(b, anchors, batches, replicas, enableReplicatedGraphs=True, replicatedGraphCount=replicas, **options)


@pytest.mark.parametrize(
    ("anchor", "expected"),
    [("All", DATA), (Anchor("EveryN", 2), DATA[1::2]), ("Final", DATA[-1]), ("Sum", DATA.sum(0))],
)
def test_anchor_types(anchor, expected):
    result = run(scaling(anchor), {"x": DATA})["y:0"]
    assert result.shape == expected.shape and (result == expected * 2).all()


def test_leading_ones_are_dropped_and_a_list_means_all():
    assert scaling(batches=1, replicas=1).initAnchorArrays()["y:0"].shape == (1, 3)
    assert scaling(batches=1).initAnchorArrays()["y:0"].shape == (2, 1, 3)
    assert popart.DataFlow(2, ["y"]).art("y").id() == popart.AnchorReturnTypeId.All


def test_only_the_element_count_is_checked():
    assert (run(scaling(), {"x": DATA.reshape(3, 8)})["y:0"] == DATA * 2).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": DATA[:3]}, r"6 samples.*1 x 1 x 2 x 4 = 8 samples"),
        ({"x": DATA.T}, "not C-contiguous"),
        ({"x": DATA, "typo": DATA}, "'typo' is not an input"),
        ({}, "No array was given for the input 'x'"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(popart.popart_exception, match=message):
        run(scaling(), inputs)


def test_an_input_that_was_optimised_away_only_warns():
    with pytest.warns(UserWarning, match="'unused' was optimised away"):
        run(scaling(), {"x": DATA, "unused": DATA})


def test_bad_anchors():
    with pytest.raises(popart.popart_exception, match="period 3 .* must divide batchesPerStep, 4"):
        scaling(Anchor("EveryN", 3))
    with pytest.raises(popart.popart_exception, match="at least one anchor"):
        session(builder(), [])
    with pytest.raises(popart.popart_exception, match="'z' is not a tensor"):
        session(builder(), ["z"])


def test_callbacks_move_one_transfer_at_a_time_through_reused_buffers():
    rows, results = iter(DATA.reshape(8, 3)), []
    given, taken = np.empty(3, np.float32), np.empty(3, np.float32)

    def give(name, prefetch):
        given[:] = next(rows)
        return given

    scaling().run(
        popart.PyStepIOCallback(give, lambda _: given.fill(-1), lambda _: taken, lambda _: results.append(taken.copy()))
    )
    np.testing.assert_array_equal(results, DATA.reshape(8, 3) * 2)
    with pytest.raises(popart.popart_exception, match="0-d"):
        scaling().run(popart.PyStepIOCallback(lambda *_: np.array(1, np.float32), print, print, print))


def test_weights_are_written_only_if_not_constant_and_take_effect_from_host(tmp_path):
    three = popart.PyWeightsIO({"w": np.full(3, 3, np.float32)})
    with pytest.raises(popart.popart_exception, match="constantWeights=False"):
        scaling().writeWeights(three)
    made = scaling(constantWeights=False)
    made.writeWeights(three)
    assert (run(made, {"x": DATA})["y:0"] == DATA * 2).all()
    made.weightsFromHost()
    assert (run(made, {"x": DATA})["y:0"] == DATA * 3).all()
    made.modelToHost(str(tmp_path / "model.onnx"))
    other, read = scaling(constantWeights=False), {"w": np.zeros(3, np.float32)}
    other.resetHostWeights(str(tmp_path / "model.onnx"))
    other.weightsFromHost()
    other.weightsToHost()
    other.readWeights(popart.PyWeightsIO(read))
    assert read["w"].tolist() == [3, 3, 3]


def test_running_needs_a_prepared_device_that_is_not_offline():
    b = builder()
    flow = popart.DataFlow(1, [b.aiOnnx.relu([b.addInputTensor("FLOAT", [1])])])
    made = popart.InferenceSession(b.getModelProto(), flow, popart.DeviceManager().createOfflineIPUDevice({}))
    with pytest.raises(popart.popart_exception, match="prepareDevice"):
        run(made, {})
    made.prepareDevice()
    with pytest.raises(popart.popart_exception, match="offline"):
        run(made, {})
