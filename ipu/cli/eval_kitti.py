"""ipu eval kitti"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from ipu.cli.eval_report import input_file, input_folder, percent, plot_option
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.data.kitti import DIFFICULTIES, label_files, read_frame_list, result_files
from ipu.metrics import kitti_ap, plot_pr_curves
from ipu.metrics.kitti import IOU_THRESHOLDS, METRICS, KittiAP


def _thresholds(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    thresholds = dict(IOU_THRESHOLDS)
    for value in values:
        try:
            name, number = value.split("=")
            thresholds[name.strip().capitalize()] = float(number)
        except ValueError:
            raise click.BadParameter(f"{value!r} is not of the form Car=0.5") from None
    return thresholds


@click.command("kitti")
@click.argument("labels", type=input_folder)
@click.argument("results", type=input_folder)
@click.option("--split", type=input_file, help="Frames to score, one a line. Default: those with a result file.")
@click.option(
    "--iou",
    "thresholds",
    metavar="CLASS=IOU",
    multiple=True,
    callback=_thresholds,
    help="Change a class's threshold, or add a class. Default: Car=0.7, Pedestrian=0.5, Cyclist=0.5.",
)
@plot_option
@json_option
def command(
    labels: Path, results: Path, split: Path | None, thresholds: dict[str, float], plot: Path | None, as_json: bool
) -> None:
    """KITTI AP of RESULTS against LABELS, each a folder with a .txt file for each frame.

    Reports the official protocol, which is the one to publish, and Lingvo's, which differs from it.
    """
    frames = read_frame_list(split) if split else None
    result = kitti_ap(labels, results, frames=frames, iou_thresholds=thresholds)
    unanswered = len(label_files(labels, frames).keys() - result_files(results, labels).keys())
    if unanswered:
        fate = "their objects count as missed" if split else "they are left out; use --split to choose frames"
        note(f"{unanswered} labelled frames have no result file, so {fate}.")
    if as_json:
        print_json(_as_json(result, thresholds))
    else:
        _print_tables(result, thresholds)
    if plot:
        panels = {
            f"{name}, {metric.upper()} (official protocol)": {
                level: result.official[name, metric, level].pr for level in DIFFICULTIES
            }
            for name in thresholds
            for metric in ("2d", "bev", "3d")
            if not math.isnan(result.official[name, metric, "hard"].ap)
        }
        plot_pr_curves(panels, plot)


def _as_json(result: KittiAP, thresholds: dict[str, float]) -> dict[str, Any]:
    def official(figure: str) -> dict[str, Any]:
        return {
            name: {
                metric: {level: getattr(result.official[name, metric, level], figure) for level in DIFFICULTIES}
                for metric in METRICS
            }
            for name in thresholds
        }

    return {
        "frames": result.frames,
        "iou_thresholds": thresholds,
        "official": official("ap"),
        "official_11_points": official("ap11"),
        "lingvo": {name: {level: result.lingvo[name, level].ap for level in DIFFICULTIES} for name in thresholds},
    }


def _print_tables(result: KittiAP, thresholds: dict[str, float]) -> None:
    header = ["Class", "IoU", "Metric", *(level.capitalize() for level in DIFFICULTIES)]
    official = [
        [name, iou, metric.upper(), *(percent(result.official[name, metric, level].ap) for level in DIFFICULTIES)]
        for name, iou in thresholds.items()
        for metric in METRICS
    ]
    lingvo = [
        [name, iou, "3D", *(percent(result.lingvo[name, level].ap) for level in DIFFICULTIES)]
        for name, iou in thresholds.items()
    ]
    print_table(header, official, f"Official KITTI protocol: AP % at 40 recall points, {result.frames} frames")
    print_table(
        header, lingvo, "\nLingvo's protocol: AP % at 41 recall points, not comparable with KITTI's leaderboard"
    )
