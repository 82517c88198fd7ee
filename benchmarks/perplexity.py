"""Perplexity in each precision against transformers' in float32, on passages of Python's manual.

python benchmarks/perplexity.py MODEL...
"""

from __future__ import annotations

import sys
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import ipu
from ipu.jobs import LanguageModel

TEXTS = [" ".join(text.split()[:110]) for text in list(topics.values())[:72:4]]


@torch.inference_mode()
def main(name: str) -> None:
    scores = {}
    for precision in ("float32", "float16", "int8"):
        with ipu.Session(LanguageModel(name, precision=precision, max_length=256).bundle, device="sim") as session:
            found = session.run({"text": TEXTS})
        scores[precision] = found.log_pplx_per_token
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    counts = np.minimum(found.lengths - 1, 255)  # within the first window, and without the end token
    for row, count in zip(torch.tensor(found.ids).long(), counts):
        expected.append(
            torch.nn.functional.cross_entropy(model(row[None, :count]).logits[0], row[1 : count + 1]) * count
        )
    peer = np.exp(np.sum(expected) / counts.sum())
    print(f"{name}: {counts.sum()} tokens, perplexity {peer:.3f} by transformers")
    for precision, losses in scores.items():
        ours = np.exp(losses[np.arange(losses.shape[1]) < counts[:, None]].mean())
        print(f"  {precision}: {ours:.3f}, {ours / peer - 1:+.2%}")


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        main(model_name)
