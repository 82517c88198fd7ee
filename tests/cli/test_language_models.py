"""`ipu plan`, `ipu tune` and `ipu compile` of language models, most of them from a config alone."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import ipu
from ipu.cli import main
from ipu.compiler.planning.chips import CHIPS
from ipu.compiler.planning.memory import RUNTIME_BYTES
from support.commands import json_in
from support.decoders import greedy, write_decoder

FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMA_13B = (32000, 5120, 13824, 40, 40)
HALF = "--precision float16 --max-length 4096"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ipu.compiler.passes.VERIFY", False)  # on so many plans, it would take most of the time

    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line))
        assert result.exit_code == status, (result.output, result.exception)
        return json_in(result.output) if "--json" in line else result.output

    return run


def write_config(sizes, family="llama", **more):
    fields = {"model_type": family, "max_position_embeddings": 8192, **dict(zip(FIELDS, sizes)), **more}
    Path("config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(("ipus", "parts"), [(64, 1), (8, 8), (16, 1)])
def test_llama_2_13b_needs_the_64_ipus_that_graphcore_ran_it_on(cli, monkeypatch, ipus, parts):
    write_config(LLAMA_13B)
    monkeypatch.setattr("ipu.jobs.generation.program.Program.advice", lambda program, plan: "")
    plan = cli(f"plan config.json {HALF} --ipus {ipus} --tensor-parallel {parts} --json", int(ipus == 16))
    assert (plan["verdict"] == "overflows", len(plan["ipus"]), plan["tensor_parallel"]) == (ipus == 16, ipus, parts)
    weights, cache = 2 * 13_015_864_320, 2 * 2 * 40 * 4096 * 5120
    assert parts * sum(each["memory"]["weights"] for each in plan["ipus"]) == pytest.approx(weights + cache, rel=0.01)
    assert plan["entry_seconds"]["decode"] < plan["entry_seconds"]["prefill"]


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_tied_vocabulary_that_no_ipu_holds_is_split(cli, precision):
    write_config((256000, 2048, 16384, 2, 8), "gemma", num_key_value_heads=1, head_dim=256)
    output = cli(f"plan . --precision {precision}")
    assert "Bow IPUs: fits" in output and "embed_tokens.weight[" in output and "tokens a second" in output


def test_layers_are_placed_by_hand_with_their_caches(cli):
    write_config((256, 1024, 4096, 4, 8))
    weights = [each["memory"]["weights"] for each in cli(f"plan . {HALF} --layers-per-ipu 0,1,3,0 --json")["ipus"]]
    layer = 2 * (4 * 1024**2 + 3 * 1024 * 4096 + 2 * 4096 * 1024)
    assert [round(each / layer, 1) for each in weights] == [0, 1, 3, 0]


def test_a_refusal_says_what_takes_the_room_and_what_would_help(cli):
    write_config((32000, 4096, 11008, 2, 32))
    output = cli(f"plan config.json {HALF} --ipus 1", 1)
    assert "The weights take 1,272 MiB and the cache 128 MiB. Try ipus=4 (--ipus 4), which fits" in output
    output = cli(f"tune config.json {HALF} --pod 1", 1)
    assert "No configuration fits 1 Bow IPU" in output and "Try --pod 4; or --precision int8." in output
    write_config((128256, 8192, 28672, 80, 64), num_key_value_heads=8)  # Llama 3 70B
    assert "at most 64 IPUs. Try a smaller model." in cli("tune . --pod 64 --tensor-parallel 8", 1)


def test_tune_finds_the_best_of_all_plans_and_its_flags_give_that_plan(cli):
    write_config((32000, 4096, 11008, 2, 32))
    tuned = cli(f"tune config.json {HALF} --pod 4 --batch 2 --json")
    speeds = {}
    for parts, ipus in [(1, 4), (2, 2), (4, 1), (2, 1), (1, 2)]:
        result = CliRunner().invoke(main, f"plan . {HALF} --batch 2 --ipus {ipus} --tensor-parallel {parts} --json")
        if (plan := json_in(result.output))["verdict"] == "fits":
            speeds[parts, ipus] = 4 // (parts * ipus) * 2 / plan["entry_seconds"]["decode"]
    best = tuned["candidates"][0]
    assert len(speeds) > 1 and best["tokens_per_second"] == pytest.approx(max(speeds.values()))
    assert cli(f"plan . {' '.join(tuned['flags'])} --json") == tuned["plan"]


def test_tune_trades_the_batch_for_latency(cli):
    write_config((32000, 1024, 4096, 2, 16))
    free = cli("tune . --pod 1 --json")["candidates"][0]
    limit = free["token_seconds"] / 2
    limited = cli(f"tune . --pod 1 --max-latency {limit:f}s --json")["candidates"][0]
    assert limited["token_seconds"] <= limit and 1 < limited["batch"] < free["batch"]
    assert "gives a token within 1.0 us" in cli("tune . --pod 1 --max-latency 1us", 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("plan config.json --train", 2, "--train does not apply to a language model"),
        ("tune config.json --pod 4 --micro-batch 2", 2, "--micro-batch does not apply"),
        ("plan model.onnx --max-length 8", 2, "--max-length is for a language model"),
        ("compile model.onnx -o bundle --precision int8", 2, "--precision is for a language model"),
        ("plan missing.onnx", 2, "does not exist"),
        ("plan other.json", 1, "mamba"),
        ("plan config.json --ipus 16 --tensor-parallel 8", 1, "exceed the 64"),
        ("tune config.json --pod 4 --tensor-parallel 8", 1, "8 replicas cannot work together on 4"),
        ("compile config.json -o bundle", 1, "safetensors"),
    ],
)
def test_refusals(cli, line, status, message):
    write_config((256, 64, 64, 1, 8))
    Path("model.onnx").touch()
    Path("other.json").write_text('{"model_type": "mamba"}')
    assert message in cli(line, status)


@pytest.mark.parametrize("command", ["compile", "tune --pod 2"])
def test_a_compiled_generator_runs_from_anywhere(cli, tmp_path, monkeypatch, command):
    pytest.importorskip("transformers")
    monkeypatch.setattr("ipu.ir.serde.MAX_MODEL_BYTES", 2**15)  # as for a model of over 2 GB
    expected = greedy(write_decoder(tmp_path / "model", "llama", num_hidden_layers=2), [1, 2, 3], 8)
    made = cli(f"{command} model -o bundle --max-length 16 --batch 2 --tensor-parallel 2 --precision float32 --json")
    assert cli("plan bundle --json") == made["plan"]
    assert [path.name for path in Path("bundle").glob("*.onnx") if "source" not in path.name] == ["model-4.onnx"]
    monkeypatch.chdir(tmp_path / "model")
    with ipu.Generator("../bundle", device="sim") as generator:
        monkeypatch.chdir("/")
        assert generator.generate([[1, 2, 3]], max_new_tokens=8)[0].token_ids == expected


@pytest.mark.filterwarnings("ignore::ipu.compiler.planning.plan.OverflowEstimate")
def test_a_split_vocabulary_generates_what_transformers_does(tmp_path):
    pytest.importorskip("transformers")
    model = write_decoder(tmp_path, "qwen2", vocab_size=40000, num_hidden_layers=2)
    chip = replace(CHIPS["bow"], memory=RUNTIME_BYTES + 2**23)
    with ipu.Generator(tmp_path, max_length=16, ipus=4, chip=chip, device="sim") as generator:
        assert sum("embed_tokens.weight[" in tensor.name for tensor in generator.session.onnx.graph.initializer) > 3
        assert generator.generate([[1, 39999, 20000]], max_new_tokens=8)[0].token_ids == greedy(
            model, [1, 39999, 20000], 8
        )
