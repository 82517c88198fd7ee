"""A command owns its output from before its long work until it ends."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Sequence

import click

from ipu import instances, outputs
from ipu.files import PathLike


def own_file(path: Path, inputs: Iterable[PathLike] = (), **options: Any) -> None:
    """As `outputs.own_file`. Every path that the command requires to exist is an input too."""
    context = click.get_current_context()
    required = (x.name for x in context.command.params if isinstance(x.type, click.Path) and x.type.exists)
    given = [context.params[name] for name in required if name]
    named = [path for value in given for path in (value if isinstance(value, tuple) else [value])]
    context.with_resource(outputs.own_file(path, [*(x for x in named if isinstance(x, Path)), *inputs], **options))


def own_folder(path: Path, subfolders: Sequence[str] = ()) -> None:
    """As `outputs.own_folder`. The first instance owns it for all, and the others wait until it does."""
    job = instances.current()
    if job.index == 0:
        click.get_current_context().with_resource(outputs.own_folder(path, subfolders))
    job.barrier()
