"""Noticing that a set of TFRecord shards has a gap, or that an older set lies among it.

A name such as `train-00002-of-00008` says what else must be there. Shards may be counted from 0 or from 1.

- A shard that the given folder or pattern should hold, and does not, is an error. To read a part on purpose, name its
  files, or give a quoted pattern such as `'train-0000[0-3]-*'`.
- Files of one name with different shard counts or compression are an error, since their records would count twice. So
  is a copy such as `train (1).tfrecord` beside its original.
- `open_dataset` also refuses shards from different runs of `to-tfrecord`. Unless you name the files, it refuses one
  that has been emptied, and a picture that files of two names both hold under one source id.
"""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Sequence

from ipu.errors import DataError

_SHARD = re.compile(r"(.*?[-_.])([0-9]{1,6})([-_]of[-_])([0-9]{1,6})((?:\..*)?)")
_COPY = re.compile(r" ?\([0-9]+\)|( -)? copy( [0-9]+)?", re.IGNORECASE)
_SUFFIXES = re.compile(r"(\.(tfrecords?|tfrec|records?|gz))+$", re.IGNORECASE)


def shard_set(file: Path) -> Path:
    """The same for the shards of one set, and for no other file."""
    shard = _SHARD.fullmatch(file.name)
    return file.with_name(f"{shard[1]}*{shard[3]}{shard[4]}{shard[5]}") if shard else file


def shard_number(file: Path) -> int:
    shard = _SHARD.fullmatch(file.name)
    return int(shard[2]) if shard else 0


def check_shards(files: Sequence[Path], sources: Sequence[Path]) -> None:
    """`files` are what `sources` gave. Those are files, folders and patterns."""
    named = set(sources)
    _refuse_leftovers([file for file in files if file not in named or shard_set(file) != file])
    _refuse_copies([file for file in files if file not in named])
    places = [source for source in sources if not source.is_file()]
    sets: dict[str, dict[Path, list[Path]]] = {}
    for file in files:
        if shard_set(file) != file:
            sets.setdefault(shard_set(file).name, {}).setdefault(file.parent, []).append(file)
    for by_folder in sets.values():
        together = [file for group in by_folder.values() for file in group]
        spread = len({file.name for file in together}) == len(together)  # one set, over several disks
        for group in [together] if spread else by_folder.values():
            if not named.issuperset(group):
                _refuse_gaps(group, places)


def _refuse_leftovers(files: Sequence[Path]) -> None:
    """What an earlier run wrote with another shard count or compression would repeat every record."""
    firsts: dict[tuple[Path, str], Path] = {}
    for file in files:
        shard = _SHARD.fullmatch(file.name)
        name = _SUFFIXES.sub("", shard[1][:-1] + shard[5] if shard else file.name)
        first = firsts.setdefault((file.parent, name), file)
        if shard_set(first) != shard_set(file):
            raise DataError(
                f"{first} and {file} are from different sets of shards, so records would count twice. "
                "Remove the older set, or give a pattern that matches only one."
            )


def _refuse_copies(files: Sequence[Path]) -> None:
    """A browser or a file manager names a second copy "train (1)" or "train copy"."""
    held = set(files)
    for file in files:
        first = file.with_name(_COPY.sub("", file.name) or file.name)
        if first != file and first in held and first.stat().st_size == file.stat().st_size:
            raise DataError(f"{file} looks like a copy of {first}, so records would count twice. Remove it.")


def _refuse_gaps(files: Sequence[Path], places: Sequence[Path]) -> None:
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file.name))]
    present, count = {int(shard[2]) for shard in shards}, int(shards[0][4])
    first = int(count in present and 0 not in present)  # some converters count from 1
    prefix, _, *rest = shards[0].groups()
    digits = min(len(shard[2]) for shard in shards)
    absent = (f"{prefix}{n:0{digits}}{''.join(rest)}" for n in range(first, first + count) if n not in present)
    patterns = [pattern for place in places if (pattern := _name_pattern(place, files[0].parent))]
    missing = [name for name in absent if any(fnmatchcase(name, pattern) for pattern in patterns)]
    if missing:
        raise DataError(
            f"{files[0].with_name(missing[0])} is missing ({len(missing):,} of the {count:,} shards in all). Copy it "
            "again. To read a part on purpose, name its files, or give a pattern that matches only those."
        )


def _name_pattern(place: Path, folder: Path) -> str | None:
    """Which names in `folder` a source asks for, if any."""
    if place.is_dir():
        return "*" if Path(os.path.abspath(place)) in Path(os.path.abspath(folder), "_").parents else None
    if any(fnmatchcase(str(above), str(place)) for above in Path(folder, "_").parents if _deep_as(above, place)):
        return "*"  # the pattern matched a folder
    return place.name if folder == place.parent or fnmatchcase(str(folder), str(place.parent)) else None


def _deep_as(one: Path, other: Path) -> bool:
    return len(one.parts) == len(other.parts)
