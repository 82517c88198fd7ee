"""What the planner follows over time, and the settings that it writes."""

import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import EGDD, SGD, Accumulator, Adam
from ipu.compiler import PlanError, Settings, Training
from ipu.compiler.check import check
from ipu.compiler.planning.chips import CHIPS
from ipu.sim import popart
from support import shipped
from support.graphs import normal
from support.onnx_models import parse
from support.shipped import weight

pytestmark = pytest.mark.filterwarnings("ignore:.*estimated to overflow")
MIB = 2**20


def stack(layers, width=1024, rows=4096, dtype="float32"):
    with bF.Graph() as graph:
        x = bF.placeholder(dtype, [rows, width], "x")
        for index in range(layers):
            with bF.layer(f"layer{index}"):
                x = bF.relu(x @ weight(width, width, dtype=dtype))
        return graph, x.mean()


def memory(built, states=2, **options):
    return shipped.plan(built, states, **options).ipus[0].memory


def attributes(bundle, name):
    return [
        onnx.helper.get_attribute_value(each)
        for node in bundle.onnx.graph.node
        for each in node.attribute
        if each.name == name
    ]


def test_partial_gradients_wait_for_their_sum_unless_it_is_decomposed():
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [4096, 1024]) * weight(1, dtype="float32")
        total = bF.sin(x).sum()
        for factor in range(9):
            total = total + (x * factor).sum()
    whole, decomposed = (memory((graph, total), settings=Settings(decompose_sums=x)).activations for x in (False, True))
    assert (whole - decomposed) / (16 * MIB) == pytest.approx(8, abs=1)  # of ten parts, two are live anyway


def test_the_optimizers_state_leaves_the_chip_or_is_shared():
    def optimizer(**settings):
        return memory(stack(4), replicas=4, settings=Settings(**settings)).optimizer / (16 * MIB)

    assert [optimizer(), optimizer(shard=True), optimizer(offload=True)] == [3, 1.5, 1]
    plans = [shipped.plan(stack(4), 2, settings=Settings(offload=x)) for x in (False, True)]
    assert plans[1].update_seconds - plans[0].update_seconds == pytest.approx(2 * 32 * MIB / 5e9)


def test_the_update_is_the_peak_of_a_large_table():
    with bF.Graph() as graph:
        loss = bF.embedding(weight(2**15, 1024, dtype="float32"), bF.placeholder("int32", [8])).mean()
    fullest = shipped.plan((graph, loss), 2, settings=Settings(offload=True)).fullest
    assert fullest.memory.activations == pytest.approx(3 * 128 * MIB) and "update" in fullest.peak


def test_gradients_without_an_accumulator_wait_for_the_update():
    graph, loss = stack(8, 2048, rows=1)
    plans = [ipu.compile(graph, loss, training=Training(loss.name, accumulate=x)).plan for x in (False, True)]
    waiting, accumulated = (plan.ipus[0].memory for plan in plans)
    assert waiting.optimizer == 0 and waiting.activations >= accumulated.optimizer == 128 * MIB


def test_recomputation_keeps_about_the_square_root():
    graph, loss = stack(36)
    bundle = ipu.compile(graph, loss, training=Training(loss.name, recompute=True))
    count = len(attributes(bundle, "__recompute_output_in_backward_pass"))
    assert 3 <= count <= 8 and bundle.plan.ipus[0].memory.stash == count * 16 * MIB
    assert memory((graph, loss)).stash == 37 * 16 * MIB


def tied(width=16, words=50):
    with bF.Graph() as graph:
        table = bF.variable(normal(words, width) / 4, "table")
        x = bF.embedding(table, bF.placeholder("int32", [4], "ids"))
        for index in range(4):
            with bF.layer(f"layer{index}"):
                x = x + bF.tanh(x @ bF.variable(normal(width, width) / (4 + index), "w"))
        return graph, bF.mean(bF.square(x @ table.T))


@pytest.mark.parametrize("options", [{"ipus": 2}, {"layers_per_ipu": [1, 3]}])
def test_a_tied_weight_lies_once_on_the_ipu_that_the_pipeline_returns_to(options):
    plan = shipped.plan(tied(256), 2, **options)
    assert [stage.ipu for stage in plan.stages] == [0, 1, 0]
    assert sum(each.memory.weights for each in plan.ipus) == pytest.approx(4 * 256 * (50 + 4 * 256), abs=64)


def trained(source, loss, optimizer, **options):
    with ipu.Session(source, loss=loss, optimizer=optimizer, device="sim", **options) as session:
        list(session.stream({"ids": np.arange(4) + step} for step in range(20)))
        return session.weights(), session.plan


def test_no_setting_changes_what_is_learnt():
    (graph, loss), optimizer = tied(256), Accumulator(Adam(0.01), 10)
    expected, _ = trained(graph, loss, optimizer)
    settings = Settings([0.1, 0.3], offload=True, shard=True, decompose_sums=False)
    halves = Accumulator(Adam(0.01), 5)
    found, plan = trained(graph, loss, halves, ipus=2, replicas=2, recompute=True, settings=settings)
    assert len(plan.stages) == 3
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=2e-4)


def test_too_little_accumulation_to_return_keeps_a_tied_weights_users_in_one_stage():
    assert [stage.ipu for stage in trained(*tied(), Accumulator(SGD(0.1), 3), ipus=2)[1].stages] == [0, 1]


@pytest.fixture
def sessions(monkeypatch):
    """The arguments of each TrainingSession."""
    made, real = [], popart.TrainingSession
    monkeypatch.setattr(popart, "TrainingSession", lambda **given: made.append(given) or real(**given))
    return made


def test_a_bundle_trains_with_the_settings_that_it_was_planned_with(tmp_path, sessions):
    graph, loss = tied(256)
    settings, training = (
        Settings([0.2, 0.3], offload=True, shard=True),
        Training(loss.name, 2, recompute=True, accumulation=5),
    )
    bundle = ipu.compile(graph, {"loss": loss}, layers_per_ipu=[1, 3], training=training, settings=settings, replicas=2)
    bundle.save(tmp_path)
    loaded, optimizer = ipu.load(tmp_path), Accumulator(Adam(0.01), 5)
    assert loaded.plan == bundle.plan
    found, plan = trained(loaded, "loss", optimizer)
    assert plan == bundle.plan and [each.memory_proportion for each in plan.ipus] == [0.2, 0.3]
    options, patterns = sessions[0]["userOptions"], sessions[0]["patterns"]
    place = popart.TensorLocation(popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On)
    assert options.optimizerStateTensorLocationSettings.location == place and options.decomposeGradSum
    assert options.autoRecomputation == popart.RecomputationType.Pipeline and patterns.isPatternEnabled("TiedGather")
    np.testing.assert_allclose(found["table"], trained(graph, loss, optimizer, replicas=2)[0]["table"], atol=1e-5)
    with pytest.raises(ipu.Error, match="compiled to train on 'loss'"):
        trained(loaded, "other", optimizer)
    with pytest.raises(ipu.Error, match="compiled with `training=`"):
        trained(ipu.compile(graph, {"loss": loss}), "loss", optimizer)


def test_each_ipu_gets_the_highest_proportion_at_which_it_fits():
    graph, y = stack(10, 4096, 2048)
    bundle = ipu.compile(graph, y, layers_per_ipu=[8, 2])
    low, high = (each.memory_proportion for each in bundle.plan.ipus)
    assert low < high == 0.6 and bundle.plan.verdict == "fits"
    assert ipu.compile(graph, y, layers_per_ipu=[8, 2], settings=Settings(0.6)).plan.verdict != "fits"
    assert [
        node.attrs["__available_memory"] for node in bundle.subgraph().module.graph.nodes if node.op == "MatMul"
    ] == [low] * 8 + [high] * 2


def test_half_partials_are_written_only_for_float16_and_a_nodes_own_settings_stand():
    with bF.Graph() as graph:
        first = bF.placeholder("float32", [2, 2]) @ np.eye(2)
        second = first.cast("float16") @ np.eye(2)
        graph.builder.setAvailableMemoryProportion(first.name, 0.5)
    bundle = ipu.compile(graph, second, settings=Settings(0.25, "float16"))
    assert attributes(bundle, "__partials_type") == [b"FLOAT", b"HALF"]
    assert attributes(bundle, "__available_memory") == [0.5, 0.25]


def test_a_product_whose_gradient_exceeds_the_proportion_is_serialised():
    with bF.Graph() as graph:
        loss = (bF.placeholder("float32", [16, 1024]) @ weight(1024, 30522, dtype="float32")).mean()
    whole, parts = (
        ipu.compile(graph, loss, training=Training(loss.name), settings=Settings(0.05, serialize=x)).subgraph()
        for x in (False, True)
    )
    factors = [
        [node.attrs.get("__serialize_matmul_factor") for node in x.module.graph.nodes[:1]] for x in (whole, parts)
    ]
    assert factors[0] == [None] and factors[1][0] in (3, 6)
    assert parts.plan.fullest.tile_bytes < whole.plan.fullest.tile_bytes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Settings(0), "above 0 and at most 1"),
        (lambda: Settings([0.2, "a"]), "above 0 and at most 1"),
        (lambda: Settings(partials="half"), "'float32' or 'float16'"),
        (lambda: ipu.compile(*stack(4), ipus=2, settings=Settings([0.1] * 3)), "3 memory proportions for 2 IPUs"),
        (lambda: ipu.compile(*stack(1), settings=Settings(offload=True)), "need SGD or Adam"),
        (lambda: trained(*tied(), EGDD(0.1, 0.9), settings=Settings(shard=True)), "need SGD or Adam"),
        (lambda: shipped.plan(stack(1), 2, chip="c600", settings=Settings(offload=True)), "no memory off the chip"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(make, message):
    with pytest.raises(ipu.Error, match=message):
        make()


def test_the_verdict_is_where_the_capacity_lies_in_the_range():
    graph, y = stack(4)
    low, high = ipu.compile(graph, y, settings=Settings(0.3, serialize=False)).plan.fullest.tile_range
    for tile, verdict in ((low - 1, "overflows"), (low + 1, "tight"), (high - 1, "tight"), (high + 1, "fits")):
        plan = ipu.compile(
            graph, y, chip=replace(CHIPS["bow"], memory=tile * 1472), settings=Settings(0.3, serialize=False)
        ).plan
        assert (plan.verdict, plan.fits, plan.to_json()["verdict"]) == (verdict, verdict != "overflows", verdict)


def test_an_estimate_warns_and_fails_a_check_but_locks_nobody_out():
    model = parse("g (float[512,512] x) => (float[512,512] y) { y = MatMul(x, w) }", w=np.eye(512, dtype="f"))
    chip = replace(CHIPS["bow"], memory=ipu.compile(model).plan.ipus[0].floor + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bundle = ipu.compile(model, ipus=1, chip=chip, settings=Settings(0.6, serialize=False))
    assert bundle.plan.verdict == "overflows" and len(caught) == 1 and "largest tensors" in str(caught[0].message)
    with ipu.Session(bundle, device="sim") as session:
        assert session.run({"x": np.ones((512, 512))}).y.all()
    assert (
        "estimated to overflow"
        in check(model, ipus=1, chip=chip, settings=Settings(0.6, serialize=False)).problems[0].reason
    )
    with pytest.raises(PlanError):
        ipu.compile(model, ipus=1, chip=replace(chip, memory=chip.memory - 2))


def advice(*arguments, **options):
    with pytest.raises(PlanError) as refusal:
        shipped.plan(*arguments, ipus=1, **options)
    return refusal.value.advice


def test_advice_leaves_out_what_is_set_and_what_would_not_help():
    heavy = advice(stack(32, 2048, 8, "float16"), 2)
    assert "--offload), which fits" in heavy and "ipus=2 (--ipus 2), which fits" in heavy
    assert not any(word in heavy for word in ("recompute", "shard", "precision", "micro-batch"))
    wide = advice(stack(64), 0, replicas=4)
    assert "--recompute), which" in wide and "micro-batch" in wide and "offload" not in wide and "shard" not in wide
    assert "recompute" not in advice(stack(100, 2048, 64), 2, True)


def test_advice_can_be_followed_as_it_is_given():
    heavy = stack(64, 2048, 8, "float16")
    assert "(--ipus 4) with an accumulation of 7, which fits" in advice(heavy, 2, accumulation=2)
    assert shipped.plan(heavy, 2, ipus=4, accumulation=7).verdict == "fits"
    with pytest.raises(PlanError, match=r"--ipus 4\) in place of layers_per_ipu, which fits"):
        shipped.plan(heavy, 2, ipus="auto", layers_per_ipu=[60, 4])  # as the command line asks


def test_remedies_that_are_not_enough_alone_are_tried_together():
    built = stack(28, 2048, 8192)
    assert "(--recompute) with " in advice(built, 2)


def test_a_micro_batch_of_one_is_not_to_be_made_smaller():
    with bF.Graph() as graph:
        y = bF.softmax(bF.placeholder("float16", [1, 30000, 1]) * weight(30000)).sum()
    assert "a smaller input" in advice((graph, y))
