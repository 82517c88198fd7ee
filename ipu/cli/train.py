"""`ipu train`."""

from __future__ import annotations

from pathlib import Path

import click

from ipu import instances
from ipu.cli.options import device_option, ipus_option, replicas_option
from ipu.cli.output import json_option, note, print_json, print_table, track
from ipu.jobs.training.config import read_config


@click.command("train")
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the model, the checkpoint and the logs go.  [default: runs/<CONFIG's name>]",
)
@ipus_option
@replicas_option
@device_option
@json_option
def command(config: Path, out: Path | None, ipus: int | str | None, replicas: int, device: str, as_json: bool) -> None:
    """Train a Faster R-CNN as the TOML file CONFIG says. Run it again to resume.

    examples/train_shapes.toml needs no dataset; examples/train_coco.toml is the one to copy for your own.
    """
    settings, folder = read_config(config), out or Path("runs", config.stem)
    # These are slow to import, so the config is checked first.
    from ipu.jobs.training.run import Run
    from ipu.weights.hub import WEIGHTS_FILE

    leads = instances.current().index == 0
    with Run(settings, folder, note, device=device, ipus=ipus, replicas=replicas) as run:
        steps = run.steps()
        for _ in track(steps, "Training", max(settings.training.steps - run.step, 0)) if leads else steps:
            pass
    if leads and as_json:
        print_json({"model": str(folder / WEIGHTS_FILE), "steps": run.step, **run.ap})
    elif leads:
        figures = {name.upper(): f"{run.ap[name]:.3f}" for name in ("ap", "ap50", "ap75") if run.ap}
        print_table(["Model", "Steps", *figures], [[folder / WEIGHTS_FILE, run.step, *figures.values()]])
