"""Ops in which replicas meet, against NumPy."""

import numpy as np
import pytest

from ipu.sim import popart
from support.popart_scripts import builder, run, session

Kind = popart.CommGroupType
X = np.random.default_rng(0).integers(-99, 99, (4, 3, 3)).astype(np.float32)
FOUR = {"ipus": 4, "enableReplicatedGraphs": True, "replicatedGraphCount": 4}
GROUPS = [
    (None, [[0, 1, 2, 3]]),
    (popart.CommGroup(Kind.Consecutive, 2), [[0, 1], [2, 3]]),
    (popart.CommGroup(Kind.Orthogonal, 2), [[0, 2], [1, 3]]),
    (popart.CommGroup(Kind.Ungrouped, 0), [[0], [1], [2], [3]]),
]


def on_four_replicas(name, **attributes):
    b = builder()
    x = b.addInputTensor("FLOAT", [3, 3])
    y = b.aiOnnx.neg([getattr(b.aiGraphcore, name)([x], **attributes)])
    return -run(session(b, [y], **FOUR), {x: X})[y]


@pytest.mark.parametrize(("group", "members"), GROUPS)
def test_each_replica_gets_the_sum_of_its_group(group, members):
    found = on_four_replicas("replicatedallreduce", commGroup=group)
    for replicas in members:
        assert (found[replicas] == X[replicas].sum(0)).all()


@pytest.mark.parametrize(("group", "members"), GROUPS)
def test_each_replica_gets_its_part_of_the_padded_sum(group, members):
    found = on_four_replicas("replicatedreducescatter", commGroup=group)
    for replicas in members:
        assert found[replicas].ravel().tolist() == [*X[replicas].sum(0).ravel(), *[0] * (-9 % len(replicas))]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"commGroup": popart.CommGroup(Kind.Consecutive, 3)}, "groups of 3 do not divide the 4 replicas"),
        ({"collectiveOperator": 4}, "only a sum"),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(popart.popart_exception, match=message):
        on_four_replicas("replicatedallreduce", **attributes)


@pytest.mark.parametrize(("group", "members"), GROUPS)
def test_each_replica_gathers_its_group_into_a_vector(group, members):
    b = builder()
    x = b.addInputTensor("FLOAT", [3, 3])
    attributes = {"__collectiveCommGroup": list(map(int, group))} if group else {}
    (y,) = b.customOp("ReplicatedAllGather", 1, "ai.graphcore", [x], attributes)
    found = run(session(b, [y], **FOUR), {x: X})[y]
    for replicas in members:
        assert found[replicas].tolist() == [X[replicas].ravel().tolist()] * len(replicas)


def scaled(weight, group, *retrieval, batches=1, **options):
    """x * w, with one x for all four replicas."""
    b = builder()
    once = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    x = b.addInputTensor(popart.TensorInfo("FLOAT", [3, 3]), once, "x")
    w = b.addInitializedInputTensor(weight, popart.VariableSettings(group or popart.CommGroup(), *retrieval), "w")
    y = b.aiOnnx.mul([x, w])
    return session(b, [y], batches, **FOUR, **options), y


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("group", "members"), GROUPS)
def test_each_group_holds_its_row_of_a_variable_and_all_share_an_input(group, members, constant):
    made, y = scaled(X[: len(members)] if len(members) > 1 else X[0], group, batches=2, constantWeights=constant)
    found = run(made, {"x": X[2:]})[y]
    for row, replicas in enumerate(members):
        for replica in replicas:
            assert (found[:, replica] == X[2:] * X[row]).all()


@pytest.mark.parametrize(("mode", "rows"), [("OnePerGroup", [2, 3]), ("AllReplicas", [2, 3, 2, 3])])
def test_the_host_writes_a_row_for_each_group_and_reads_as_the_mode_says(mode, rows):
    made, y = scaled(X[:2], GROUPS[2][0], popart.VariableRetrievalMode[mode], constantWeights=False)
    made.writeWeights(popart.PyWeightsIO({"w": X[2:]}))
    made.weightsFromHost()
    assert (run(made, {"x": X[0]})[y] == X[0] * X[[2, 3, 2, 3]]).all()
    made.weightsToHost()
    found = np.empty_like(X[rows])
    made.readWeights(popart.PyWeightsIO({"w": found}))
    assert (found == X[rows]).all()
    with pytest.raises(popart.popart_exception, match=r"is float32\[2, 3, 3\]"):
        made.writeWeights(popart.PyWeightsIO({"w": X[0]}))


def test_wrong_sizes_of_grouped_variables_and_broadcast_inputs_are_refused():
    with pytest.raises(popart.popart_internal_exception, match="must count its 2 groups"):
        scaled(X, GROUPS[1][0])
    with pytest.raises(popart.popart_exception, match="a step takes 9"):
        run(scaled(X[0], None)[0], {"x": X})


def test_input_settings_count_only_beside_a_tensor_info():
    b = builder()
    x = b.addInputTensor("FLOAT", [3, 3], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast), "x")
    y = b.aiOnnx.neg([x])
    assert (run(session(b, [y], **FOUR), {"x": X})[y] == -X).all()
