"""Models from the hub against transformers."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import ipu
from support.decoders import greedy

pytestmark = pytest.mark.slow
CHAT = [{"role": "user", "content": "Name a river in France, in Japanese too."}]


@pytest.mark.parametrize(
    ("name", "options"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", {"ipus": 4}), ("openai-community/gpt2", {"tensor_parallel": 2})],
)
def test_greedy_text(name, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts, ids = ["Déjà vu is", "1, 2,"], [tokenizer(text).input_ids for text in ("Déjà vu is", "1, 2,")]
    if tokenizer.chat_template:
        prompts[1], ids[1] = CHAT, tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with ipu.Generator(name, max_length=64, batch=2, chunk=16, **options) as generator:
        results = generator.generate(prompts, max_new_tokens=10)
        assert sum(np.prod(x.info.shape) for x in generator.bundle.subgraph("decode").module.graph.outputs) < 500
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for result, prompt in zip(results, ids):
        assert result.token_ids == greedy(model, prompt, 10)
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
