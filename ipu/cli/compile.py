"""`ipu compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ipu import sdk
from ipu.cli.model_options import input_files
from ipu.cli.output import json_option, note, print_json
from ipu.cli.owning import own_folder
from ipu.cli.plan import compile_model, compile_options, print_plan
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
    """
    if offline:
        sdk.import_popart()  # fail now if there is none
    refuse_overwrites([output, output / model_file(0), *files_of(output)], input_files(settings))
    own_folder(output)
    ledger = Ledger(output, _released_engines(output))  # the manifest lists all but the engines
    bundle = compile_model(**settings)
    if offline and bundle.plan.training:
        raise click.UsageError("A training engine depends on its optimizer, so --offline is only for inference.")
    engines = {
        name: (output / model_file(index)).with_suffix(".popef")
        for index, (name, subgraph) in enumerate(bundle.subgraphs.items())
        if offline and subgraph.model.outputs
    }
    for engine in engines.values():
        ledger.check(engine)
    bundle.save(output)
    ledger.start_again()
    ledger.remove_earlier()  # they are another model's
    if offline:
        from ipu.runtime.executable import export_offline

        version = "ipu21" if bundle.chip == "c600" else "ipu2"
        for name, engine in engines.items():
            note(f"Compiling the subgraph {name!r} with Poplar, which takes minutes.")
            with ledger.writing(engine) as partial:
                export_offline(bundle.subgraph(name), partial, bundle.plan.replicas, version)
    if as_json:
        print_json({"bundle": str(output), "subgraphs": list(bundle.subgraphs), "plan": bundle.plan.to_json()})
    else:
        print_plan(bundle.plan)
    note(f"Wrote {output}")


def _released_engines(folder: Path) -> list[Path]:
    """Beside a bundle of version 1, which has no ledger."""
    models = [path for path in files_of(folder) if path.suffix == ".onnx"]
    engines = [path.with_suffix(".popef") for path in models if path.with_suffix(".popef").is_file()]
    return engines if engines and manifest.read(folder)["version"] == 1 else []
