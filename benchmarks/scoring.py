"""distilgpt2 on the simulator against transformers, on the same cores and texts of mixed lengths.

python benchmarks/scoring.py [--texts 32] [--batch 8]
"""

from __future__ import annotations

import argparse
import os
import resource
import time
from pydoc_data.topics import topics
from typing import Any, Callable

import numpy as np
from timing import in_turns, ratio, spread

import ipu
from ipu.jobs.scoring import DEFAULT_MODEL, LanguageModel


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's manual, with as many words as a uniform draw from 3 to 60."""
    rng, words = np.random.default_rng(0), " ".join(topics.values()).split()
    return [" ".join(words[rng.integers(len(words) - 60) :][: rng.integers(3, 61)]) for _ in range(count)]


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def transformers_scorer(batch: int) -> Callable[[list[str]], np.ndarray]:
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, pad_token="<|endoftext|>")
    model = transformers.GPT2LMHeadModel.from_pretrained(DEFAULT_MODEL).eval()

    @torch.inference_mode()
    def totals(texts: list[str]) -> Any:
        given = tokenizer([f"<|endoftext|>{text}<|endoftext|>" for text in texts], padding=True, return_tensors="pt")
        ids, real = given.input_ids, given.attention_mask[:, 1:]
        logits = model(ids[:, :-1], attention_mask=real, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        return (losses.view_as(real) * real).sum(1).numpy()

    return lambda texts: np.hstack([totals(texts[start : start + batch]) for start in range(0, len(texts), batch)])


def main(count: int, batch: int) -> None:
    texts = mixed_texts(count)
    start = time.perf_counter()
    with ipu.Session(LanguageModel().bundle, device="sim") as session:
        session.run({"text": texts[:1]})
        print(f"first score after {time.perf_counter() - start:.1f} s, with a peak of {peak_gb():.2f} GB")
        session.run({"text": "word " * 500})
        print(f"peak with both shapes: {peak_gb():.2f} GB")
        found, peer = session.run({"text": texts}), transformers_scorer(batch)
        difference = np.abs(found.log_pplx_per_sample - peer(texts)).max()
        by_length = [texts[index] for index in np.argsort(found.lengths)]
        runs: dict[str, Callable[[], Any]] = {
            "simulator": lambda: session.run({"text": texts}),
            "transformers": lambda: peer(texts),
            "transformers, sorted by length": lambda: peer(by_length),
        }
        rates = {name: [found.lengths.sum() / taken for taken in times] for name, times in in_turns(runs, 3).items()}
    print(f"{count} texts of {found.lengths.min()} to {found.lengths.max()} tokens; totals differ by {difference:.1e}")
    for name, values in rates.items():
        print(f"{name}: {spread(values, 0)} tokens/s; the simulator has {ratio(rates['simulator'], values)} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=32)
    parser.add_argument("--batch", type=int, default=8, help="texts in one of transformers' padded batches")
    options = parser.parse_args()
    main(options.texts, options.batch)
