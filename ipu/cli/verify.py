"""`ipu verify`."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any, Sequence

import click

from ipu import custom_ops
from ipu.cli import model_options, options
from ipu.cli.arrays import read_arrays
from ipu.cli.output import json_option, print_json, print_table
from ipu.runtime.verify import Comparison, verify


def _describe(first: Comparison, keep: Sequence[str]) -> str:
    tensor = f"{first.tensor!r}" + (f", from the {first.op} node {first.node!r}" if first.node else "")
    if first.overflow is not None:
        finding = f"The first tensor to overflow float16 is {tensor}: it reaches {first.overflow:.6g}."
    elif keep:
        finding = f"The outputs diverge because float16 rounds {tensor}."
    elif math.isinf(first.difference):
        finding = f"The first tensor to diverge is {tensor}: it is NaN, infinite or missing on one side only."
    else:
        finding = f"The first tensor to diverge is {tensor}: it is off by {first.difference:.3g}."
    if not keep:
        return finding
    options = " ".join(
        f"--keep-float32 {repr(node) if shlex.quote(node) == node else shlex.quote(node)}" for node in keep
    )
    return f"{finding}\nTry {options}\nOr let --calibrate choose the nodes, from real input."


@click.command("verify")
@model_options.model_argument
@model_options.shape_option
@click.option(
    "--input",
    "source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An .npz file with one micro-batch. Inputs that it lacks are random.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For the random inputs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The error allowed, as a share of a tensor's largest value. [default: 1e-3; 2e-2 with float16]",
)
@options.precision_option
@model_options.keep_option
@model_options.calibrate_option
@options.ipus_option
@options.device_option
@model_options.ops_option
@json_option
def command(model: Path, source: Path | None, ops: Sequence[Path], as_json: bool, **settings: Any) -> None:
    """Run MODEL as it is and as compiled, and compare them.

    MODEL is an ONNX file, a .pt2 file or FILE.py:FACTORY.
    If they differ or float16 overflows, the node that causes it is named, and the status is 1.

    Random floats are standard normal, random indices stay within the tables that they pick from, and an input with
    "mask" in its name is all ones. Integer outputs must be equal.
    """
    for folder in ops:
        custom_ops.load(folder)
    result = verify(model, read_arrays(source) if source else None, **settings)
    if as_json:
        outputs, first = [output._asdict() for output in result.outputs], result.first and result.first._asdict()
        print_json({"ok": result.ok, **vars(result), "outputs": outputs, "first": first})
    else:
        rows = [[output.tensor, f"{output.difference:.3g}", f"{output.error:.3g}"] for output in result.outputs]
        print_table(["output", "largest difference", "as a share of the largest value"], rows)
        matching = f"Every output matches to {result.tolerance:g}. The reference is {result.reference}."
        click.echo("\n" + (_describe(result.first, result.keep_float32) if result.first else matching))
    if not result.ok:
        raise SystemExit(1)
