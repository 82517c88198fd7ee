"""PopART's rules for pipelines and device counts."""

import contextlib

import numpy as np
import pytest

from ipu.sim import popart
from support.popart_scripts import builder, run, session

Mode = popart.VirtualGraphMode
PIPELINE = {"enablePipelining": True, "virtualGraphMode": Mode.Manual}


def chain(*places, second=None):
    """x + 1 + 1 ..., an addition at each (ipu, stage). `second` is what each adds instead of its own weight."""
    b = builder()
    y = b.addInputTensor("FLOAT", [2], "x")
    b.addInitializedInputTensor(np.ones(2, np.float32), "shared")
    for ipu, stage in places:
        with contextlib.ExitStack() as scopes:
            if ipu is not None:
                scopes.enter_context(b.virtualGraph(ipu))
            if stage is not None:
                scopes.enter_context(b.pipelineStage(stage))
            y = b.aiOnnx.add([y, second or b.addInitializedInputTensor(np.ones(2, np.float32))])
    return b, [y]


def test_stages_run_apart_with_only_their_boundaries_crossing():
    b, (y,) = chain((0, 0), (0, 0), (1, 1), (0, 2))
    made = session(b, [y], batches=3, ipus=4, enableReplicatedGraphs=True, replicatedGraphCount=2, **PIPELINE)
    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    np.testing.assert_array_equal(run(made, {"x": x})[y], x + 4)
    edges = [tuple([x.name for x in side] for side in (s.run.inputs, s.run.outputs)) for s in made._engine.steps]
    assert edges == [(["x"], ["Add:0/1"]), (["Add:0/1"], ["Add:0/2"]), (["Add:0/2"], [y])]


def test_neighbouring_stages_on_one_ipu_count_as_one():
    assert len(session(*chain((0, 0), (0, 1), (1, 2)), batches=2, ipus=2, **PIPELINE)._engine.steps) == 2


TWO = ((0, 0), (1, 1))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (chain(*TWO), {"batches": 1}, "2 stages, so batchesPerStep must be at least 2, not 1"),
        (chain((0, None), (1, None), (2, None)), {"batches": 2}, "3 stages"),
        (chain((0, 0), (0, 1)), {}, "more than one IPU"),
        (chain((None, 0), (None, 0)), {"virtualGraphMode": Mode.Off, "ipus": 1}, "more than one IPU"),
        (chain((0, 0), (1, None)), {}, "every op has a pipeline stage or none"),
        (chain((0, 0), (1, 2)), {}, "no gap"),
        (chain((0, 0), (1, 0), (1, 1)), {}, "Stage 0 is on IPU 0, but"),
        (chain((1, 1), (0, 0)), {}, "from a later stage"),
        (chain(*TWO, second="shared"), {}, "weight 'shared' may feed only one IPU"),
        (chain((0, 0), (None, 1)), {}, "every op has an IPU"),
        (chain((None, None)), {}, "Manual, but no op is placed"),
        (chain((0, 0), (4, 1)), {}, "on IPU 4, but a replica has 4"),
        (chain(*TWO), {"ipus": 3}, "powers of two"),
        (chain(*TWO), {"enableReplicatedGraphs": True, "replicatedGraphCount": 3}, "4 IPUs do not divide among 3"),
        (chain((None, None)), {"virtualGraphMode": Mode.Off, "enablePipelining": False}, "exactly 1 IPUs"),
        (chain(*TWO), {"accumulationFactor": 2}, "enableGradientAccumulation is off"),
        (chain(*TWO), {"accumulationFactor": 2, "enableGradientAccumulation": True}, "for training only"),
    ],
)
def test_refused(model, settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        session(*model, **{**PIPELINE, "batches": 4, "ipus": 4, **settings})


def test_recompute_marks_are_refused_in_a_pipeline():
    b, (y,) = chain(*TWO)
    b.recomputeOutputInBackwardPass(y, popart.RecomputeType.Recompute)
    with pytest.raises(popart.popart_exception, match="marked Recompute"):
        session(b, [y], batches=2, ipus=2, **PIPELINE)


def test_without_pipelining_ipus_may_share_inputs():
    b, (y,) = chain(*TWO, second="x")
    assert run(session(b, [y], ipus=2, virtualGraphMode=Mode.Manual), {"x": np.ones(2, np.float32)})[y].tolist() == [
        3,
        3,
    ]


def test_the_ipu_model_has_four_tiles_and_no_other_options():
    assert popart.DeviceManager().createIpuModelDevice({"numIPUs": 3}).tilesPerIPU == 4
    with pytest.raises(popart.popart_exception, match="'numIpus' is not a device option"):
        popart.DeviceManager().createIpuModelDevice({"numIpus": 2})
