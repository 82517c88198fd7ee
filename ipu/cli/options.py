"""Options that several commands share."""

from __future__ import annotations

import click


def _ipus(ctx: click.Context, param: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "auto":
        return value
    if not value.isdecimal() or int(value) < 1:
        raise click.BadParameter(f"{value!r} is neither a positive number nor 'auto'")
    return int(value)


device_option = click.option(
    "--device",
    type=click.Choice(["auto", "sim", "ipu", "ipu-model"]),
    default="auto",
    show_default=True,
    help="auto is the IPU when an SDK is enabled, and the simulator otherwise.",
)
ipus_option = click.option(
    "--ipus",
    metavar="N|auto",
    callback=_ipus,
    help="IPUs to split each replica over; auto is the fewest that fit.",
)
replicas_option = click.option(
    "--replicas", type=click.IntRange(min=1), default=1, help="Copies of the model, over all instances."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["float32", "float16"]),
    default="float32",
    show_default=True,
    help="float16 halves the weights, and leaves in float32 what it would spoil.",
)
decoder_precision_option = click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    help="int8 is for a language model or Whisper: 8-bit weights in float16 arithmetic. [default: float32]",
)
tensor_parallel_option = click.option(
    "--tensor-parallel", type=click.IntRange(min=1), metavar="N", help="Split each layer over N replicas."
)
split_option = click.option("--split", metavar="NAME", help="The dataset's split, such as val, if it has several.")
