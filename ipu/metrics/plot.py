"""Drawing precision-recall curves."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from ipu.errors import Error
from ipu.files import PathLike, atomic_path

FORMATS = ("png", "svg", "pdf")
_LEGEND_ENTRIES = 30  # past this, a legend would outgrow its panel
_STYLES = (("-", "o"), ("--", "s"), (":", "^"))


def plot_format(path: PathLike) -> str:
    kind = Path(path).suffix[1:].lower()
    if kind not in FORMATS:
        raise Error(f"Cannot draw to {path}: its name must end in .png, .svg or .pdf")
    return kind


def plot_pr_curves(panels: Mapping[str, Mapping[str, np.ndarray]], path: PathLike, *, columns: int = 3) -> None:
    """Draw {panel title: {curve name: [N, 2] (precision, recall)}} to a .png, .svg or .pdf file."""
    from matplotlib.figure import Figure

    kind = plot_format(path)
    panels = panels or {"No ground truth": {}}
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 4.5 * rows), layout="constrained")
    for number, (title, curves) in enumerate(panels.items(), start=1):
        _draw(figure.add_subplot(rows, columns, number), title, curves)
    with atomic_path(path) as partial:
        figure.savefig(partial, format=kind)


def _draw(axes: Any, title: str, curves: Mapping[str, np.ndarray]) -> None:
    for number, curve in enumerate(curves.values()):
        precision, recall = np.reshape(curve, (-1, 2)).T
        line, marker = _STYLES[number // 10 % len(_STYLES)]  # there are ten colours
        axes.plot(recall, precision, line, marker=marker if len(recall) == 1 else None, label="curve")
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    if 0 < len(curves) <= _LEGEND_ENTRIES:
        legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, labelspacing=0.2, frameon=False)
        # Set afterwards, as matplotlib hides a name that starts with _ and reads $...$ as a formula.
        for text, name in zip(legend.get_texts(), curves):
            text.set(text=name, parse_math=False)
