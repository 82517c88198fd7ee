"""`ipu tune`: its winner against brute force, and what it writes against what it says."""

import contextlib
import functools
import itertools
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import Accumulator, Adam
from ipu.cli import main
from ipu.compiler import PlanError, Settings, Training, tune
from ipu.compiler.planning.chips import CHIPS
from ipu.compiler.tuning import batches, recipes
from ipu.errors import CompileError
from ipu.sim import popart
from support.commands import json_in
from support.graphs import normal
from support.onnx_models import parse

pytestmark = pytest.mark.filterwarnings("ignore:.*(estimated to overflow|stands in)")


def network(batch, width=4096, layers=6):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [batch, 64, width], "x")
        for index in range(layers):
            with bF.layer(f"block.{index}"):
                x = bF.relu(x @ bF.variable(np.broadcast_to(np.float32(width**-0.5), (width, width)), "w"))
        graph.add_subgraph("default", {"loss": x.mean()})
    return graph


@pytest.mark.parametrize("training", [None, Training("", 2)], ids=["inference", "training"])
def test_no_configuration_that_compile_can_plan_is_faster(training):
    tuned, best = tune(network, pod=4, training=training, precision="float32", global_batch=256), 0
    for batch, ipus, recompute, offload in itertools.product(
        [1, 2, 4, 16, 64], [1, 2, 4], *[[False, True][: 1 + bool(training)]] * 2
    ):
        graph, steps = network(batch), 256 * ipus // (4 * batch)
        loss = graph.subgraphs["default"][0]["loss"].name
        chosen = training and Training(loss, 2, recompute=recompute, accumulation=steps)
        settings = Settings(offload=offload, shard=bool(training))
        try:
            plan = ipu.compile(graph, ipus=ipus, replicas=4 // ipus, training=chosen, settings=settings).plan
        except PlanError:
            continue
        if plan.verdict == "fits" and (not training or steps >= 2 * ipus - 1):
            best = max(best, plan.throughput * batch)
    assert tuned.best.verdict == "fits" and tuned.best.samples_per_second > 0.97 * best > 0
    assert tuned.best.ipus * tuned.best.replicas == 4 and tuned.bundle.plan == tuned.plan
    assert min(stage.seconds for stage in tuned.plan.stages) > 0.3 * tuned.plan.interval


def test_a_limit_on_latency_costs_throughput():
    free = tune(network, pod=4).best
    limited = tune(network, pod=4, max_latency=free.latency / 2)
    assert all(each.latency <= free.latency / 2 for each in limited.candidates)
    assert limited.best.samples_per_second < free.samples_per_second
    with pytest.raises(PlanError, match="(?s)latency within 1.0 us.*least micro-batch it is"):
        tune(network, pod=4, max_latency=1e-6)


def test_a_model_that_fits_no_configuration_gets_the_smallest_pod():
    large = functools.partial(network, width=8192, layers=12)
    with pytest.raises(
        PlanError, match=r"(?s)No configuration fits 1 Bow IPU\..*\[8192, 8192\].*--pod 2. It is tight.*fits 4"
    ):
        tune(large, pod=1)
    assert [tune(large, pod=pod, micro_batch=1).best.verdict for pod in (2, 4)] == ["tight", "fits"]
    wide = functools.partial(network, width=32768, layers=2)  # no IPU holds one of its weights
    with pytest.raises(PlanError, match="The smallest pod that would do has 8 IPUs"):
        tune(wide, pod=2, precision="float16")
    assert tune(wide, pod=8, precision="float16", micro_batch=1).best.verdict == "fits"
    with pytest.raises(PlanError, match="No pod would do.* a smaller model"):
        tune(functools.partial(network, width=2**17, layers=2), pod=64, precision="float16")


def test_the_least_latency_that_a_refusal_names_is_the_least():
    options = {"pod": 2, "training": Training("", 2), "precision": "float16"}
    with pytest.raises(PlanError, match="least micro-batch and accumulation") as refusal:
        tune(network, max_latency=1e-6, **options)
    least = float(re.search(r"([\d.]+) ms", refusal.value.advice)[1]) / 1e3
    assert tune(network, max_latency=1.02 * least, **options).best.latency <= 1.02 * least
    with pytest.raises(PlanError, match="latency within"):
        tune(network, max_latency=0.9 * least, **options)


def test_streams_stay_small_and_only_the_winners_are_warned_of(monkeypatch):
    for module in ("entries", "tuning.tuner"):
        monkeypatch.setattr(f"ipu.compiler.{module}.LARGE_STREAM_BYTES", 2 * 2**20)  # two samples
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tune(network, pod=1).best.micro_batch == 1
    with pytest.warns(UserWarning, match=r"\[4, 64, 4096\]\) streams"):
        tune(network, pod=1, micro_batch=4)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """g (float[batch,n,32] x, float[batch,1] target) => (float loss, float[batch,1] y) {
        a = MatMul(x, u) b = Relu(a) c = Flatten(b) y = MatMul(c, v) d = Sub(y, target) e = Mul(d, d)
        loss = ReduceMean<keepdims = 0>(e) }"""
    onnx.save(parse(text, u=normal(32, 512) / 8, v=normal(4096, 1) / 64), "net.onnx")
    return lambda *words: CliRunner().invoke(main, [part for word in words for part in word.split()])


@pytest.mark.parametrize("options", ["--max-latency 0.2ms", "--train --global-batch 64"])
def test_the_flags_and_the_bundle_give_the_plan_that_was_shown(cli, options, tmp_path):
    done = cli("tune net.onnx --pod 2 --shape x=1,8,32 -o best --picture best.png --json", options)
    assert done.exit_code == 0, done.output
    found = json_in(done.stdout)
    for command in (["plan net.onnx", *found["flags"]], ["plan best"]):
        plan = json_in(cli(*command, "--json").stdout)
        assert [plan[key] for key in ("ipus", "stages", "throughput")] == [
            found["plan"][key] for key in ("ipus", "stages", "throughput")
        ]
    assert (tmp_path / "best.png").stat().st_size and len(found["candidates"]) > 1
    assert cli("check net.onnx", *found["flags"]).exit_code == 0


_TRAINING = "--train --ipus 2 --replicas 2 --accumulation 8 --precision float16 --partials float16 --offload"


def test_flags_change_only_what_they_name_in_a_bundle(cli):
    assert cli("compile net.onnx --shape x=4,8,32 --shape target=4,1 -o own", _TRAINING).exit_code == 0
    plan = json_in(cli("plan own --memory-proportion 0.1 --recompute --shard --json").stdout)
    assert Settings(**plan["settings"]) == Settings(0.1, "float16", offload=True, shard=True)
    assert (plan["recompute"], plan["accumulation"], plan["replicas"]) == (True, 8, 2)
    assert "at most 256" in cli("plan own --replicas 256").output
    assert "accumulation of 3 or more, not 2" in cli("plan own --accumulation 2").output


def test_a_bundle_can_lose_its_proportion_and_runs_with_its_replicas(cli):
    assert not cli(
        "compile net.onnx --shape x=4,8,32 -o own --shape target=4,1 --memory-proportion 0.1 --replicas 2"
    ).exit_code
    assert json_in(cli("plan own --memory-proportion auto --json").stdout)["ipus"][0]["memory_proportion"] == 0.6
    for given, replicas in ((None, 2), (1, 1)):
        with ipu.Session(ipu.load("own"), device="sim", replicas=given) as session:
            assert session.profile()["replicas"] == replicas


def test_no_engine_for_inference_is_made_of_a_bundle_that_trains(cli, monkeypatch):
    assert cli("compile net.onnx --shape x=4,8,32 --shape target=4,1 -o own --train").exit_code == 0
    monkeypatch.setattr("ipu.sdk.import_popart", lambda: popart)
    assert "only for inference" in cli("compile own -o other --offline").output


@pytest.mark.parametrize("options", ["--ipus 2 --memory-proportion 0.1,0.2", _TRAINING])
def test_a_bundle_is_tuned_afresh_for_what_it_was_compiled_for(cli, options):
    assert cli("compile net.onnx --shape x=4,8,32 --shape target=4,1 -o own", options).exit_code == 0
    found = json_in(cli("tune own --pod 1 --json").stdout)
    assert found["plan"]["training"] == ("--train" in options) and not found["plan"]["settings"]["offload"]
    assert json_in(cli("plan own --json", *found["flags"]).stdout)["throughput"] == found["plan"]["throughput"]
    if "--train" not in options:
        assert "not compiled for training" in cli("tune own --pod 1 --train").output


def small(batch, stages=(None, None), names=("default",)):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [batch, 8], "x")
        for stage in stages:
            with contextlib.nullcontext() if stage is None else bF.stage(stage):
                x = bF.relu(x @ bF.variable(normal(8, 8)))
        for name in names:
            graph.add_subgraph(name, {"loss": x.mean(), "x": x})
    return graph


@pytest.mark.filterwarnings("ignore:The model's shapes are fixed")
def test_graphs_of_other_kinds():
    graph, adam = small(4), Training("", 2)
    assert tune(graph, pod=1, training=adam).bundle.plan.training
    assert list(graph.subgraphs["default"][0]) == ["loss", "x"]
    assert list(tune(functools.partial(small, names="ab"), pod=1).bundle.subgraphs) == ["a", "b"]
    with pytest.raises(CompileError, match='subgraph "default"'):
        tune(small(4, names="ab"), pod=1, training=adam)
    with pytest.raises(PlanError, match="set by hand, and tuning chooses them"):
        tune(functools.partial(small, stages=(0, 1)), pod=2)


@pytest.mark.parametrize(("ipus", "number"), [(1, 4), (2, 3)])
def test_poptorch_gets_the_numbers_of_poparts_recomputation_types(ipus, number):
    """sessionoptions.hpp: None, Standard, NormOnly, Pipeline, RecomputeAll."""
    tuned = tune(small, pod=1, training=Training("", 2), micro_batch=1)
    tuned.best = replace(tuned.best, ipus=ipus, recompute=True)
    kind = popart.RecomputationType(number).name
    assert f'"autoRecomputation", {number})  # popart.RecomputationType.{kind}' in recipes.poptorch(tuned)


def test_the_hook_gives_poptorch_one_tensor_at_a_time():
    """As a layer of transformers' returns them."""
    names = {
        "torch": SimpleNamespace(is_tensor=lambda x: isinstance(x, int)),
        "poptorch": SimpleNamespace(recomputationCheckpoint=lambda x: -x),
    }
    exec(recipes._CHECKPOINT_HOOK, names)
    assert [names["checkpoint"](None, (), y) for y in (1, (1,), (1, None, (2,)))] == [-1, (-1,), (-1, None, (-2,))]


def test_a_tuned_bundle_trains(cli):
    done = cli("tune net.onnx --pod 2 --shape x=1,8,32 --train adam --global-batch 32 --precision float32 -o best")
    assert all(part in done.stdout for part in ("ipu compile net.onnx --shape", "gradientAccumulation", "IPUConfig("))
    bundle = ipu.load("best")
    rows, plan = bundle.subgraph().model.info["x"].shape[0], bundle.plan
    feeds, optimizer = (
        {"x": normal(rows, 8, 32), "target": np.ones((rows, 1))},
        Accumulator(Adam(1e-4), plan.accumulation),
    )
    with ipu.Session(bundle, loss="loss", optimizer=optimizer, device="sim") as session:
        losses = [each.loss for each in session.stream([feeds] * 20 * session.micro_batches_per_step)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pod 3 --shape x=1,8,32", "1, 2, 4, 8"),
        ("--pod 16 --chip c600", "up to 8"),
        ("--pod 2", "--shape x=1,n,32"),
        ("--pod 2 --max-latency soon", "not a time"),
        ("--pod 2 --loss loss", "give --train too"),
        ("--pod 2 --shape x=1,8,32 --train --loss y", "one float, and 'y' is not one"),
        ("--pod 2 --shape x=1,8,32 --train --global-batch 1 --micro-batch 4", "Raise --global-batch"),
        ("--pod 2 --shape x=1,8,32 -o net.onnx", "input"),
    ],
)
def test_bad_options(cli, options, message):
    done = cli("tune net.onnx", options)
    assert done.exit_code and message in done.output


def test_a_model_of_one_size_is_tuned_at_that_size():
    model = parse("g (float[3,4] x) => (float[3,4] y) { y = Relu(x) }")
    with pytest.warns(UserWarning, match="only its micro-batch of 3"):
        assert tune(model, pod=2).best.micro_batch == 3


@pytest.mark.slow
def test_the_poptorch_settings_run_as_they_are_printed():
    torch = pytest.importorskip("torch")
    from ipu.sim import poptorch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(1024, 1024) for _ in range(4))

        def forward(self, x):
            for block in self.blocks:
                x = block(x).relu()
            return x.mean()

    model, chip = Net(), replace(CHIPS["bow"], memory=150 * 2**20)
    tuned = tune(
        model, torch.ones(1, 1024), pod=2, training=Training("", 2), chip=chip, precision="float32", global_batch=16
    )
    names = {"torch": torch, "poptorch": poptorch, "model": model}
    exec(recipes.poptorch(tuned), names)
    assert tuned.best.layers_per_ipu == recipes.optimum(tuned)["layers_per_ipu"] == [2, 2]
    assert 'get_submodule("blocks.2"), ipu_id=1' in recipes.poptorch(tuned)
    trainer = poptorch.trainingModel(
        torch.nn.Sequential(model, poptorch_loss(torch, poptorch)),
        names["options"],
        poptorch.optim.AdamW(model.parameters()),
    )
    x = torch.ones(tuned.best.micro_batch * tuned.best.accumulation, 1024)
    assert trainer(x) > trainer(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weights have no values")
@pytest.mark.parametrize(("extra_rows", "imports"), [(0, 1), (1, 2)])
def test_a_module_without_weights_is_imported_once_if_its_sizes_are_proportional(extra_rows, imports, monkeypatch):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(58, 93), torch.nn.Linear(93, 8)  # multiples of 29 and 31

        def forward(self, x):
            y = self.first(x).flatten(0, 1).relu()
            return self.second(torch.cat([y, y[:1]]) if extra_rows else y).mean()

    with torch.device("meta"):
        model = Net()
    calls, lower = [], batches.lower_torch
    monkeypatch.setattr(batches, "lower_torch", lambda *given, **options: calls.append(1) or lower(*given, **options))
    tuned = tune(model, torch.ones(2, 16, 58), pod=1, training=Training("", 2), precision="float32")
    assert len(calls) == imports and tuned.best.micro_batch > 3
    sketched, imported = ((x.throughput, x.fullest.tile_bytes) for x in (tuned.plan, tuned.bundle.plan))
    assert sketched == pytest.approx(imported, rel=1e-3)


def poptorch_loss(torch, poptorch):
    class Loss(torch.nn.Module):
        def forward(self, x):
            return poptorch.identity_loss(x, "mean")

    return Loss()
