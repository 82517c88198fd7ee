"""Our model of PopLibs against what Poplar's compiler reported for single layers, and how long it takes.

usage: estimates.py LAYERS_JSON [--fit]     (tests/support/poplar_layers.py describes the file)

With --fit it finds the fitted constants again, and then once without each family of layers, to judge that family.
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Iterable

import numpy as np
from scipy.optimize import least_squares
from timing import in_turns, ratio, spread

from ipu.builder.records.common import by_onnx
from ipu.builder.records.costs.partition import good_plans
from ipu.builder.records.costs.tiles import FITTED
from ipu.cli.output import print_table
from ipu.compiler.planning.chips import CHIPS
from ipu.ir.record import record_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import poplar_layers, shipped

HEADER = ["layers", "cycles: median", "90th", "bytes: median", "90th", "ours / Poplar's: cycles", "bytes"]
START = {"step_cycles": 300, "exchange_share": 1}  # no fit knows another's


def summary(found: np.ndarray) -> list[Any]:
    errors = poplar_layers.errors(found).T.ravel()
    return [len(found), *(f"{error:.0%}" for error in errors), *(f"{x:.2f}" for x in np.median(found, axis=0))]


def ratios_with(constants: Iterable[float], rows: list[dict[str, Any]]) -> np.ndarray:
    vars(FITTED).update(zip(START, constants))
    good_plans.cache_clear()
    return poplar_layers.ratios(rows)


def fit(rows: list[dict[str, Any]]) -> np.ndarray:
    """Least squares in the logarithms, in which a layer that is more than 20% off counts less and less."""
    start = np.array(list(START.values()), float)

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.log(ratios_with(start * np.exp(logs - 1), rows)).ravel()

    found = least_squares(residuals, np.ones(len(start)), loss="soft_l1", f_scale=0.2, diff_step=0.05, max_nfev=6)
    return start * np.exp(found.x - 1)


def cross_validate(rows: list[dict[str, Any]]) -> None:
    print(f"In use: {asdict(FITTED)}\nFitted to all: {fit(rows).round(2).tolist()}")
    families = [row["name"].split("_")[0] for row in rows]
    table, unseen = [], []
    for name in dict.fromkeys(families):
        constants = fit([row for row, family in zip(rows, families) if family != name])
        unseen.append(ratios_with(constants, [row for row, family in zip(rows, families) if family == name]))
        table.append([name, *summary(unseen[-1]), constants.round(2).tolist()])
    print_table(["left out", *HEADER, "constants"], [*table, ["all", *summary(np.concatenate(unseen)), ""]])


def speed(rows: list[dict[str, Any]]) -> None:
    """Each layer's forward plan, from an empty cache. The peer is ONNX's shape inference for the same nodes."""

    def plan(nodes: list[Any]) -> None:
        good_plans.cache_clear()
        for node in nodes:
            record_of(node).cost(node)

    def infer(nodes: list[Any]) -> None:
        for node in nodes:
            by_onnx(node, *(value.info for value in node.inputs))

    table = []
    for kind, share in [(kind, share) for kind in ("matmul", "conv") for share in (0.6, 0.02)]:
        nodes = [poplar_layers.node_of(row) for row in rows if row["kind"] == kind]
        for node in nodes:
            node.attrs["__available_memory"] = share
        times = in_turns({"ours": partial(plan, nodes), "peer": partial(infer, nodes)}, 5)
        each = [1000 * seconds / len(nodes) for seconds in times["ours"]]
        table.append([kind, share, spread(each), ratio(times["ours"], times["peer"], 0)])
    print_table(["planning", "proportion", "ms a layer", "times ONNX's shape inference"], table)


def resnet50() -> None:
    """Graphcore's published inference rates, which name no chip. Ours leave out the host's streams."""
    table = []
    for (batch, published), partials in product(((1, 3119), (80, 15541)), ("HALF", "FLOAT")):
        nodes = shipped.resnet50(batch)[0].module.graph.nodes
        for node in nodes:
            node.attrs["__partials_type"] = partials
        cycles = sum(record_of(node).cost(node).cycles for node in nodes)
        table.append(
            [batch, published, partials, *(f"{batch * c.clock / cycles / published:.2f}" for c in CHIPS.values())]
        )
    print_table(["ResNet-50, batch", "published", "partials", *CHIPS], table)


if __name__ == "__main__":
    layers = json.loads(Path(sys.argv[1]).read_text())
    planned = [row for row in layers if row["kind"] in poplar_layers.PLANNED]
    kinds = {kind: [row for row in layers if row["kind"] == kind] for kind in (row["kind"] for row in layers)}
    groups = {**kinds, "conv, matmul and gemm": planned}
    print_table(["kind", *HEADER], [[name, *summary(poplar_layers.ratios(rows))] for name, rows in groups.items()])
    resnet50()
    speed(planned)
    if "--fit" in sys.argv:
        cross_validate(planned)
