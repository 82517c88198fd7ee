"""ipu eval waymo"""

from __future__ import annotations

import inspect
import math
from pathlib import Path
from typing import Any

import click
import numpy as np

from ipu.cli.arrays import read_arrays
from ipu.cli.eval_report import input_file, percent, plot_option
from ipu.cli.output import json_option, print_json, print_table
from ipu.data.coco import load_json
from ipu.errors import DataError
from ipu.metrics import detection_metrics, plot_pr_curves, read_waymo_objects
from ipu.metrics.waymo import DetectionMetrics
from ipu.metrics.waymo_config import SHARDS, TYPES


@click.command("waymo")
@click.argument("ground_truth", type=input_file)
@click.argument("predictions", type=input_file)
@click.option(
    "--breakdown",
    "breakdowns",
    type=click.Choice(list(SHARDS), case_sensitive=False),
    multiple=True,
    help="Repeat for several. Default: object_type, range and, if the ground truth has speeds, velocity.",
)
@click.option("--config", "config_file", type=input_file, help="Waymo's Config message as JSON.")
@plot_option
@json_option
def command(
    ground_truth: Path,
    predictions: Path,
    breakdowns: tuple[str, ...],
    config_file: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Waymo AP and APH of PREDICTIONS against GROUND_TRUTH.

    Both are Objects files (.bin), or both are .npz files whose arrays are named as the arguments of
    ipu.metrics.detection_metrics. A row with no ground truth is NaN.
    """
    if config_file and breakdowns:
        raise click.UsageError("--config names its own breakdowns, so it cannot go with --breakdown")
    arrays = _read(ground_truth, predictions)
    moving = ["VELOCITY"] if np.any(arrays.get("ground_truth_speed", 0) != 0) else []
    config = {"breakdown_generator_ids": breakdowns or ["OBJECT_TYPE", "RANGE", *moving]}
    result = detection_metrics(**arrays, config=load_json(config_file, "")[0] if config_file else config)
    report = result.report()
    if as_json:
        print_json(report)
    else:
        rows = [(name, percent(row["ap"]), percent(row["aph"])) for name, row in report.items()]
        print_table(["Breakdown", "AP %", "APH %"], rows)
    if plot:
        plot_pr_curves(_panels(result), plot, columns=2)


def _read(ground_truth: Path, predictions: Path) -> dict[str, Any]:
    archives = [path.suffix.lower() == ".npz" for path in (ground_truth, predictions)]
    if all(archives):
        return {**_arrays(ground_truth, "ground_truth_"), **_arrays(predictions, "prediction_")}
    if any(archives):
        raise click.UsageError("Give two Objects files or two .npz files: the two kinds name frames differently")
    return read_waymo_objects(ground_truth, predictions)


def _arrays(path: Path, prefix: str) -> dict[str, np.ndarray]:
    parameters = inspect.signature(detection_metrics).parameters
    names = [name for name in parameters if name.startswith(prefix)]
    arrays = read_arrays(path, prefix)
    required = {name for name in names if parameters[name].default is not None}
    faults = [f"lacks {name}" for name in sorted(required - set(arrays))]
    faults += [f"has an unknown array {name}" for name in arrays if name not in names]
    if faults:
        raise DataError(f"{path} {', '.join(faults)}. Its arrays are named {', '.join(names)}.")
    return arrays


def _panels(result: DetectionMetrics) -> dict[str, dict[str, np.ndarray]]:
    """A row of two panels, plain and heading-weighted, for each type."""
    panels: dict[str, dict[str, np.ndarray]] = {}
    report = result.report()
    for name, pr, prh in zip(result.names, result.pr, result.prh):
        if not math.isnan(report[name]["ap"]):
            kind = next((kind for kind in TYPES if kind in name), "ALL TYPES")
            label = name.replace(f"_TYPE_{kind}", "").replace("OBJECT_TYPE_", "").replace("_", " ").lower()
            panels.setdefault(f"{kind.capitalize()}, AP", {})[label] = pr
            panels.setdefault(f"{kind.capitalize()}, APH", {})[label] = prh
    return panels
