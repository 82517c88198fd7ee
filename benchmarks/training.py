"""A ResNet-18 training step on the simulator against torch's, and the memory of a long run.

    python benchmarks/training.py speed [--size 224] [--batch 8] [--optimizer adam]
    python benchmarks/training.py memory [--steps 1000]

Both sides train every convolution and the classifier from the same weights, with the norms frozen.
"""

from __future__ import annotations

import argparse
import itertools
import os
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
import torchvision
from timing import ratio, spread

import ipu
from ipu import builder as bF
from ipu.models.resnet import STAGES, resnet_logits

RATE = 1e-4
OPTIMIZERS = {
    "sgd": (bF.optimizers.SGD(RATE, 0.9), lambda weights: torch.optim.SGD(weights, RATE, 0.9)),
    "adam": (bF.optimizers.Adam(RATE), lambda weights: torch.optim.Adam(weights, RATE, eps=1e-6)),
}
Step = Callable[[np.ndarray, np.ndarray], float]


def steps(args: argparse.Namespace) -> tuple[Step, Step]:
    """Our step and torch's. Each takes images and labels, and returns the loss."""
    torch.manual_seed(0)
    network = torchvision.models.resnet18().eval()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.requires_grad_(False)
    weights = {name: value.numpy().copy() for name, value in network.state_dict().items()}
    ours, make_theirs = OPTIMIZERS[args.optimizer]
    theirs = make_theirs([weight for weight in network.parameters() if weight.requires_grad])

    with bF.Graph() as graph:
        x = bF.placeholder("float32", [args.batch, 3, args.size, args.size])
        y = bF.placeholder("int32", [args.batch])
        scores = bF.log_softmax(resnet_logits(x, weights, train=STAGES))
        loss = -bF.mean(bF.take_along_axis(scores, y[:, None], 1))
    session = ipu.Session(graph, loss, loss=loss, optimizer=ours, device="sim")

    def torch_step(images: np.ndarray, labels: np.ndarray) -> float:
        theirs.zero_grad()
        value = torch.nn.functional.cross_entropy(network(torch.from_numpy(images)), torch.from_numpy(labels))
        value.backward()
        theirs.step()
        return value.item()

    return lambda images, labels: float(session.run({x: images, y: labels})), torch_step


def batches(args: argparse.Namespace) -> Any:
    rng = np.random.default_rng(0)
    shape = (args.batch, 3, args.size, args.size)
    return ((rng.standard_normal(shape, np.float32), rng.integers(1000, size=args.batch)) for _ in itertools.count())


def speed(args: argparse.Namespace) -> None:
    sides, seconds = steps(args), []
    for batch in itertools.islice(batches(args), args.steps or 12):
        losses = []
        for step in sides:
            time.sleep(0.05)  # the other side's threads stop spinning
            start = time.perf_counter()
            losses.append(step(*batch))
            seconds.append(time.perf_counter() - start)
        np.testing.assert_allclose(*losses, rtol=2e-2)
    ours, theirs = (1000 * np.reshape(seconds, (-1, 2))[2:].T).tolist()
    print(f"simulator {spread(ours, 0)} ms, torch {spread(theirs, 0)} ms, ratio {ratio(ours, theirs)}")


def memory(args: argparse.Namespace) -> None:
    step, count = steps(args)[0], args.steps or 1000
    for index, batch in enumerate(itertools.islice(batches(args), count), start=1):
        step(*batch)
        if index % max(count // 10, 1) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"step {index}: {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MiB resident", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--optimizer", choices=list(OPTIMIZERS), default="sgd")
    arguments = parser.parse_args()
    {"speed": speed, "memory": memory}[arguments.what](arguments)
