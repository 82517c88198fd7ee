"""Stands in for the SDK's compiler of codelets: as a command, and behind `Graph::addCodelets`."""

from __future__ import annotations

import argparse
import shlex
import sys
from functools import lru_cache
from pathlib import Path

from ipu.custom_ops import stand_in
from ipu.errors import CompileError, Error
from ipu.files import write_atomically


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("popc", description="Compile codelets for the host stand-in.")
    parser.add_argument("sources", nargs="*", type=Path)
    parser.add_argument("-o", type=Path, help="The .gp file to write.")
    for flag in ("-I", "-D", "-U"):
        parser.add_argument(flag, action="append", default=[])
    for ignored in (["-target", "--target"], ["-O"], ["-X"], ["-std", "--std"]):
        parser.add_argument(*ignored, help="Accepted. Codelets are always built for this machine, with -O3.")
    return parser


def _flags(options: argparse.Namespace) -> list[str]:
    return [f"-{flag}{value}" for flag in "IDU" for value in getattr(options, flag)]


def loadable(source: str, flags: str, shared: Path) -> Path:
    """The library for what an op gives to addCodelets."""
    path = Path(source).resolve()
    if not path.is_file():
        raise CompileError(f"addCodelets cannot find {source}, looking from {Path.cwd()}")
    if path.suffix != ".gp":
        return _built(path, path.stat().st_mtime_ns, flags, shared)
    if shared.name.encode() not in path.read_bytes():
        raise CompileError(f"{source} was not made by the popc of this stand-in. Build it again")
    return path


@lru_cache(maxsize=None)
def _built(path: Path, _modified: int, flags: str, shared: Path) -> Path:
    return stand_in.build_codelets([path], _flags(_parser().parse_known_args(shlex.split(flags))[0]), shared)


def main() -> None:
    parser = _parser()
    options, others = parser.parse_known_intermixed_args()
    unknown = [word for word in others if not word.startswith(("-W", "-g"))]
    if unknown or not options.sources or not options.o:
        parser.error(f"the host stand-in does not have {' '.join(unknown)}" if unknown else "give sources and -o")
    try:
        library = stand_in.build_codelets(options.sources, _flags(options), stand_in.build_shared())
        write_atomically(options.o, library.read_bytes())
    except Error as error:
        sys.exit(f"popc: {error}")


if __name__ == "__main__":
    main()
