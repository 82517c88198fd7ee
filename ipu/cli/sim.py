"""`ipu sim`: run a PopART or PopTorch script on the simulator."""

from __future__ import annotations

import os
import sys

import click

from ipu.sim import stand_ins


@click.command("sim", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, with the simulator as its `popart` and `poptorch`.

    Everything after SCRIPT goes to it, and its exit status is the command's. No SDK is needed.
    """
    if not is_module and not os.path.exists(script):
        raise click.BadParameter(f"{script!r} does not exist.", param_hint="SCRIPT")
    environment = {**os.environ, "PYTHONPATH": stand_ins.python_path()}
    os.execve(sys.executable, [sys.executable, "-m" if is_module else "--", script, *args], environment)
