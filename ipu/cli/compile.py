"""`ipu compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ipu import sdk
from ipu.cli.model_options import model_path
from ipu.cli.options import replicas_option
from ipu.cli.output import json_option, note, print_json
from ipu.cli.plan import compile_model, compile_options, print_plan
from ipu.compiler.bundle.storage import model_file
from ipu.files import refuse_overwrite


@click.command("compile")
@compile_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The bundle's folder.")
@click.option("--offline", is_flag=True, help="Also compile for hardware, without attaching to any. Needs the SDK.")
@replicas_option
@json_option
def command(output: Path, offline: bool, replicas: int, as_json: bool, **settings: Any) -> None:
    """Turn MODEL into a bundle that PopART loads.

    MODEL is an ONNX file, a .pt2 file, FILE.py:FACTORY or a bundle. Without --ipus it gets the fewest that fit.
    """
    for written in (output, output / model_file(0)):
        refuse_overwrite(written, [model_path(settings["model"])])
    if offline:
        sdk.import_popart()  # fail now if there is none
    elif replicas != 1:
        raise click.UsageError("A bundle runs with any number of replicas, so --replicas is only for --offline.")
    bundle = compile_model(**settings)
    bundle.save(output)
    if offline:
        from ipu.runtime.executable import compile_offline

        version = "ipu21" if bundle.chip == "c600" else "ipu2"
        for index, (name, subgraph) in enumerate(bundle.subgraphs.items()):
            if subgraph.model.outputs:
                note(f"Compiling the subgraph {name!r} with Poplar, which takes minutes.")
                engine = (output / model_file(index)).with_suffix(".popef")
                compile_offline(bundle, engine, subgraph=name, replicas=replicas, ipu_version=version)
    if as_json:
        print_json({"bundle": str(output), "subgraphs": list(bundle.subgraphs), "plan": bundle.plan.to_json()})
    else:
        print_plan(bundle.plan)
    note(f"Wrote {output}")
