"""ipu eval coco"""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli.eval_report import chosen_split, input_file, percent, plot_option
from ipu.cli.options import split_option
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.metrics import coco_ap, plot_pr_curves
from ipu.metrics.coco import read_results


@click.command("coco")
@click.argument("annotations", type=click.Path(path_type=Path))
@click.argument("detections", type=input_file)
@click.option("--detected-only", is_flag=True, help="Score only the images that DETECTIONS mentions.")
@click.option("--per-class", is_flag=True, help="Add a table of each class's AP.")
@split_option
@plot_option
@json_option
def command(
    annotations: Path,
    detections: Path,
    detected_only: bool,
    per_class: bool,
    split: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """COCO box AP of DETECTIONS, a results file, against ANNOTATIONS, an instances file or any dataset."""
    results = read_results(detections)
    image_ids = {result["image_id"] for result in results} if detected_only else None
    result = coco_ap(chosen_split(annotations, split, plot), results, image_ids=image_ids)
    if result.stray_annotations:
        note(f"{result.stray_annotations} annotations are left out, as {annotations} lacks their picture or class.")
    if result.unknown_categories:
        note(
            f"{sum(result.unknown_categories.values())} detections are left out, as {annotations} lacks their "
            f"category ids, such as {next(iter(result.unknown_categories))!r}. "
            "Check that both files number the classes alike: COCO's ids run to 90, with gaps."
        )
    if as_json:
        print_json({**result.stats, "per_class": result.per_class})
    else:
        print_table(["Metric", "%"], [(name, percent(value)) for name, value in result.stats.items()])
        if per_class:
            print_table(["Class", "AP %"], [(name, percent(ap)) for name, ap in result.per_class.items()])
    if plot:
        plot_pr_curves({"COCO, all classes": {f"IoU {iou:.2f}": pr for iou, pr in result.pr.items()}}, plot)
