"""`ipu build-ops`: compile custom ops ahead of their first use."""

from __future__ import annotations

from pathlib import Path

import click

from ipu import custom_ops
from ipu.cli import output


@click.command("build-ops")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--sim", is_flag=True, help="Build for the simulator even if an SDK is enabled.")
@output.json_option
def command(folder: Path | None, sim: bool, as_json: bool) -> None:
    """Compile the PopART ops and codelets in DIR, or the NMS op, and print the library's path.

    With an SDK enabled the build is for it, and otherwise for the simulator. Builds are cached.
    """
    library = custom_ops.build(folder, sdk=False if sim else None)
    ops = [f"{domain}.{op_type}" for domain, op_type in library.ops]
    if as_json:
        target = "sdk" if library.sdk else "sim"
        output.print_json({"path": str(library.path), "target": target, "ops": ops, "digest": library.digest})
    else:
        output.note(f"Built {', '.join(ops) or library.source} for the {'SDK' if library.sdk else 'simulator'}.")
        click.echo(library.path)
