"""What commands print. Results go to standard output; progress and notes go to standard error."""

from __future__ import annotations

import json
import math
import sys
import warnings
from contextlib import contextmanager, redirect_stdout
from typing import Any, Iterable, Iterator, Sequence, TextIO, TypeVar

import click
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ipu.errors import Error
from ipu.nested import map_leaves
from ipu.terminal import printable

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


class _Results:
    """Standard output for a command. Whatever prints to it, no control character gets through but a line's end."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # click would write past us
            raise AttributeError(name)
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with _naming_stdout():
            self.stream.write(printable(text, keep="\n"))
        return len(text)

    def flush(self) -> None:
        with _naming_stdout():
            self.stream.flush()


@contextmanager
def _naming_stdout() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot write to standard output: {error.strerror}. Send it elsewhere.") from error


@contextmanager
def guarding_terminal() -> Iterator[None]:
    """Escape control characters in results and warnings. Standard error is left to the progress bars that steer it."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda *args, **options: printable(usual(*args, **options), keep="\n")
    try:
        with redirect_stdout(_Results(sys.stdout)):  # type: ignore[type-var]
            yield
    finally:
        warnings.formatwarning = usual


def note(message: str) -> None:
    """Print one line."""
    # A progress bar takes over sys.stderr, to keep lines above itself.
    print(printable(message), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """Print one line of strict JSON, in which NaN and infinity are null."""
    strict = map_leaves(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value)
    click.echo(json.dumps(strict))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Print a table. Cells are plain text, so brackets in a file's name are never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if title:
        click.echo(title)
    stream = sys.stdout.stream if isinstance(sys.stdout, _Results) else sys.stdout  # for the table's own styles
    console = Console(file=stream)
    with _naming_stdout():
        (console if console.is_terminal else Console(file=stream, width=200)).print(table)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar on standard error."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=printable(description))
