import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import save_file

import ipu
from ipu.jobs import LanguageModel
from ipu.weights import load_weights, open_weights
from support.gpt2 import END, write_tiny_gpt2


def test_every_value_has_the_bits_that_torch_gives_it(tmp_path):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).reshape(256, 256)
    save_file({"every": every, "one": torch.tensor(-2.5).bfloat16()}, tmp_path / "model.safetensors")
    arrays, expected = load_weights(tmp_path), every.float().numpy()
    np.testing.assert_array_equal(arrays["every"].view(np.uint32), expected.view(np.uint32), strict=True)
    np.testing.assert_array_equal(arrays["one"], np.float32(-2.5), strict=True)
    np.testing.assert_array_equal(open_weights(tmp_path)["every"][3:9, 250:].transpose(), expected[3:9, 250:].T)


def test_a_gpt2_that_transformers_sharded_scores_as_there(tmp_path):
    peer = transformers.GPT2LMHeadModel.from_pretrained(write_tiny_gpt2(tmp_path)).eval()
    peer.bfloat16().save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    (tmp_path / "tokenizer.json").rename(tmp_path / "sharded/tokenizer.json")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    with ipu.Session(LanguageModel(tmp_path / "sharded").bundle, device="sim") as session:
        found = session.run({"text": ["In several files."]})
    tokens = torch.tensor([*found.ids[0].tolist(), END])
    expected = torch.nn.functional.cross_entropy(
        peer.float()(tokens[None, :-1]).logits[0], tokens[1:], reduction="none"
    )
    np.testing.assert_allclose(found.log_pplx_per_token[0], expected.detach(), atol=1e-4)
