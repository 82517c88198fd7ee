"""Each family against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import ipu
from ipu.jobs import LanguageModel
from support.decoders import FAMILIES, change_config, greedy, write_decoder

PROMPTS = [np.random.default_rng(size).integers(0, 256, size).tolist() for size in (1, 19, 5, 8, 26)]
NEW = 14


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_decoder(folder, request.param)
    return folder, model, [greedy(model, prompt, NEW) for prompt in PROMPTS]


def generated(folder, prompts=PROMPTS, **options):
    with ipu.Generator(folder, **{"max_length": 42, "chunk": 4, **options}) as generator:
        return [result.token_ids for result in generator.generate(prompts, max_new_tokens=NEW)], generator


@pytest.mark.parametrize(
    "options",
    [{}, {"batch": 3, "ipus": 4}, {"batch": 2, "tensor_parallel": 4, "ipus": 2, "chunk": 16}],
    ids=["alone", "batched over 4 IPUs", "tensor-parallel"],
)
def test_greedy_tokens_are_those_of_transformers(family, options):
    folder, _, expected = family
    found, generator = generated(folder, **options)
    assert found == expected
    assert len({token for tokens in found for token in tokens}) > 5
    assert len(generator.plan.ipus) == options.get("ipus", 1)
    assert generator.plan.tensor_parallel == options.get("tensor_parallel", 1)


def test_scores_are_those_of_transformers(family):
    folder, model, _ = family
    with ipu.Session(LanguageModel(folder).bundle) as session:
        scores = session.run({"text": ["The ferry left at noon.", "", "Déjà vu"]})
    for ids, length, found in zip(scores.ids.tolist(), scores.lengths, scores.log_pplx_per_token):
        logits = model(torch.tensor([ids[:length]])).logits[0].detach()
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor([*ids[1:length], 258]), reduction="none")
        np.testing.assert_allclose(found[:length], expected, atol=1e-4)


ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = {
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 1.0, **ORIGINAL},
    "yarn": {"factor": 4.0, "beta_fast": 1.0, "beta_slow": 0.1, **ORIGINAL},
    "dynamic": {"factor": 4.0},
    "longrope": {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 9.0], "factor": 4.0, **ORIGINAL},
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_rotary_scalings_in_the_older_spelling(kind, tmp_path):
    context = {"max_position_embeddings": 16 if kind == "dynamic" else 64, "num_hidden_layers": 1}
    scaling = {"rope_type": kind, "rope_theta": 100.0, **SCALINGS[kind]}
    model = write_decoder(tmp_path, "llama", rope_parameters=scaling, **context)
    expected = []
    for prompt in PROMPTS:
        model(torch.tensor([[0]]))  # or it would keep the frequencies of the longest text so far
        expected.append(greedy(model, prompt, NEW))
    change_config(tmp_path, rope_parameters=None, rope_theta=100, rope_scaling={"type": kind, **SCALINGS[kind]})
    assert generated(tmp_path, batch=2)[0] == expected
    plain = write_decoder(tmp_path, "llama", rope_parameters={"rope_type": "default", "rope_theta": 100.0}, **context)
    assert any(greedy(plain, prompt, NEW) != tokens for prompt, tokens in zip(PROMPTS[::-1], expected[::-1]))


def test_bfloat16_in_several_files(tmp_path):
    model = write_decoder(tmp_path / "whole", "qwen3")
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="40KB")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert generated(tmp_path)[0] == [greedy(model, prompt, NEW) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8}),
        ("smollm3", {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": False}),
        ("gpt2", {"num_attention_heads": 3}),
    ],
    ids=["Mistral's types of layer", "SmolLM3's", "GPT-2's heads by the common name"],
)
def test_configs_as_others_write_them(tmp_path, family, fields):
    before = write_decoder(tmp_path, family)
    change_config(tmp_path, **fields)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = [greedy(model, prompt, NEW) for prompt in PROMPTS]
    assert generated(tmp_path)[0] == expected != [greedy(before, prompt, NEW) for prompt in PROMPTS]


@pytest.mark.parametrize("both", [False, True], ids=["the head alone", "untied in one row"])
def test_a_tied_head_in_the_file(tmp_path, both):
    model = write_decoder(tmp_path, "qwen2", num_hidden_layers=1)
    weights = load_file(tmp_path / "model.safetensors")
    head = weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    if both:
        head[1] = 2 * head[greedy(model, PROMPTS[1], 1)[0]]
    else:
        del weights["model.embed_tokens.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    model.lm_head.weight = torch.nn.Parameter(torch.tensor(head))
    assert generated(tmp_path, [PROMPTS[1]])[0] == [greedy(model, PROMPTS[1], NEW)]


def test_the_text_of_a_gemma_that_takes_pictures(tmp_path):
    model = write_decoder(tmp_path, "gemma3_text")
    weights = {f"language_model.{name}": x for name, x in load_file(tmp_path / "model.safetensors").items()}
    save_file({**weights, "vision_tower.x": np.ones(1, np.float32)}, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    older = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 2}
    text = {key: value for key, value in text.items() if key not in ("rope_parameters", "layer_types")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {**text, **older}}))
    assert generated(tmp_path)[0] == [greedy(model, prompt, NEW) for prompt in PROMPTS]


@pytest.mark.parametrize(("precision", "itemsize", "tolerance"), [("float16", 2, 0.01), ("int8", 1, 0.02)])
def test_lower_precisions(tmp_path, precision, itemsize, tolerance):
    model = write_decoder(tmp_path, "llama")
    with ipu.Session(LanguageModel(tmp_path, precision=precision).bundle) as session:
        scores = session.run({"text": ["The ferry left at noon, and came back at nine."]})
    ids = torch.tensor([[*scores.ids[0], 258]])
    assert scores.log_pplx_per_token.mean() == pytest.approx(model(ids, labels=ids).loss.item(), abs=tolerance)
    found, generator = generated(tmp_path, precision=precision, tensor_parallel=2)
    for prompt, tokens in zip(PROMPTS, found):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach().numpy()
        assert (logits.max(1) - logits[range(len(tokens)), tokens]).max() < 10 * tolerance
    variables = generator.bundle.subgraph("decode").source.variables
    assert {x.info.dtype.itemsize for x in variables if x.name.endswith("_proj.weight")} == {itemsize}
