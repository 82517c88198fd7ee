"""What commands print. Results go to standard output; progress and notes go to standard error."""

from __future__ import annotations

import json
import math
import sys
from typing import Any, Iterable, Iterator, Sequence, TypeVar

import click
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ipu.nested import map_leaves

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)  # a progress bar takes over sys.stderr, to keep lines above itself


def print_json(value: Any) -> None:
    """Print one line of strict JSON, in which NaN and infinity are null."""
    strict = map_leaves(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value)
    click.echo(json.dumps(strict))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Print a table. Cells are plain text, so brackets in a file's name are never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    if title:
        click.echo(title)
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar on standard error."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=description)
