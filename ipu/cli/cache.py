"""`ipu cache`."""

from __future__ import annotations

import time

import click

from ipu import cache
from ipu.cli.output import json_option, note, print_json, print_table
from ipu.limits import in_units


@click.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.option("--kind", type=click.Choice(list(cache.KINDS)), help="Only this cache.")
@json_option
def command(action: str, kind: str | None, as_json: bool) -> None:
    """List the compiled ops and engines that are kept, or clear them.

    Beyond $IPU_CACHE_LIMIT, the least recently used go by themselves. One that a running job needs is kept.
    """
    entries = [entry for entry in cache.entries() if kind in (None, entry.kind)]
    _clear(entries, as_json) if action == "clear" else _list(entries, as_json)


def _list(entries: list[cache.Entry], as_json: bool) -> None:
    total, limit = sum(entry.bytes for entry in entries), cache.limit()
    if as_json:
        rows = [{**entry._asdict(), "path": str(entry.path)} for entry in entries]
        print_json({"version": 1, "bytes": total, "limit": limit, "entries": rows})
        return
    if entries:
        print_table(
            ["Kind", "Size", "Last used", "Folder"],
            [[x.kind, in_units(x.bytes), time.strftime("%F %R", time.localtime(x.used)), x.path] for x in entries],
        )
    click.echo(f"{in_units(total)} in all; the limit is {in_units(limit)}.")


def _clear(entries: list[cache.Entry], as_json: bool) -> None:
    kept = [entry for entry in entries if not cache.remove(entry)]
    freed = sum(entry.bytes for entry in entries) - sum(entry.bytes for entry in kept)
    for entry in kept:
        note(f"Kept {entry.path}, which a running job needs.")
    if as_json:
        print_json({"version": 1, "freed": freed, "in_use": [str(entry.path) for entry in kept]})
    else:
        click.echo(f"Freed {in_units(freed)}.")
