"""How long tuning BERT-Large for 16 IPUs takes, from bF and from transformers' module on the meta device."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path

import torch
import transformers
from timing import in_turns, ratio, spread

from ipu.cli.output import print_table
from ipu.compiler import Training, tune

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import shipped


def built(batch):
    graph, loss = shipped.bert(24, 1024, batch)
    graph.add_subgraph("default", {"loss": loss})
    return graph


def module():
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    with torch.device("meta"):
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).train()
    return model, dict.fromkeys(["input_ids", "attention_mask", "labels"], torch.ones(2, 128, dtype=torch.long))


def measure(*source):
    found = []
    runs = {
        "tune": lambda: found.append(tune(*source, pod=16, training=Training("", 2))),
        "compile": lambda: found[-1].bundle,
    }
    times, best = in_turns(runs, 3), found[-1].best
    winner = (
        f"{best.replicas} of {best.ipus} IPUs, micro-batch {best.micro_batch}, {best.samples_per_second:,.0f} a second"
    )
    return spread(times["tune"], 1), ratio(times["tune"], times["compile"], 1), winner


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = [["bF, in float16", *measure(built)], ["BertForMaskedLM, in float32", *measure(*module())]]
    print_table(["Model", "Seconds", "Ratio", "Winner"], rows)
