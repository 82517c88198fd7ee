"""`ipu compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ipu import sdk
from ipu.cli.language_models import speeds, take_layout
from ipu.cli.model_options import input_files
from ipu.cli.output import json_option, note, print_json
from ipu.cli.owning import own_folder
from ipu.cli.plan import PLACING, compile_language_model, compile_model, compile_options, print_plan
from ipu.compiler.bundle import manifest
from ipu.compiler.bundle.storage import files_of, model_file
from ipu.files import refuse_overwrites
from ipu.ledger import Ledger


@click.command("compile")
@compile_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The bundle's folder.")
@click.option("--offline", is_flag=True, help="Also compile for hardware, without attaching to any. Needs the SDK.")
@json_option
def command(output: Path, offline: bool, as_json: bool, **settings: Any) -> None:
    """Turn MODEL into a bundle that PopART loads.

    MODEL is an ONNX file, a .pt2 file, FILE.py:FACTORY or a bundle. Without --ipus it gets the fewest that fit.
    A language model, as `ipu plan` takes it, becomes a bundle for `ipu generate`.
    """
    layout = take_layout(settings["model"], settings, [*PLACING, "output", "offline"])
    if offline:
        sdk.import_popart()  # fail now if there is none
    refuse_overwrites([output, output / model_file(0), *files_of(output)], input_files(settings))
    own_folder(output)
    ledger = Ledger(output, _released_engines(output))  # the manifest lists all but the engines
    generator = None if layout is None else compile_language_model(settings, layout, weights=True)
    bundle = generator.bundle if generator else compile_model(**settings)
    plan = (generator or bundle).plan
    if offline and plan.training:
        raise click.UsageError("A training engine depends on its optimizer, so --offline is only for inference.")
    programs = enumerate((*bundle.subgraphs.values(), *bundle.merged.values()))
    engines = {
        program: (output / model_file(index)).with_suffix(".popef")
        for index, program in programs
        if offline and program.is_compiled and program.model.outputs
    }
    for engine in engines.values():
        ledger.check(engine)
    (generator or bundle).save(output)
    ledger.start_again()
    ledger.remove_earlier()  # they are another model's
    if offline:
        from ipu.runtime.executable import export_offline

        version = "ipu21" if bundle.chip == "c600" else "ipu2"
        for program, engine in engines.items():
            note(f"Compiling the subgraph {', '.join(map(repr, program.signatures))} with Poplar, which takes minutes.")
            with ledger.writing(engine) as partial:
                export_offline(program, partial, plan.replicas, version)
    if as_json:
        print_json({"bundle": str(output), "subgraphs": list(bundle.subgraphs), "plan": plan.to_json()})
    else:
        print_plan(plan)
        if generator:
            click.echo(speeds(plan, generator.layout))
    note(f"Wrote {output}")


def _released_engines(folder: Path) -> list[Path]:
    """Beside a bundle of version 1, which has no ledger."""
    models = [path for path in files_of(folder) if path.suffix == ".onnx"]
    engines = [path.with_suffix(".popef") for path in models if path.with_suffix(".popef").is_file()]
    return engines if engines and manifest.read(folder)["version"] == 1 else []
