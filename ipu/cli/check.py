"""`ipu check`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import click

from ipu import custom_ops
from ipu.cli import model_options, options
from ipu.cli.output import json_option, print_json, print_table
from ipu.cli.plan_options import Chosen, plan_options
from ipu.compiler.check import Findings, check
from ipu.compiler.planning import report

_MOST_BOUNDS = 12


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _to_json(found: Findings) -> dict[str, Any]:
    tensors = {
        role: {name: {"dtype": info.dtype.name, "shape": info.shape} for name, info in infos.items()}
        for role, infos in (("inputs", found.inputs), ("outputs", found.outputs))
    }
    return {
        "ok": found.ok,
        "problems": [
            {key: getattr(x, key) for key in ("subject", "reason", "remedy", "places")} for x in found.problems
        ],
        "warnings": found.warnings,
        "unchecked_nodes": found.unchecked,
        **tensors,
        "bounds": found.bounds,
        "plan": found.plan and found.plan.to_json(),
    }


def _print(model: Path, found: Findings) -> None:
    for warning in found.warnings:
        click.echo(f"Warning: {warning}\n")
    if found.ok and found.plan:
        groups = (("input", found.inputs), ("output", found.outputs))
        print_table(["", "name", "on the IPU"], [[role, *item] for role, infos in groups for item in infos.items()])
        if found.bounds:
            rows = [[site, f"{room:,}"] for site, room in found.bounds.items()]
            print_table(
                ["node", "room for"], rows[:_MOST_BOUNDS], "\nLengths that depend on the data, costliest first:"
            )
        if found.plan.float32:
            click.echo(f"\n{report.float32_nodes(found.plan)}")
        click.echo(f"\n{model} has no problems.\n{report.summary(found.plan)}")
        return
    for problem in found.problems:
        click.echo(f"{problem}\n")
    click.echo(f"{model} has {_counted(len(found.problems), 'problem')}.")
    if found.unchecked:
        click.echo(f"With shapes left unknown, {_counted(found.unchecked, 'later node')} could be checked by op alone.")


@click.command("check")
@model_options.model_argument
@model_options.shape_option
@options.ipus_option
@model_options.chip_option
@options.precision_option
@model_options.keep_option
@model_options.calibrate_option
@model_options.tolerance_option
@model_options.layers_option
@plan_options
@model_options.ops_option
@json_option
def command(
    model: Path, ops: Sequence[Path], ipus: int | str | None, as_json: bool, chosen: Chosen, **settings: Any
) -> None:
    """List everything that keeps MODEL off an IPU. If there is anything, the status is 1.

    MODEL is an ONNX file, a .pt2 file, or FILE.py:FACTORY for a function that returns a torch module or
    (module, example inputs).
    """
    for folder in ops:
        custom_ops.load(folder)
    found = check(model, ipus=ipus or "auto", **chosen.arguments(), **settings)
    if as_json:
        print_json(_to_json(found))
    else:
        _print(model, found)
    if not found.ok:
        raise SystemExit(1)
