"""What a plan counts of variables that entry points change, and of weights that are cast as they are used."""

from dataclasses import replace

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.compiler.planning.chips import CHIPS
from ipu.compiler.planning.memory import RUNTIME_BYTES
from ipu.sdk import TILES

MIB, BOTH = 2**20, ["write", "read"]


def rows_of(count, width, value=None):
    """`write` puts a row into each of `count` tables of 1,024 rows, and `read` gives the sum of each."""
    with bF.Graph() as graph:
        at, row = bF.placeholder("uint32", [1], "at"), bF.placeholder("float32", [1, width], "row")
        start = {"shape": [1024, width]} if value is None else {"value": np.full([1024, width], value, np.float32)}
        tables = [bF.variable(name=f"table{index}", **start) for index in range(count)]
        changed = (
            (x, emit("DynamicUpdate", x, at, row * index, domain="ai.graphcore", axes=[0], sizes=[1]))
            for index, x in enumerate(tables)
        )
        graph.add_subgraph("write", bF.group(*(bF.assign(*pair) for pair in changed)))
        graph.add_subgraph("read", bF.stack([bF.sum(table) for table in tables]))
    return graph


@pytest.mark.parametrize(("count", "mib", "round_mib"), [(2, 16, 32), (32, 16, 48), (4, 128, 128)])
def test_state_counts_once_and_a_loop_copies_only_its_own_round_twice(count, mib, round_mib):
    (memory,) = (x.memory for x in ipu.compiler.compilation.prepare(rows_of(count, mib * 256)).subgraph(BOTH).plan.ipus)
    assert memory.weights == pytest.approx(count * mib * MIB, rel=1e-4)
    assert 2 * round_mib * MIB <= memory.activations < 2.2 * round_mib * MIB
    assert memory.buffers < MIB  # no table is streamed for the sake of having an anchor


def test_writing_a_row_takes_the_time_of_the_loops_copies_and_no_more():
    plan = ipu.compile(rows_of(1, 2**15)).subgraph(BOTH).plan
    one_copy = 128 * MIB / TILES / 8 / CHIPS["bow"].clock
    copies = 4 + 2 + 1  # by the loop that runs, by the one that does not, and by the assignment
    assert copies * one_copy < plan.entry_seconds["write"] - plan.stages[0].host_seconds < (copies + 3) * one_copy
    assert plan.interval == pytest.approx(max(plan.entry_seconds.values()))


@pytest.mark.filterwarnings("ignore::ipu.compiler.planning.plan.OverflowEstimate")
def test_rounds_compute_what_one_loop_would():
    chip = replace(CHIPS["bow"], memory=RUNTIME_BYTES + 2**24)
    with ipu.Session(ipu.compile(rows_of(5, 512, 1), chip=chip), subgraph=BOTH, device="sim") as session:
        assert sum(node.op_type == "Loop" for node in session.onnx.graph.node) > 4
        for at in (3, 1023, 3):
            session.run({"at": np.uint32([at]), "row": np.ones([1, 512], np.float32)}, subgraph="write")
        assert session.run({}, subgraph="read").tolist() == [512 * (1022 + 2 * index) for index in range(5)]


@pytest.mark.parametrize("names", [["double"], ["double", "sum"]])
def test_an_entry_point_that_only_assigns_sends_the_host_one_element(names):
    with bF.Graph() as graph:
        table = bF.variable(np.ones([64, 64], np.float32), "table")
        graph.add_subgraph("double", bF.group(bF.assign(table, table * 2)))
        graph.add_subgraph("sum", bF.sum(table))
    with ipu.Session(graph, subgraph=names, device="sim") as session:
        assert session.run({}, subgraph="double") is None and (session.weights()["table"] == 2).all()
        assert session.plan.ipus[0].memory.buffers < 16


def test_an_int8_weight_stays_int8_and_its_cast_takes_memory_and_time():
    def program(dtype):
        with bF.Graph() as graph:
            weight = bF.cast(bF.variable(shape=[8192, 8192], dtype=dtype), "float16")
            y = bF.placeholder("float16", [1, 8192]) @ weight
        return ipu.compile(graph, y).subgraph().program

    narrow, wide = program("int8"), program("float16")
    assert wide.execution.constant_weights and not narrow.execution.constant_weights  # or PopART would fold the cast
    memory = narrow.plan.ipus[0].memory
    assert memory.weights == 64 * MIB and memory.activations >= 128 * MIB
    cycles = (narrow.plan.interval - wide.plan.interval) * CHIPS["bow"].clock
    assert cycles == pytest.approx(2 * 8192**2 / TILES, rel=0.02)  # poplibs: lib/popops/PerformanceEstimation.cpp
