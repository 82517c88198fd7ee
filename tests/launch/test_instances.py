import numpy as np
import pytest

import ipu
from ipu import instances
from ipu.instances import Instances

POPDIST = {"NUM_TOTAL_REPLICAS": "8", "NUM_LOCAL_REPLICAS": "2", "REPLICA_INDEX_OFFSET": "6"}


def test_one_process_behaves_as_a_job_of_one():
    alone = instances.current()
    alone.barrier()
    assert (alone.index, alone.count, alone.replicas(4)) == (0, 1, (4, 4, 0))
    assert alone.gather({1: (2, 3)}) == alone.allgather({1: (2, 3)}) == [{"1": [2, 3]}]
    array = np.float16([1, 2])
    total = alone.allreduce_sum(array)
    assert total is not array and total.dtype == np.float16 and total.tolist() == [1, 2]


def test_replicas_are_shared_evenly():
    assert Instances(1, 2).replicas() == (2, 1, 1)
    assert Instances(2, 4).replicas(8) == (8, 2, 4)
    with pytest.raises(ipu.Error, match="3 replicas cannot be shared evenly by 2"):
        Instances(0, 2).replicas(3)


def test_popruns_counts_win(monkeypatch):
    for name, value in POPDIST.items():
        monkeypatch.setenv(f"POPDIST_{name}", value)
    job = instances.current.__wrapped__()
    assert (job.index, job.count, job.replicas(), job.replicas(8)) == (3, 4, (8, 2, 6), (8, 2, 6))
    with pytest.raises(ipu.Error, match="poprun started 8"):
        job.replicas(4)
