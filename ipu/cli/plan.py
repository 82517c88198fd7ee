"""`ipu plan`, and the options and steps that `ipu compile` shares with it."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import click

from ipu import compiler, custom_ops
from ipu.cli import model_options, options
from ipu.cli.language_models import language_options, speeds, take_layout
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.cli.owning import own_file
from ipu.cli.plan_options import Chosen, plan_options
from ipu.compiler.importer.model import bounds_of
from ipu.compiler.importer.sources import lower_source
from ipu.compiler.losses import with_loss
from ipu.compiler.planning import report
from ipu.compiler.planning.chips import find_chip
from ipu.compiler.planning.plan import OverflowEstimate

PLACING = ("ipus", "layers_per_ipu", "memory_proportion", "partials")  # the options that place a language model


def compile_options(function: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `compile_model`."""
    shared: list[Any] = [
        model_options.model_argument,
        model_options.shape_option,
        options.ipus_option,
        model_options.layers_option,
        model_options.chip_option,
        options.decoder_precision_option,
        language_options,
        model_options.keep_option,
        model_options.calibrate_option,
        model_options.tolerance_option,
        plan_options,
        model_options.ops_option,
        model_options.trust_option,
    ]
    for option in reversed(shared):
        function = option(function)
    return function


picture_option = click.option(
    "--picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw memory and the pipeline's timeline to a .png, .svg or .pdf file.",
)


@contextmanager
def noting_warnings(hidden: Any = ()) -> Iterator[None]:
    """Each is printed once, without a line of source, unless it is of a `hidden` kind."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for category in hidden:
            warnings.simplefilter("ignore", category)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                for line in f"Warning: {message}".split("\n"):
                    note(line)


def compile_model(
    model: Path, ops: Sequence[Path], trust_ops: bool, chosen: Chosen, *, hidden: Any = (), **settings: Any
) -> compiler.Bundle:
    """Compile a model, or a bundle again. With no split given, the model gets the fewest IPUs that fit.

    `hidden` are kinds of warning that the caller has more to say about.
    """
    for folder in ops:
        custom_ops.load(folder)
    settings["precision"] = settings["precision"] or "float32"
    if settings["ipus"] is None and (settings["layers_per_ipu"] or not model.is_dir()):
        settings["ipus"] = "auto"
    with noting_warnings(hidden):
        source: Any = compiler.load(model, trust_ops=trust_ops) if model.is_dir() else model
        settings.update(chosen.arguments(source.subgraph(source.main).target if model.is_dir() else None))
        if settings["training"] and not model.is_dir():  # --loss names an output, where `compile` takes a tensor
            shapes, constants, *limits = (settings.pop(name) for name in ("shapes", "constants", "bounded", "bounds"))
            given: Any = {"check": settings["check"], "trains": True, "bounds": bounds_of(*limits)}
            source = lower_source(source, None, shapes, constants, **given).require()
            settings["training"] = with_loss(source, settings["training"])
        bundle = compiler.compile(source, **settings)
    used = len(bundle.plan.ipus)
    if isinstance(settings["ipus"], int) and used < settings["ipus"]:
        note(
            f"The model uses {used} of the {settings['ipus']} IPUs: its stages are set by hand, or it has no more cuts."
        )
    chip, total = find_chip(bundle.chip), used * bundle.plan.replicas * bundle.plan.tensor_parallel
    if total > chip.largest_pod:
        note(f"The replicas take {total:,} IPUs, and a {chip.name} system has at most {chip.largest_pod}.")
    return bundle


def compile_language_model(settings: dict[str, Any], layout: dict[str, Any], *, weights: bool, hidden: Any = ()) -> Any:
    """As `compile_model`, to a generator's or a transcriber's Program. Without `weights`, none are read."""
    from ipu.jobs.generation import compile_generator
    from ipu.jobs.transcription.program import compile_transcriber, is_speech_model

    placing = {name: settings[name] for name in ("chip", "layers_per_ipu")}
    placing.update(ipus=settings["ipus"] or "auto", settings=settings["chosen"].arguments()["settings"])
    if is_speech_model(settings["model"]):
        if any([layout.pop("max_length"), layout.pop("chunk")]):
            raise click.UsageError("--max-length and --chunk do not apply to Whisper, whose lengths are fixed.")
        with noting_warnings(hidden):
            return compile_transcriber(settings["model"], weights=weights, **layout, **placing)
    with noting_warnings(hidden):
        return compile_generator(settings["model"], weights=weights, **layout, **placing)


def print_plan(plan: compiler.Plan) -> None:
    if plan.stages:
        print_table(*report.stage_table(plan))
        click.echo()
        print_table(*report.memory_table(plan))
        click.echo(f"\n{report.fullest_tile(plan)}\n")
    if plan.float32:
        click.echo(f"{report.float32_nodes(plan)}\n")
    click.echo(report.summary(plan))


@click.command("plan")
@compile_options
@model_options.subgraph_option
@picture_option
@json_option
def command(subgraph: str | None, picture: Path | None, as_json: bool, **settings: Any) -> None:
    """Split MODEL, a bundle or what `ipu check` takes, over IPUs, and estimate its memory and speed.

    MODEL may also be a language model: a name on the hub, a folder or a config.json. No weights are read.

    Without --ipus it gets the fewest that fit. If it overflows, the nearest split is shown and the status is 1.
    """

    def show(plan: compiler.Plan) -> None:
        if picture:
            report.draw(plan, picture)
        if as_json:
            print_json(plan.to_json())
        else:
            print_plan(plan)

    layout = take_layout(settings["model"], settings, [*PLACING, "picture"])
    if picture:
        own_file(picture, model_options.input_files(settings))
    try:
        if layout is None:
            bundle = compile_model(**settings, hidden=[OverflowEstimate])
            program: Any = bundle.subgraph(subgraph or bundle.main)
        else:
            program = compile_language_model(settings, layout, weights=False, hidden=[OverflowEstimate])
    except compiler.PlanError as error:
        if error.plan:
            show(error.plan)
        raise
    show(program.plan)
    if not program.plan.fits:
        raise compiler.PlanError("The model is estimated to overflow.", advice=lambda: program.advice(program.plan))
    if layout is not None and not as_json:
        click.echo(speeds(program.plan, program.layout))
    if program.plan.verdict == "tight":
        note(program.advice(program.plan))
