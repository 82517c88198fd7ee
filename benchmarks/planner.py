"""How long planning takes, and how its estimates compare with Graphcore's published figures."""

from __future__ import annotations

import sys
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from timing import in_turns, ratio, spread

from ipu import builder as bF
from ipu.cli.output import print_table
from ipu.compiler import Plan, PlanError
from ipu.ir.serde import to_onnx
from ipu.sdk import TILE_BYTES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import shipped

# Samples a second on a Bow Pod16.
PUBLISHED = {
    "ResNet-50, 1 IPU": 42029,
    "BERT-Base, 128 tokens": 16391,
    "BERT-Base, 512 tokens": 3656,
    "BERT-Large, 128 tokens": 5179,
    "BERT-Large, SQuAD": 1183,
}


def residual_network(nodes: int, width: int, rows: int = 64) -> tuple[bF.Graph, bF.Tensor]:
    with bF.Graph() as graph:
        x = bF.placeholder("float16", [rows, width])
        while len(graph.model.nodes) < nodes:
            x = x + bF.relu(bF.linear(x, shipped.weight(width, width), shipped.weight(width)))
    return graph, x


def answer(built: tuple[bF.Graph, bF.Tensor], options: dict[str, Any]) -> None:
    with suppress(PlanError):
        shipped.plan(built, **options)


def planning_time() -> None:
    """The peer is one pass of ONNX's own shape inference, in C++, over the same nodes."""
    cases = {
        "1,000 nodes, 16 IPUs": (residual_network(1000, 1024), {"ipus": 16}),
        "10,000 nodes, 16 IPUs": (residual_network(10_000, 1024), {"ipus": 16}),
        "10,000 nodes, auto": (residual_network(10_000, 1024), {"ipus": "auto"}),
        "10,000 nodes, 16 IPUs, training": (residual_network(10_000, 256), {"ipus": 16, "states": 2}),
        "10,000 nodes, 16 IPUs, refused for weights": (residual_network(10_000, 8192), {"ipus": 16}),
        "10,000 nodes, 16 IPUs, refused for activations": (
            residual_network(10_000, 64, 10**6),
            {"ipus": 16, "states": 2},
        ),
    }
    rows = []
    for name, (built, options) in cases.items():
        module = built[0].model.module
        proto = to_onnx(module, dict.fromkeys((value.weight for value in module.variables), ("unread", 0)))
        del proto.graph.initializer[:]
        runs = {"ours": partial(answer, built, options), "peer": partial(onnx.shape_inference.infer_shapes, proto)}
        times = in_turns(runs, 3)
        rows.append([name, spread(times["ours"]), ratio(times["ours"], times["peer"], 0)])
    print_table(["planning", "seconds", "times ONNX's shape inference"], rows)
    built = cases["10,000 nodes, 16 IPUs"][0]
    tracemalloc.start()
    plan = shipped.plan(built, ipus=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    weights = sum(each.memory.weights for each in plan.ipus)
    print(f"Planning {weights / 2**20:,.0f} MiB of weights took {peak / 2**20:.0f} MiB at its peak.\n")


def verdicts() -> None:
    def cell(plan: Plan | None) -> str:
        return f"{plan.verdict}, {plan.fullest.tile_bytes / TILE_BYTES:.0%}" if plan else ""

    rows, rates = [], []
    for name, each in shipped.CONFIGURATIONS.items():
        plan = each.plan()
        layout = f"{len(plan.ipus)}, {each.batch}"
        rows.append([name, layout, cell(plan), cell(each.plan(times=4)), cell(each.halved())])
        if name in PUBLISHED:
            rate = each.batch * plan.throughput
            rates.append([name, f"{PUBLISHED[name]:,}", f"{rate:,.0f}", f"{rate / PUBLISHED[name]:.2f}"])
    print_table(
        ["Configuration", "IPUs, micro-batch", "Fullest tile", "4 times the micro-batch", "Half the IPUs"], rows
    )
    print_table(["Training", "Published samples a second", "Estimate", "Ratio"], rates)


if __name__ == "__main__":
    planning_time()
    verdicts()
