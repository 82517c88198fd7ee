"""ipu eval voc"""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli.eval_report import chosen_split, input_path, percent, plot_option
from ipu.cli.options import split_option
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.metrics import plot_pr_curves, voc_ap


@click.command("voc")
@click.argument("annotations", type=click.Path(path_type=Path))
@click.argument("detections", type=input_path)
@click.option("--iou", type=float, default=0.5, show_default=True, help="The IoU that a match must reach.")
@split_option
@plot_option
@json_option
def command(
    annotations: Path, detections: Path, iou: float, split: str | None, plot: Path | None, as_json: bool
) -> None:
    """Pascal VOC AP of DETECTIONS against ANNOTATIONS.

    ANNOTATIONS is a list such as ImageSets/Main/test.txt, a folder of XML files, or any other dataset.
    DETECTIONS is a folder of the development kit's result files, one for each class, or COCO results.
    """
    result = voc_ap(chosen_split(annotations, split, plot), detections, iou_threshold=iou)
    if result.left_out:
        note(f"Left out, as the annotations have no such class: {', '.join(result.left_out)}")
    curves = result.per_class.items()
    if as_json:
        per_class = {name: {"ap": c.ap, "ap11": c.ap11, "objects": c.objects} for name, c in curves}
        print_json({"ap": result.ap, "ap11": result.ap11, "per_class": per_class})
    else:
        rows = [[name, curve.objects, percent(curve.ap11), percent(curve.ap)] for name, curve in curves]
        mean = ["mean", "", percent(result.ap11), percent(result.ap)]
        print_table(["Class", "Objects", "11-point AP % (2007)", "Area AP % (2010 on)"], [*rows, mean])
    if plot:
        plot_pr_curves({f"VOC, IoU {iou:g}": {name: curve.pr for name, curve in curves if curve.objects}}, plot)
