"""What `ipu plan`, `ipu compile` and `ipu tune` do when MODEL is a language model."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Collection, Mapping, MutableMapping

import click

from ipu.cli import options
from ipu.cli.model_options import is_hub_name
from ipu.cli.output import print_table
from ipu.compiler import Plan
from ipu.compiler.bundle import manifest
from ipu.compiler.planning.report import duration
from ipu.sdk import TILES

if TYPE_CHECKING:
    from ipu.jobs.generation.tuning import Choice
    from ipu.models.transformer.generation import Layout

_OWN = ("max_length", "batch", "chunk", "tensor_parallel")


def language_options(function: Callable[..., None]) -> Callable[..., None]:
    count = click.IntRange(min=1)
    own = [
        click.option("--max-length", type=count, help="For a language model: the tokens of a prompt and its answer."),
        click.option("--batch", type=count, help="For a language model: how many texts it works on at once."),
        click.option("--chunk", type=count, help="For a language model: the tokens of a prompt that go in at a time."),
        options.tensor_parallel_option,
    ]
    for option in reversed(own):
        function = option(function)
    return function


def is_language_model(model: Path) -> bool:
    """By its files alone, so that an unknown architecture is refused as one. Other jobs' bundles are just bundles."""
    if manifest.is_bundle(model):
        return any((model / name).exists() for name in ("generator.json", "transcriber.json"))
    return (model / "config.json").exists() or (model.is_file() and model.suffix == ".json") or is_hub_name(model)


def _refuse_flags(refused: Callable[[str], bool], problem: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source == click.core.ParameterSource.COMMANDLINE and refused(option.name or ""):
            raise click.UsageError(f"{option.opts[0]} {problem}")


def take_layout(model: Path, settings: MutableMapping[str, Any], also: Collection[str]) -> dict[str, Any] | None:
    """Take this module's options out of a command's, and return them if they apply.

    Args:
        also: the command's other options that a language model takes.
    """
    layout = {name: settings.pop(name) for name in _OWN}
    if is_language_model(model):
        allowed = {"model", "precision", "chip", "as_json", *_OWN, *also}
        _refuse_flags(lambda name: name not in allowed, "does not apply to a language model.")
        return {**layout, "precision": settings["precision"]}
    problem = "is for a language model: a name on the hub, a folder of its files, or its config.json."
    _refuse_flags(lambda name: name in _OWN or (name == "precision" and settings[name] == "int8"), problem)
    return None


def speeds(plan: Plan, layout: Layout) -> str:
    if "encode" in plan.entry_seconds:
        window, step = (duration(plan.entry_seconds[name]) for name in ("encode", "decode"))
        return f"With a batch of {layout.batch}, in {layout.precision}: {window} for a window, and {step} for a token."
    token, chunk = plan.entry_seconds["decode"], plan.entry_seconds["prefill"]
    return (
        f"With a batch of {layout.batch} and {layout.max_length:,} tokens for each, in {layout.precision}: "
        f"{duration(token)} for a token, {layout.batch / token:,.0f} tokens a second, and "
        f"{layout.chunk / chunk:,.0f} of a prompt."
    )


def figures(choice: Choice) -> dict[str, Any]:
    low, high = (max(ipu.tile_range[side] for ipu in choice.plan.ipus) for side in (0, 1))
    return {
        **choice.layout._asdict(),
        **{name: getattr(choice, name) for name in ("ipus", "copies", "tokens_per_second", "token_seconds")},
        "verdict": choice.plan.verdict,
        "fullest": [nbytes * TILES / choice.plan.capacity for nbytes in (low, high)],
    }


def flags(choice: Choice) -> list[str]:
    """Those that `ipu generate`, `ipu plan` and `ipu compile` share."""
    pairs = {**choice.layout._asdict(), "ipus": choice.ipus}.items()
    return [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", str(value))]


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "verdict": row["verdict"],
        "tokens/s": f"{row['tokens_per_second']:,.0f}",
        "a token": duration(row["token_seconds"]),
        "fullest tile": " to ".join(f"{share:.0%}" for share in row["fullest"]),
        "batch": row["batch"],
        "tensor parallel x IPUs": f"{row['tensor_parallel']} x {row['ipus']}",
        "copies": row["copies"],
    }


def print_choices(choices: list[Choice]) -> None:
    rows = [_cells(figures(choice)) for choice in choices]
    print_table(list(rows[0]), [list(row.values()) for row in rows], "The best configurations, by estimate:")


def recipe(model: Path, choice: Choice) -> str:
    command = shlex.join(["ipu", "compile", str(model), *flags(choice), "--chip", choice.plan.chip.lower()])
    more = f"\nThe pod holds {choice.copies} copies, each a process with requests of its own." * (choice.copies > 1)
    return f"As flags:\n{command} -o bundle{more}"
