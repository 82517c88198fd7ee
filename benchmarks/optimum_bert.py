"""Train and evaluate a small BERT through optimum-graphcore's IPUTrainer, and compare its logits with torch's.

ipu sim benchmarks/optimum_bert.py [--half]
"""

from __future__ import annotations

import argparse
import tempfile

import torch
from optimum.graphcore import IPUConfig, IPUTrainer, IPUTrainingArguments
from transformers import BertConfig, BertForSequenceClassification


def main(half: bool, folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=16, **sizes))
    ids = torch.randint(1, 5, [96, 8])
    rows = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x[0] % 2} for x in ids]
    config = IPUConfig(
        ipus_per_replica=2, layers_per_ipu=[1, 1], gradient_accumulation_steps=3, inference_device_iterations=2
    )
    arguments = IPUTrainingArguments(
        folder,
        fp32=not half,
        learning_rate=3e-3,
        num_train_epochs=8,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = IPUTrainer(model, config, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after, logits = trainer.evaluate()["eval_loss"], torch.from_numpy(trainer.predict(rows).predictions).float()
    trainer.save_model()
    gap = (logits - BertForSequenceClassification.from_pretrained(folder)(ids).logits).abs().max()
    print(f"loss {before:.3f} to {after:.3f}; logits within {gap:.1e} of torch's for the saved model")
    assert after < before / 2 and gap < (0.05 if half else 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", action="store_true")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().half, temporary)
