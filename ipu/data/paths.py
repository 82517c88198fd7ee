"""Pairing the paths in labels, often from another machine, with files. The work is linear in both."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Callable, Mapping, Sequence, Tuple
from urllib.parse import unquote

from ipu.collector import uncollected
from ipu.data.photos import PHOTO_SUFFIXES

_Strength = Tuple[float, ...]


class _Ending:
    """The paths that end alike. They are split by their next folder when that is first asked for."""

    __slots__ = ("_children", "_depth", "_spelt", "paths")

    def __init__(self, paths: list[str], depth: int) -> None:
        self.paths, self._depth = paths, depth
        self._children: dict[str, _Ending] | None = None
        self._spelt: dict[str, list[str]] | None = None

    def under(self, folder: str) -> _Ending:
        if not self.paths:
            return self
        if self._children is None:
            groups = _grouped(self.paths, lambda path: _part(path, self._depth + 1))
            self._children = {name: _Ending(paths, self._depth + 1) for name, paths in groups.items()}
        return self._children.get(folder, _NOTHING)

    def spelt_like(self, path: str) -> list[str]:
        """Those whose ending has the same letter case, too."""
        if self._spelt is None:
            self._spelt = _grouped(self.paths, self._ending)
        return self._spelt.get(self._ending(path), [])

    def _ending(self, path: str) -> str:
        return without_suffix("/".join(path.rsplit("/", self._depth)[-self._depth :]))


_NOTHING = _Ending([], 0)


@uncollected()
def pair(wanted: Sequence[Sequence[str]], files: Sequence[str], known: Mapping[int, str]) -> list[list[str]]:
    """For each picture, given by its spellings with the likeliest first, the files that it could be.

    The files whose paths end most like a spelling win, in whatever letter case. A spelling without a suffix takes
    any. `known` gives some pictures' files outright. No picture gets a file to which another has a better claim.
    """
    by_name = _grouped(files, lambda path: _part(path, 1))
    for stem, paths in _grouped(files, _stem).items():
        by_name.setdefault(stem, paths)
    endings = {name: _Ending(paths, 1) for name, paths in by_name.items()}
    firsts = [_readings(spellings[0])[-1] for spellings in wanted]
    rivals = {stem: _Ending(paths, 1) for stem, paths in _grouped(firsts, _stem).items()}

    def claim(spellings: Sequence[str]) -> tuple[_Strength, list[str]]:
        for rank, spelling in enumerate(spellings):
            for path in _readings(spelling):
                if _part(path, 1) in endings:
                    strength, paths = _closest(path, endings[_part(path, 1)], rivals.get(_stem(path), _NOTHING))
                    if paths:
                        return (-rank, *strength), paths
        return (), []

    claims = [((math.inf,), [known[at]]) if at in known else claim(spellings) for at, spellings in enumerate(wanted)]
    best: dict[str, _Strength] = {}
    for strength, paths in claims:
        if len(paths) == 1:
            best[paths[0]] = max(strength, best.get(paths[0], ()))
    free: dict[tuple[int, _Strength], list[str]] = {}  # many pictures may share one long list
    for strength, paths in claims:
        if (id(paths), strength) not in free:
            free[id(paths), strength] = [path for path in paths if best.get(path, ()) <= strength]
    return [free[id(paths), strength] for strength, paths in claims]


def without_suffix(path: str) -> str:
    """Only a picture's suffix goes: Roboflow's names have other dots."""
    stem, dot, suffix = path.rpartition(".")
    return stem if dot + suffix.lower() in PHOTO_SUFFIXES else path


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _closest(path: str, ending: _Ending, rivals: _Ending) -> tuple[_Strength, list[str]]:
    """`rivals` are the labels' own paths with this name."""
    agreed, agreeing = 1, True
    for folder in reversed(folded(path).split("/")[:-1]):
        closer_rivals = rivals.under(folder)
        agreeing = agreeing and bool(ending.under(folder).paths)
        if agreeing:
            ending, agreed = ending.under(folder), agreed + 1
        elif len(rivals.paths) > len(closer_rivals.paths):
            return (), []  # When clip1/0.jpg is missing, clip2/0.jpg must not stand in for it.
        elif len(rivals.paths) <= 1:
            break
        rivals = closer_rivals
    same_case = ending.spelt_like(path)
    return (agreed, bool(same_case)), same_case or ending.paths


def _readings(spelling: str) -> list[str]:
    """A path as it stands, and if it may be a URL, what that names. Label Studio serves files as ?d=PATH."""
    path = spelling.replace("\\", "/")
    if "%" not in path and "?" not in path:
        return [path]
    return [path, unquote(re.sub(r"\?.*", "", path.replace("?d=", "/"))).replace("\\", "/")]


def _part(path: str, depth: int) -> str:
    parts = path.rsplit("/", depth)
    return folded(parts[-depth]) if len(parts) >= depth else "/"


def _stem(path: str) -> str:
    return without_suffix(_part(path, 1))


def _grouped(paths: Sequence[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(key(path), []).append(path)
    return groups
