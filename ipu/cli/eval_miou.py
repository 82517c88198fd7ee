"""ipu eval miou"""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np
from PIL import Image

from ipu.cli.arrays import read_array
from ipu.cli.eval_report import input_path, percent, plot_option
from ipu.cli.output import json_option, note, print_json, print_table, track
from ipu.errors import DataError, Error
from ipu.files import refuse_overwrite
from ipu.metrics import MeanIoU, plot_pr_curves

_SUFFIXES = (".png", ".tif", ".tiff", ".npy")  # none is lossy


@click.command("miou")
@click.argument("labels", type=input_path)
@click.argument("predictions", type=input_path)
@click.option("--num-classes", type=int, required=True, help="Class ids run from 0 to one less than this.")
@click.option("--ignore-label", type=int, help="Leave out pixels with this label, such as 255.")
@click.option("--label-suffix", default="", help="How labels' names end, such as _gtFine_labelTrainIds.")
@click.option("--prediction-suffix", default="", help="How predictions' names end, such as _leftImg8bit.")
@plot_option
@json_option
def command(
    labels: Path,
    predictions: Path,
    num_classes: int,
    ignore_label: int | None,
    label_suffix: str,
    prediction_suffix: str,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Mean IoU of PREDICTIONS against LABELS: two label maps, or two folders of them paired by name.

    A label map holds class ids, in a grey or palette PNG, a TIFF or an .npy file.
    """
    counts = MeanIoU(num_classes, ignore_label=ignore_label)
    if labels.is_dir() != predictions.is_dir():
        raise click.UsageError("LABELS and PREDICTIONS must be two files or two folders")
    pairs = [(labels, predictions)]
    if labels.is_dir():
        pairs = _pair(_find(labels, label_suffix), _find(predictions, prediction_suffix))
    if plot:
        refuse_overwrite(plot, (file for pair in pairs for file in pair))
    for label, prediction in track(pairs, "Counting", len(pairs)):
        maps = _read(prediction), _read(label)
        try:
            counts.update(*maps)
        except Error as error:
            raise DataError(f"{prediction} against {label}: {error}") from error
    _report(counts, as_json)
    if plot:
        # Class ids have no score to sweep, so each class is one point.
        points = {f"class {k}": pr for k, pr in enumerate(np.nan_to_num(counts.pr)) if counts.labelled[k]}
        plot_pr_curves({"Pixels of each class": points}, plot)


def _report(counts: MeanIoU, as_json: bool) -> None:
    if as_json:
        columns = {name: getattr(counts, name).tolist() for name in ("iou", "correct", "wrong")}
        print_json({"mean_iou": counts.mean, **columns})
    else:
        rows = [[k, *map(percent, row)] for k, row in enumerate(np.column_stack([counts.iou, counts.pr]))]
        print_table(["Class", "IoU %", "Precision %", "Recall %"], [*rows, ["mean", percent(counts.mean)]])


def _find(folder: Path, suffix: str) -> dict[str, Path]:
    """The label maps under `folder`, by their relative path without `suffix` and the extension."""
    files: dict[str, Path] = {}
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in _SUFFIXES and file.stem.endswith(suffix) and file.name[0] != ".":
            name = str(file.parent.relative_to(folder) / file.stem[: len(file.stem) - len(suffix)])
            if files.setdefault(name, file) != file:
                raise DataError(f"{files[name]} and {file} are label maps of the same name; keep one")
    if not files:
        raise DataError(f"{folder} holds no file named {', '.join(f'*{suffix}{end}' for end in _SUFFIXES)}")
    return files


def _pair(labels: dict[str, Path], predictions: dict[str, Path]) -> list[tuple[Path, Path]]:
    labels_by_name, predictions_by_name = (
        {Path(name).name: file for name, file in files.items()} for files in (labels, predictions)
    )
    # Where names alone tell files apart, the two folders need not be laid out alike.
    if (len(labels_by_name), len(predictions_by_name)) == (len(labels), len(predictions)):
        labels, predictions = labels_by_name, predictions_by_name
    strays = [file for name, file in predictions.items() if name not in labels]
    if strays:
        raise DataError(
            f"{len(strays)} predictions, such as {strays[0]}, have no label map of the same name. "
            "If the names end differently, give --label-suffix or --prediction-suffix."
        )
    if len(labels) > len(predictions):
        note(f"{len(labels) - len(predictions)} label maps have no prediction, so they are left out.")
    return [(labels[name], file) for name, file in predictions.items()]


def _read(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return read_array(path)
    try:
        with Image.open(path, formats=["PNG", "TIFF"]) as image:
            mode, pages, ids = image.mode, getattr(image, "n_frames", 1), np.asarray(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read as a PNG, TIFF or .npy label map: {error}") from error
    if pages > 1:
        raise DataError(f"{path} has {pages} pages; save a volume as .npy")
    if ids.ndim == 3 and mode in ("RGB", "RGBA") and (ids[..., :3] == ids[..., :1]).all():
        return ids[..., 0]
    if ids.ndim == 3:
        raise DataError(f"{path} holds {mode} colours, not class ids. Save it as a grey or palette PNG.")
    return ids
