"""The record of finished photographs that lets an interrupted detection job go on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from ipu.errors import DataError
from ipu.files import naming_failures
from ipu.ledger import json_lines

VERSION = 1
_START = b'{"version": '


class Journal:
    """A JSON line for each photograph, in a file for each instance, after a line of version and settings."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder, self.header = folder, {"version": VERSION, **settings}

    def files(self) -> list[Path]:
        paths = sorted(path for path in self.folder.glob("*.jsonl") if path.stem.isdecimal())
        for path in paths:
            with path.open("rb") as file:
                if not _START.startswith(file.read(len(_START))):
                    raise DataError(f"{path} was not written by ipu-deploy. Move it, or choose another output folder.")
        return paths

    def clear(self) -> None:
        for path in self.files():
            path.unlink()

    def read(self) -> dict[str, Any]:
        """Every instance's entries, by key. A line that a kill cut short is work that was not finished."""
        entries = {}
        for path in self.files():
            header, *rows = [row for row in json_lines(path) if isinstance(row, dict)] or [self.header]
            changed = [
                f"{key} was {header.get(key)!r}" for key, value in self.header.items() if header.get(key) != value
            ]
            if changed:
                raise DataError(f"{path} is from a run in which {', '.join(changed)}. Use those, or drop --resume.")
            entries.update({row["key"]: row["result"] for row in rows if "key" in row})
        return entries

    def add(self, instance: int, key: str, result: Any) -> None:
        path = self.folder / f"{instance}.jsonl"
        with naming_failures(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="ascii") as file:
                header = "" if file.tell() else json.dumps(self.header)
                # The break comes first, so that an entry never joins a line that was cut short.
                file.write(f"{header}\n{json.dumps({'key': key, 'result': result})}")
