import itertools
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.compiler import PlanError, Settings, Training
from ipu.compiler.planning import search
from ipu.compiler.planning.chips import CHIPS
from ipu.ir.graph import PIPELINE_STAGE
from support import shipped
from support.compiling import mlp, places
from support.shipped import weight

pytestmark = pytest.mark.filterwarnings("ignore:.*estimated to overflow")
MIB = 2**20
STEPS = st.lists(
    st.tuples(
        st.sampled_from(["matmul", "shared", "relu", "skip"]), st.sampled_from([16, 256, 2048]), st.integers(0, 9)
    ),
    min_size=2,
    max_size=8,
)


def random_graph(steps):
    """One node a step, with skip connections and weights that are used twice."""
    with bF.Graph() as graph:
        tensors, weights = [bF.placeholder("float32", [512, 256])], []
        for kind, width, pick in steps:
            x = tensors[-1]
            alike = [t for t in tensors if t.shape == x.shape]
            reusable = [w for w in weights if w.shape[0] == x.shape[1]]
            if kind == "relu":
                tensors.append(bF.relu(x))
            elif kind == "skip":
                tensors.append(x + alike[pick % len(alike)])
            elif kind == "shared" and reusable:
                tensors.append(x @ reusable[pick % len(reusable)])
            else:
                weights.append(weight(x.shape[1], width, dtype="float32"))
                tensors.append(x @ weights[-1])
    return graph, tensors[-1]


def every_split(graph, y, stages, **options):
    """The plan of each legal contiguous split, set by hand, which shares no code with the search."""
    for cuts in itertools.combinations(range(1, len(graph.model.nodes)), stages - 1):
        marked = graph.copy()
        for index, node in enumerate(marked.model.nodes):
            node.attrs[PIPELINE_STAGE] = sum(index >= cut for cut in cuts)
        try:
            yield ipu.compile(marked, y, **options).plan
        except PlanError as error:
            assert "all its users must be on one IPU" in str(error)


def most(plan):
    return max(each.tile_range[1] for each in plan.ipus) * 1472


@settings(max_examples=80)
@given(STEPS, st.integers(1, 4), st.floats(0, 1), st.booleans())
def test_the_split_is_the_best_that_brute_force_finds(steps, stages, room, trains):
    graph, y = random_graph(steps)
    options = {
        "training": Training(y.name, 2, accumulation=7) if trains else None,
        "settings": Settings(0.3, serialize=False),
    }
    if trains and stages < 4:  # too few micro-batches for a stage that returns to the first IPU
        options["training"] = replace(options["training"], accumulation=2 * stages - 1)
    plans = list(every_split(graph, y, stages, **options))
    if not plans:
        assert len(ipu.compile(graph, y, ipus=stages, **options).plan.stages) < stages
        return
    # A capacity from just below what the leanest split needs to what the greediest does, so that it often decides.
    least, greatest = min(map(most, plans)) - 100_000, max(map(most, plans)) + 10_000
    chip = replace(CHIPS["bow"], memory=int(least + room * (greatest - least)) // 1472 * 1472 + 1471)
    fitting = [plan.interval for plan in plans if most(plan) < chip.memory]
    plan = ipu.compile(graph, y, ipus=stages, chip=chip, **options).plan
    assert len(plan.stages) == stages and (plan.verdict == "fits") == bool(fitting)
    assert plan.interval == pytest.approx(min(fitting)) if fitting else most(plan) == min(map(most, plans))


def test_a_search_that_samples_its_cuts_comes_near_the_exact_one(monkeypatch):
    widths = np.random.default_rng(0).choice([256, 512, 1024], 150).tolist()
    graph, y = chain(widths, rows=512)
    exact = ipu.compile(graph, y, ipus=4).plan.interval
    monkeypatch.setattr(search, "MOST_CUTS", 12)
    assert exact <= ipu.compile(graph, y, ipus=4).plan.interval < 1.03 * exact


def chain(widths, rows=4):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [rows, widths[0]], "x")
        for index, width in enumerate(widths[1:]):
            with bF.layer(f"layer{index}"):
                x = x @ bF.variable(np.broadcast_to(np.float32(1), (x.shape[1], width)), "w")
    return graph, x


def test_bytes_are_those_worked_out_by_hand():
    plan = ipu.compile(*chain([100, 200, 300]), ipus=2).plan
    assert [each.memory.weights for each in plan.ipus] == [100 * 200 * 4, 200 * 300 * 4]
    assert [stage.sent_bytes for stage in plan.stages] == [4 * 200 * 4, 0]
    assert [each.memory.buffers for each in plan.ipus] == [4 * (100 + 200) * 4, 4 * (200 + 300) * 4]


def test_a_cut_avoids_a_wide_tensor():
    plan = ipu.compile(*chain([64, 64, 4096, 64, 64], rows=4096), ipus=2).plan
    assert plan.stages[0].sent_bytes == 4096 * 64 * 4


def test_auto_is_the_fewest_that_fit():
    graph, y = chain([4096] * 33)  # 32 weights of 64 MiB
    plan = ipu.compile(graph, y, ipus="auto").plan
    assert (len(plan.stages), plan.verdict) == (4, "fits")
    assert len(ipu.compile(*chain([4096] * 9), ipus="auto").plan.stages) == 1


def test_a_refusal_has_the_stage_the_tensors_and_a_remedy():
    with pytest.raises(ipu.Error) as refusal:
        ipu.compile(*chain([8192] * 9), ipus=2)
    for part in (
        r"stage \d \(layer\d/MatMul to",
        "897 MiB",
        r"layer\d/w: float32\[8192, 8192\], 256 MiB",
        "ipus=4",
        "float16",
    ):
        assert re.search(part, str(refusal.value))


def test_a_weight_that_fits_no_ipu_is_split():
    plan = ipu.compile(*chain([8, 20000, 20000, 8]), ipus="auto").plan
    assert plan.verdict == "fits"
    assert sum(each.memory.weights for each in plan.ipus) == pytest.approx(4 * 20000 * 20016, rel=1e-4)


def test_without_ipus_nothing_is_refused():
    assert not ipu.compile(*chain([8192] * 9)).plan.fits


def test_planning_copies_no_weight():
    array = np.zeros((2048, 2048), np.float32)
    with bF.Graph() as graph:
        w = bF.variable(array, "w")
        y = bF.placeholder("float32", [1, 2048]) @ w @ w @ w
    tracemalloc.start()
    variables = ipu.compile(graph, y, ipus=3).subgraph().model.variables
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(variables) == 3 and all(value is array for value in variables.values())
    assert peak < array.nbytes / 10


def test_work_on_a_weight_moves_to_the_stage_that_needs_it():
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [4, 64])
        for w in [weight(64, 64, dtype="float32").T for _ in range(2)]:
            x = x @ w
    assert ipu.compile(graph, x, ipus=2).plan.stages[0].sent_bytes == 4 * 64 * 4


def test_no_stage_holds_only_what_popart_removes():
    with bF.Graph() as graph:
        y = bF.identity(bF.relu(bF.identity(bF.relu(bF.identity(bF.placeholder("float32", [4]))))))
    assert [stage.nodes for stage in ipu.compile(graph, y, ipus=4).plan.stages] == [2, 3]


def test_a_custom_op_is_planned_with_at_least_what_its_data_takes():
    def plan(boxes):
        with bF.Graph() as graph:
            kept = bF.batched_nms(bF.placeholder("float32", [1, boxes]), bF.placeholder("float32", [1, boxes, 4]))
        return ipu.compile(graph, kept.indices).plan

    few, many = plan(500), plan(50_000)
    assert 0 < few.stages[0].compute_seconds < many.stages[0].compute_seconds
    assert many.ipus[0].memory.activations - few.ipus[0].memory.activations > 2 * 49_500 * 5 * 4  # inputs and scratch


@pytest.mark.parametrize(
    "options",
    [{"ipus": 0}, {"ipus": "4"}, {"ipus": 1.5}, {"ipus": 128}, {"ipus": 16, "chip": "c600"}, {"chip": "h100"}],
)
def test_an_impossible_target_is_refused(options):
    with pytest.raises(ipu.Error):
        ipu.compile(*mlp()[:2], **options)


def test_a_large_stream_is_warned_of():
    with bF.Graph() as graph:
        y = bF.relu(bF.placeholder("float32", [1024, 1]) * np.ones(36864, np.float32))
    with pytest.warns(UserWarning, match=f"{y.name}.*150,994,944 bytes"):
        ipu.compile(graph, y)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("batch", "published"), [(1, 3119), (80, 15541)])
def test_resnet50_is_within_a_factor_of_two_of_its_published_rate(chip, batch, published):
    plan = shipped.plan(shipped.resnet50(batch), chip=chip, ipus=1, settings=Settings(partials="float16"))
    assert published / 2 < batch / plan.interval < published * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped.CONFIGURATIONS)
def test_training_that_is_known_to_fit_does_not_overflow_and_four_times_as_much_does(name):
    assert shipped.CONFIGURATIONS[name].plan().verdict in ("fits", "tight")
    assert shipped.CONFIGURATIONS[name].plan(times=4).verdict == "overflows"


def test_training_keeps_activations_for_each_micro_batch_in_flight():
    graph, y = chain([100] * 4)
    activation, each = 4 * 100 * 4, 100 * 100 * 4
    plan = ipu.compile(graph, y, ipus=3, training=Training(y.name, 2, frozen={"layer2/w"})).plan
    assert [one.memory.stash for one in plan.ipus] == [5 * activation, 3 * activation, activation]
    assert [one.memory.optimizer for one in plan.ipus] == [3 * each, 3 * each, 0]


def test_training_suggests_recomputation_and_it_helps():
    built = shipped.resnet50(18, train=True)
    with pytest.raises(PlanError, match="(?s)kept for the backward pass.*recompute=True"):
        shipped.plan(built, 1, ipus=1)
    assert shipped.plan(built, 1, recompute=True, ipus=1).interval > shipped.plan(built, 1).interval


def test_training_keeps_a_weight_with_its_users_and_the_loss_last():
    with bF.Graph() as graph:
        w = weight(8, 8)
        loss = bF.relu(bF.relu(bF.placeholder("float16", [2, 8]) @ w) @ w).sum()
        metric = bF.sqrt(loss)
    bundle = ipu.compile(graph, metric, ipus=8, training=Training(loss.name))
    where = places(bundle)
    assert where["MatMul"] == where["MatMul/1"] and where["ReduceSum"] == where["Sqrt"] == (2, 2)
    assert not bundle.subgraph().weight_copies
