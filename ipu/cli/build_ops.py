"""`ipu build-ops`: compile custom ops ahead of their first use."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ipu import custom_ops
from ipu.cli import output
from ipu.custom_ops import stand_in


@click.command("build-ops")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--sim", is_flag=True, help="Build for the simulator even if an SDK is enabled.")
@click.option("--env", is_flag=True, help="Print shell commands after which `make` builds an op for the simulator.")
@output.json_option
def command(folder: Path | None, sim: bool, env: bool, as_json: bool) -> None:
    """Compile the PopART ops and codelets in DIR, or the NMS op, and print the library's path.

    With an SDK enabled the build is for it, and otherwise for the simulator. Builds are cached.
    """
    if env:
        if folder:
            raise click.UsageError('--env takes no DIR. Run the op\'s own build after eval "$(ipu build-ops --env)".')
        variables = stand_in.environment()
        if as_json:
            output.print_json(variables)
        else:
            click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        return
    library = custom_ops.build(folder, sdk=False if sim else None)
    ops = [f"{domain}.{op_type}" for domain, op_type in library.ops]
    if as_json:
        target = "sdk" if library.sdk else "sim"
        output.print_json({"path": str(library.path), "target": target, "ops": ops, "digest": library.digest})
    else:
        output.note(f"Built {', '.join(ops) or library.source} for the {'SDK' if library.sdk else 'simulator'}.")
        click.echo(library.path)
