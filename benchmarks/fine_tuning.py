"""Fine-tuning published models, against torch, and what the self-check of an import costs.

usage: fine_tuning.py losses [distilbert] [resnet18] [resnet18_frozen_norms]
       fine_tuning.py check

`losses` trains for 20 steps of 7 micro-batches with dropout off, alone and over 4 IPUs. It prints a Markdown table, and
exits with 1 if any micro-batch's loss is further than 1e-3 from torch's.
"""

import copy
import sys

import numpy as np
import skimage.data
import timm
import torch
import torchvision
import transformers
from timing import in_turns, ratio, spread

import ipu
from ipu.builder import optimizers
from ipu.compiler.importer import import_torch

STEPS, ACCUMULATION, TOLERANCE = 20, 7, 1e-3
DISTILBERT = "distilbert/distilbert-base-uncased"


def distilbert():
    """The module, a draw of its inputs, and our optimizer with what makes torch's."""
    off = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    module = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **off).train()

    def draw():
        labels, mask = torch.randint(2, (2,)), torch.arange(16) < torch.randint(8, 17, (2, 1))
        ids = torch.randint(2000, 2020, (2, 16)) + 20 * labels[:, None]
        return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}

    return module, draw, optimizers.Adam(2e-5), lambda weights: torch.optim.Adam(weights, 2e-5, eps=1e-6)


class Classifier(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pictures, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.network(pictures), labels)}


def resnet18():
    """Which of four photographs a crop is from. At higher rates, torch's own float32 and float64 runs drift apart."""
    module = Classifier(timm.create_model("resnet18.a1_in1k", True, num_classes=4)).train()
    photos = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    photos = [torch.tensor(photo[::2, ::2]).permute(2, 0, 1) / 64 - 2 for photo in photos]

    def draw():
        labels = torch.randperm(8) % 4
        crops = [torchvision.transforms.RandomCrop(96)(photos[label]) for label in labels]
        return {"pictures": torch.stack(crops), "labels": labels}

    return module, draw, optimizers.SGD(5e-4), lambda weights: torch.optim.SGD(weights, 5e-4)


def resnet18_frozen_norms():
    module, *rest = resnet18()
    return module.eval(), *rest


def in_torch(module, batches, make_optimizer):
    optimizer, losses = make_optimizer(module.parameters()), []
    for number, batch in enumerate(batches, 1):
        loss = module(**batch)["loss"]
        (loss / ACCUMULATION).backward()
        losses.append(loss.item())
        if number % ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
    return np.array(losses)


def losses(names):
    print("| Model | IPUs | First loss | Last loss | Largest difference | After `load_weights` |")
    print("|---" * 6 + "|")
    worst = 0
    for make in (make for make in (distilbert, resnet18, resnet18_frozen_norms) if make.__name__ in names or not names):
        torch.manual_seed(0)
        module, draw, optimizer, make_optimizer = make()
        batches, unseen, twin = [draw() for _ in range(STEPS * ACCUMULATION)], draw(), copy.deepcopy(module)
        expected, graph = in_torch(twin, batches, make_optimizer), import_torch(module, batches[0])
        loss, optimizer = graph.subgraphs["default"][0]["loss"], optimizers.Accumulator(optimizer, ACCUMULATION)
        for ipus in (None, 4):
            with ipu.Session(graph, loss, loss=loss, optimizer=optimizer, ipus=ipus, device="sim") as session:
                found = np.array(list(session.stream(batches)))
                ipu.torch.load_weights(module, session.weights())
            gap = np.abs(found - expected).max()
            after = abs(module.eval()(**unseen)["loss"] - twin.eval()(**unseen)["loss"]).item()
            first, last = found.reshape(STEPS, -1).mean(1)[[0, -1]]
            print(f"| {make.__name__} | {ipus or 1} | {first:.3f} | {last:.3f} | {gap:.1e} | {after:.1e} |", flush=True)
            worst = np.max([worst, gap, after])
    return not worst <= TOLERANCE


def check():
    module = transformers.AutoModel.from_pretrained(DISTILBERT)
    example = {"input_ids": torch.randint(2000, 9000, (2, 128)), "attention_mask": torch.ones(2, 128, dtype=torch.long)}
    runs = {
        "checked": lambda: ipu.compile(module, example),
        "unchecked": lambda: ipu.compile(module, example, check=False),
    }
    in_turns(runs, 1)
    times = in_turns(runs, 7)
    print(*(f"{name} {spread(each)} s," for name, each in times.items()), "ratio", ratio(*times.values()))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit({"losses": lambda: losses(sys.argv[2:]), "check": check}[sys.argv[1]]())
