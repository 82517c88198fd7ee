"""`ipu tune`."""

from __future__ import annotations

import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Sequence

import click

from ipu import compiler, custom_ops
from ipu.cli import language_models, model_options, plan_options
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.cli.owning import own_file, own_folder
from ipu.cli.plan import noting_warnings, picture_option, print_plan
from ipu.compiler.bundle.storage import files_of, model_file
from ipu.compiler.planning import report
from ipu.compiler.tuning import Candidate, Tuned, recipes
from ipu.compiler.tuning.tuner import GLOBAL_BATCH
from ipu.files import refuse_overwrites
from ipu.ledger import Ledger

_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "": 1e-3}


def _seconds(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(s|ms|us|µs|)", value.strip().lower())
    if not match or not float(match[1]):
        raise click.BadParameter(f"{value!r} is not a time such as 5ms, 800us or 0.2s")
    return float(match[1]) * _UNITS[match[2]]


def _cells(candidate: Candidate, trains: bool) -> dict[str, Any]:
    settings, (low, _, high) = candidate.settings, candidate.fullest
    state = " and ".join(["sharded"] * settings.shard + ["off chip"] * settings.offload) or "on chip"
    shares = settings.listed or settings.proportions(0)
    return {
        "verdict": candidate.verdict,
        "samples/s": f"{candidate.samples_per_second:,.0f}",
        "step" if trains else "latency": report.duration(candidate.latency),
        "fullest tile": f"{low:.0%} to {high:.0%}",
        "micro-batch": candidate.micro_batch,
        "IPUs x replicas": f"{candidate.ipus} x {candidate.replicas}",
        "precision": candidate.precision + ", half partials" * (settings.partials == "float16"),
        "proportion": " to ".join(map(str, sorted({min(shares), max(shares)}))),
        **(
            {
                "accumulation": candidate.accumulation,
                "recompute": "yes" if candidate.recompute else "no",
                "state": state,
            }
            if trains
            else {}
        ),
    }


def _print(tuned: Tuned, command: str) -> None:
    best, plan = tuned.best, tuned.plan
    rows = [_cells(each, plan.training) for each in tuned.candidates]
    print_table(list(rows[0]), [list(row.values()) for row in rows], "The best configurations, by estimate:")
    click.echo("\nThe first of them:")
    print_plan(replace(plan, float32={}))
    if best.precision == "float16":
        click.echo(
            "`ipu verify --precision float16` checks its accuracy"
            + ", but not that of half partials" * (best.settings.partials == "float16")
            + "."
        )
    click.echo(f"\nAs flags:\n{command}\n\nFor PopTorch:\n{recipes.poptorch(tuned)}")
    if config := recipes.optimum(tuned):
        arguments = "".join(f"    {key}={value!r},\n" for key, value in config.items())
        click.echo(f"\nFor optimum-graphcore, with a batch size of {best.micro_batch} for each device:")
        click.echo(f"IPUConfig(\n{arguments})")


def _own_flags(loss: str | None, options: dict[str, Any], ops: Sequence[Path], is_half: bool) -> list[str]:
    """Those of this command that the winner needs too."""
    pairs = [("--loss", loss)] * bool(loss) + [("--ops", folder) for folder in ops]
    pairs += [("--constant", f"{name}={value!r}") for name, value in (options["constants"] or {}).items()]
    pairs += [("--keep-float32", name) for name in options["keep_float32"] if is_half]
    pairs += [("--bound", f"{name}={items}") for name, items in (options["bounds"] or {}).items()]
    return [str(word) for pair in pairs for word in pair] + ["--bounded"] * options["bounded"]


def _save(compiled: Any, output: Path) -> None:
    compiled.save(output)
    ledger = Ledger(output)
    ledger.start_again()
    ledger.remove_earlier()  # engines of another model


def _tune_language_model(
    model: Path,
    layout: dict[str, Any],
    options: dict[str, Any],
    output: Path | None,
    picture: Path | None,
    as_json: bool,
) -> None:
    from ipu.jobs.generation import compile_generator
    from ipu.jobs.generation.tuning import tune_generator

    with noting_warnings():
        choices = tune_generator(model, **layout, **{name: options[name] for name in ("pod", "max_latency", "chip")})
        best = choices[0]
        if output:
            _save(compile_generator(model, **best.layout._asdict(), ipus=best.ipus, chip=options["chip"]), output)
    if picture:
        report.draw(best.plan, picture)
    if as_json:
        found = {"candidates": list(map(language_models.figures, choices)), "plan": best.plan.to_json()}
        print_json({**found, "flags": language_models.flags(best), "bundle": output and str(output)})
    else:
        language_models.print_choices(choices)
        click.echo("\nThe first of them:")
        print_plan(best.plan)
        click.echo(f"{language_models.speeds(best.plan, best.layout)}\n\n{language_models.recipe(model, best)}")
    if output:
        note(f"Wrote {output}")


@click.command("tune")
@model_options.model_argument
@click.option("--pod", type=click.IntRange(min=1), required=True, metavar="N", help="The number of IPUs.")
@model_options.shape_option
@model_options.chip_option
@plan_options.train_option
@plan_options.loss_option
@click.option(
    "--max-latency",
    metavar="TIME",
    callback=_seconds,
    help="Such as 5ms or 0.2s; a bare number is in ms. In training, of a step; for a language model, of a token.",
)
@click.option(
    "--global-batch", type=click.IntRange(min=1), help=f"The most samples in a training step. [default: {GLOBAL_BATCH}]"
)
@click.option("--micro-batch", type=click.IntRange(min=1), help="Try only this one.")
@click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    help="Try only this one. A language model has float16 unless told, and may have int8.",
)
@language_models.language_options
@plan_options.partials_option
@model_options.keep_option
@model_options.ops_option
@model_options.trust_option
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write the winner to this folder, as a bundle.")
@picture_option
@json_option
def command(
    model: Path,
    train: str | None,
    loss: str | None,
    global_batch: int | None,
    ops: Sequence[Path],
    trust_ops: bool,
    output: Path | None,
    picture: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the micro-batch, split, replicas and memory settings with which MODEL is fastest on a pod.

    MODEL is what `ipu plan` takes. The first axis of its inputs is the micro-batch. For a language model it finds
    the batch, the tensor parallelism and the IPUs that give the most tokens a second.

    Otherwise it tries micro-batches of each power of two up to 1,024 and three around the best, while each stream stays
    under 128 MiB. It tries each power of two of IPUs, with as many replicas as fill the pod, and five memory
    proportions for each IPU. It cuts between layers if those take most of the time, and else anywhere. The accumulation
    is the least power of two within 1% of the speed at --global-batch.
    """
    layout = language_models.take_layout(model, options, ["pod", "max_latency", "output", "picture"])
    training = plan_options.training_of(train, loss, global_batch=global_batch)
    inputs = model_options.input_files({"model": model, "ops": ops, "calibration": None})
    if picture:
        report.picture_format(picture)
        own_file(picture, inputs)
    if output:
        refuse_overwrites([output, output / model_file(0), *files_of(output)], inputs)
        own_folder(output)
    if layout is not None:
        _tune_language_model(model, layout, options, output, picture, as_json)
        return
    for folder in ops:
        custom_ops.load(folder)
    source = compiler.load(model, trust_ops=trust_ops) if model.is_dir() else model
    with noting_warnings():
        tuned = compiler.tune(source, training=training, global_batch=global_batch or GLOBAL_BATCH, **options)
        bundle = tuned.bundle if output else None
    words = [
        *recipes.flags(tuned, with_shapes=not model.is_dir()),
        *_own_flags(loss, options, ops, tuned.best.precision == "float16"),
    ]
    if picture:
        report.draw(tuned.plan, picture)
    if output and bundle:
        _save(bundle, output)
    if as_json:
        recipe = {"flags": words, "poptorch": recipes.poptorch(tuned), "optimum": recipes.optimum(tuned)}
        found = {"candidates": list(map(asdict, tuned.candidates)), "plan": tuned.plan.to_json()}
        print_json({**found, **recipe, "bundle": output and str(output)})
    else:
        _print(tuned, shlex.join(["ipu", "compile", str(model), *words, "-o", "bundle"]))
    if output:
        note(f"Wrote {output}")
