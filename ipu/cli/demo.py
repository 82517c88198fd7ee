"""`ipu demo`."""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli import detect
from ipu.errors import import_extra

# These ship inside scikit-image, so only the model is downloaded.
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png")


@click.command("demo", context_settings={"ignore_unknown_options": True})
@click.option("--out", default="detections", show_default=True, help="The folder for results.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def command(out: str, options: tuple[str, ...]) -> None:
    """Detect objects in four of scikit-image's photographs. Takes the OPTIONS of `ipu detect`."""
    folder = Path(import_extra("skimage", "demo").__path__[0], "data")
    arguments = [*(str(folder / name) for name in _PHOTOGRAPHS), "--out", out, *options]
    with detect.command.make_context("ipu demo", arguments) as context:
        detect.command.invoke(context)
