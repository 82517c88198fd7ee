"""Ops in which replicas meet, against NumPy."""

import numpy as np
import pytest

from ipu.sim import popart
from support.popart_scripts import builder, run, session

Kind = popart.CommGroupType
X = np.random.default_rng(0).integers(-99, 99, (4, 3, 3)).astype(np.float32)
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
    return -run(session(b, [y], ipus=4, enableReplicatedGraphs=True, replicatedGraphCount=4), {x: X})[y]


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
