"""Fine-tune DistilBERT to tell praise from complaint, and write the result back into the torch module.

    python examples/fine_tune.py [--ipus 4] [--steps 10] [--save FOLDER]

It needs torch and transformers. The sentences are put together by this script, so the accuracy shows that training
works, and says nothing about real reviews.
"""

from __future__ import annotations

import argparse
import random

import torch
import transformers

import ipu
from ipu import builder as bF
from ipu.compiler.importer import import_torch

MODEL = "distilbert/distilbert-base-uncased"
MICRO_BATCH, ACCUMULATION, LENGTH = 2, 8, 10
THINGS = "film book meal hotel concert journey lesson garden".split()
SEEN = ["awful dull dreadful poor boring nasty".split(), "lovely great superb charming fine delightful".split()]
UNSEEN = ["terrible horrible disappointing bad".split(), "wonderful excellent splendid good".split()]


def sentences(tokenizer: object, words: list[list[str]], count: int, rng: random.Random) -> dict[str, torch.Tensor]:
    labels = [number % 2 for number in range(count)]
    texts = [f"The {rng.choice(THINGS)} was {rng.choice(words[label])}." for label in labels]
    tokens = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")
    return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, "labels": torch.tensor(labels)}


def accuracy(module: torch.nn.Module, batch: dict[str, torch.Tensor]) -> float:
    return float((module.eval()(**batch).logits.argmax(-1) == batch["labels"]).float().mean())


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(MODEL)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    unseen = sentences(tokenizer, UNSEEN, 64, rng)
    print(f"Accuracy on unseen words before: {accuracy(module, unseen):.2f}")

    # The module is in training mode, so the session has its dropout. Given labels, it computes its own loss.
    graph = import_torch(module.train(), sentences(tokenizer, SEEN, MICRO_BATCH, rng))
    loss = graph.subgraphs["default"][0]["loss"]
    optimizer = bF.optimizers.Accumulator(bF.optimizers.Adam(1e-4), ACCUMULATION)
    with ipu.Session(graph, loss, loss=loss, optimizer=optimizer, ipus=options.ipus, device=options.device) as session:
        for step in range(options.steps):
            losses = list(session.stream(sentences(tokenizer, SEEN, MICRO_BATCH, rng) for _ in range(ACCUMULATION)))
            print(f"step {step}: loss {sum(losses) / len(losses):.3f}")
        ipu.torch.load_weights(module, session.weights())

    print(f"Accuracy on unseen words after: {accuracy(module, unseen):.2f}")
    if options.save:
        module.save_pretrained(options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ipus", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--save", metavar="FOLDER", help="where to save the trained model")
    main(parser.parse_args())
