"""A PopTorch training step of ResNet-18 on the simulator against eager torch's, and how quickly `ipu sim` starts.

python benchmarks/poptorch_step.py [--size 224] [--batch 8] [--rounds 5]
"""

from __future__ import annotations

import argparse
import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from timing import in_turns, ratio, spread

from ipu.sim import poptorch


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = torchvision.models.resnet18()

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(images), labels)


def step(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = Classifier()
    twin = copy.deepcopy(model)
    batch = torch.randn(args.batch, 3, args.size, args.size), torch.randint(1000, [args.batch])
    wrapped = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
    optimizer = torch.optim.SGD(twin.parameters(), lr=1e-4, momentum=0.9)

    def eager() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := twin(*batch)).backward()
        optimizer.step()
        return loss.detach()

    torch.testing.assert_close(wrapped(*batch), eager(), rtol=1e-3, atol=0)
    times = in_turns({"ours": lambda: wrapped(*batch), "torch": eager}, args.rounds)
    print(f"step: {spread(times['ours'])} s, {ratio(times['ours'], times['torch'])} of eager torch's")


def start(rounds: int) -> None:
    """Each script under `ipu sim`, beyond plain Python with the imports that it would have without us."""
    for script, without in [("", ""), ("import torch, poptorch", "import torch")]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "script.py").write_text(script)
            commands = {"ours": ["-m", "ipu", "sim", Path(folder, "script.py")], "plain": ["-c", without]}
            runs = {name: lambda c=c: subprocess.run([sys.executable, *c], check=True) for name, c in commands.items()}
            times = in_turns(runs, rounds)
        print(f"start of {script!r}: {spread([a - b for a, b in zip(*times.values())])} s beyond {without!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    step(arguments)
    start(arguments.rounds)
