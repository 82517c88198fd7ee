import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import ipu
from ipu.jobs import scoring
from ipu.jobs.scoring import LanguageModel
from support.gpt2 import END, write_tiny_gpt2


@torch.inference_mode()
def their_losses(peer, tokens):
    tokens = torch.tensor(tokens)
    return torch.nn.functional.cross_entropy(peer(tokens[None, :-1]).logits[0], tokens[1:], reduction="none").numpy()


@pytest.mark.parametrize("ipus", [None, 4])
def test_every_window_matches_transformers(tmp_path, monkeypatch, ipus):
    monkeypatch.setattr(scoring, "SHARD_ROWS", 50)
    peer = transformers.GPT2LMHeadModel.from_pretrained(write_tiny_gpt2(tmp_path, context=300)).eval()
    rng = np.random.default_rng(0)
    texts = [bytes(rng.integers(32, 127, size).tolist()) for size in (0, 7, 255, 256, 299, 300, 700)]
    with ipu.Session(LanguageModel(tmp_path, ipus=ipus).bundle, device="sim") as session:
        found = session.run({"text": texts})
    for ids, losses, length in zip(found.ids, found.log_pplx_per_token, found.lengths):
        tokens = [*ids[:length].tolist(), END]
        later = [their_losses(peer, tokens[start : start + 301])[150:] for start in range(150, length - 150, 150)]
        np.testing.assert_allclose(losses[:length], np.hstack([their_losses(peer, tokens[:301]), *later]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-3), ({"ipus": 4}, 1e-3), ({"precision": "float16"}, 0.1)])
def test_distilgpt2_gives_the_recorded_scores(golden, options, tolerance):
    cases = json.loads((golden / "lm" / "distilgpt2.json").read_text(encoding="utf-8"))["cases"]
    with ipu.Session(LanguageModel(**options).bundle, device="sim") as session:
        found = session.run({"text": [case["text"] for case in cases]})
        assert session.profile()["subgraphs"]["rows_256"]["ipus"] == options.get("ipus", 1)
    for index, (case, length) in enumerate(zip(cases, found.lengths)):
        assert found.ids[index, :length].tolist() == case["input_ids"]
        np.testing.assert_allclose(found.log_pplx_per_token[index, :length], case["nll"], atol=tolerance)
        assert found.log_pplx_per_sample[index] == pytest.approx(case["total_nll"], abs=tolerance, rel=tolerance / 50)


@pytest.mark.slow
def test_the_original_gpt2_matches_transformers():
    name, text = "openai-community/gpt2", "Each tile keeps its own memory, and they talk between steps."
    with ipu.Session(LanguageModel(name).bundle, device="sim") as session:
        found = session.run({"text": [text]})
    tokens = [50256, *transformers.AutoTokenizer.from_pretrained(name).encode(text), 50256]
    expected = their_losses(transformers.GPT2LMHeadModel.from_pretrained(name).eval(), tokens)
    np.testing.assert_allclose(found.log_pplx_per_token[0], expected, atol=1e-3)
