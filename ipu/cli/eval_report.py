"""What the `ipu eval` commands share."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, Callable

import click

from ipu.cli.output import note
from ipu.cli.owning import own_file
from ipu.data.datasets import is_coco, open_dataset
from ipu.data.folders import FolderDataset
from ipu.data.samples import Dataset
from ipu.files import refuse_overwrite
from ipu.metrics.plot import plot_format

input_path = click.Path(exists=True, path_type=Path)
input_file = click.Path(exists=True, dir_okay=False, path_type=Path)
input_folder = click.Path(exists=True, file_okay=False, path_type=Path)


def plot_option(command: Callable[..., None]) -> Callable[..., None]:
    """--plot, whose file the command owns from its start."""

    @functools.wraps(command)
    def owning(*, plot: Path | None, **arguments: Any) -> None:
        if plot is not None:
            plot_format(plot)
            own_file(plot)
        command(plot=plot, **arguments)

    return click.option(
        "--plot",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Draw precision against recall to this .png, .svg or .pdf file.",
    )(owning)


def chosen_split(annotations: Path, split: str | None, plot: Path | None) -> Path | Dataset:
    """What to score against. A dataset with several splits says which one it opened."""
    if not split and is_coco(annotations):  # a metric takes files that a Dataset refuses
        return annotations
    dataset = open_dataset(annotations, split=split)
    if plot and plot.exists() and isinstance(dataset, FolderDataset):
        refuse_overwrite(plot, dataset._locator.known.values())
    if dataset._split and not split:
        note(f"Using the split {dataset._split} of {annotations}. --split chooses another.")
    return dataset


def percent(fraction: float) -> str:
    return "NaN" if math.isnan(fraction) else f"{100 * fraction:.2f}"
