"""Replacing a set of shards with one of another count, without leaving both to be read."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Collection, Iterable

from ipu.data.example import parse_example
from ipu.data.tfrecord import scan, shard_paths
from ipu.errors import DataError, Error
from ipu.files import PathLike, refuse_overwrites


def stale_shards(out: Path, count: int, features: Collection[str], inputs: Iterable[PathLike]) -> list[Path]:
    """The files of `out` with any other count than `count`, which are to go once the new ones are written.

    Each must be ours, which its first record shows by having all of `features`, and none may be one of `inputs`.
    """
    stem, _, suffix = shard_paths(out, 2)[0].name.rpartition("-00000-of-00002")
    pattern = re.compile(
        rf"{re.escape(stem)}-[0-9]{{5}}-of-(?!{count if count > 1 else 0:05d})[0-9]{{5}}{re.escape(suffix)}"
    )
    stale = [path for path in out.parent.glob("*-of-*") if pattern.fullmatch(path.name)] + [out] * (count > 1)
    stale = sorted(path for path in stale if path.is_file())
    refuse_overwrites(stale, inputs)
    for path in stale:
        if not _starts_with(path, features):
            raise Error(
                f"{path} was not written by this command, and would be read along with the new records. "
                "Move it, or choose another output."
            )
    return stale


def _starts_with(path: Path, features: Collection[str]) -> bool:
    """With more shards than records some are empty. A file that has just gone was removed by a fellow run."""
    try:
        for _, record in scan(path):
            return set(features) <= parse_example(record or b"").keys()
    except FileNotFoundError:
        pass
    except DataError:
        return False
    return True
