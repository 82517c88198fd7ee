"""Options that say how a model is to run: its training, its replicas and its memory settings."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any, Callable, NamedTuple

import click

from ipu.compiler import Settings, Training
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.training import OPTIMIZERS


def _proportions(ctx: click.Context, param: click.Parameter, value: str | None) -> list[float] | str | None:
    if value == "auto":
        return value
    try:
        return None if value is None else [float(part) for part in re.split(r"[\s,]+", value.strip(" []()"))]
    except ValueError:
        raise click.BadParameter(f"{value!r} is not auto, or of the form 0.3 or 0.15,0.25,0.25,0.25") from None


train_option = click.option(
    "--train",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    is_flag=False,
    flag_value="adam",
    help="Plan for training with this optimizer. [default with no name: adam]",
)
loss_option = click.option(
    "--loss", metavar="OUTPUT", help="The output to train on. [default: the one that is a scalar]"
)
partials_option = click.option(
    "--partials",
    type=click.Choice(["float32", "float16"]),
    help="The type of float16 products' partial sums. float16 saves memory and time, and costs accuracy.",
)
_OPTIONS = [
    click.option("--replicas", type=click.IntRange(min=1), help="Copies of the model to plan for. [default: 1]"),
    click.option(
        "--memory-proportion",
        metavar="0.15,0.25,...",
        callback=_proportions,
        help="The share of a tile for a product's temporaries, one for each IPU, or auto: the highest that fits.",
    ),
    partials_option,
    train_option,
    loss_option,
    click.option(
        "--accumulation", type=click.IntRange(min=1), help="Micro-batches of each replica in a training step."
    ),
    click.option("--recompute", is_flag=True, help="Compute activations again for the backward pass."),
    click.option("--offload", is_flag=True, help="Keep the optimizer's state off the chip."),
    click.option("--shard", is_flag=True, help="Divide the optimizer's state among the replicas."),
]


def training_of(train: str | None, loss: str | None, **others: Any) -> Training | None:
    """`others` are more options that only training has."""
    for name in (name for name, value in {"loss": loss, **others}.items() if value and not train):
        raise click.UsageError(f"--{name.replace('_', '-')} is for training, so give --train too.")
    return Training(loss or "", OPTIMIZERS[train.lower()]) if train else None


class Chosen(NamedTuple):
    """What was said on the command line."""

    train: str | None
    loss: str | None
    accumulation: int | None
    recompute: bool
    offload: bool
    shard: bool
    memory_proportion: list[float] | str | None
    partials: str | None
    replicas: int | None

    def arguments(self, own: Target | None = None) -> dict[str, Any]:
        """For `compile`. They change a bundle's `own`, but --train starts its training and its settings afresh."""
        if own and self.train and not own.training:
            raise click.UsageError("The bundle was not compiled for training. Give --train the model itself.")
        said = {name: value for name, value in self._asdict().items() if value}
        training, settings = own and own.training, own.settings if own and not self.train else Settings()
        if self.train or not training:
            needing = {name: said.get(name) for name in ("accumulation", "recompute", "offload", "shard")}
            fresh = training_of(self.train, self.loss, **needing)
            training = replace(fresh, loss=training.loss, frozen=training.frozen) if fresh and training else fresh
        if training and self.accumulation:
            training = replace(training, accumulation=self.accumulation, accumulate=self.accumulation > 1)
        if training and self.recompute:
            training = replace(training, recompute=True)
        changes = {name: said[name] for name in ("memory_proportion", "partials", "offload", "shard") if name in said}
        if self.memory_proportion == "auto":
            changes["memory_proportion"] = None
        return {
            "training": training,
            "settings": replace(settings, **changes) if changes or self.train else None,
            "replicas": self.replicas or (own.replicas if own else 1),
        }


def plan_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them together, as `chosen`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        chosen = Chosen(*map(given.pop, Chosen._fields))
        command(chosen=chosen, **given)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    return gathered
