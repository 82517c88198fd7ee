"""Builds the host stand-in, and ops and codelets against it.

host/src is its core. Each file of host/lib is compiled only for an op that includes one of the headers at its top.
"""

from __future__ import annotations

import os
import platform
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Iterator, Sequence

from ipu import cache
from ipu.custom_ops import missing, reflect
from ipu.custom_ops.sources import Sources, digest
from ipu.custom_ops.toolchain import (
    COMMON_FLAGS,
    LIBRARY,
    SDK_LIBRARIES,
    announce,
    find_compiler,
    home_of,
    identity,
    run,
    user_flags,
)
from ipu.errors import CompileError

HOST = Path(__file__).resolve().parent / "host"
INCLUDES = tuple(HOST / part for part in ("std", "poplar", "poplibs", "popart", "onnx"))
SHARED = "libpopart-stand-in-"

# The core is two units, since the standard headers take longer than our code. What only sets an op up is not optimised.
_SETUP = tuple(HOST / "src" / f"{name}.cpp" for name in ("api", "instance", "popart", "program"))
_ENGINE = tuple(path for path in sorted((HOST / "src").glob("*.cpp")) if path not in _SETUP)
_CORE = {_ENGINE: "-O2", _SETUP: "-O0"}
_PARTS = sorted((HOST / "lib").glob("*.cpp"))
# Without contraction into fused multiply-adds, results are the same on every CPU.
_FLAGS = (*COMMON_FLAGS, "-fvisibility-inlines-hidden", "-fno-semantic-interposition", "-ffp-contract=off")
_NATIVE_FLAGS = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
    "aarch64": ("-mcpu=native",),
}

# -fno-access-control lets the registration reach private fields, as popc does.
_CODELET_FLAGS = ("-O3", *_NATIVE_FLAGS.get(platform.machine(), ()), "-fno-access-control", "-fno-math-errno")


def build_folder(sources: Sources) -> Path:
    """Compile a folder's ops and codelets, and link the stand-in in.

    Only the C interface is exported, so the library can share a process with the real Poplar.
    """
    own = ["-fvisibility=hidden", f"-I{sources.folder}", '-DIPU_CODELETS="codelets"']

    def compile_op(path: Path, target: Path) -> Path:
        run([*_command(), *own, "-MD", "-c", "-xc++", path, "-o", target])
        return target

    def compile_codelets(path: Path, target: Path) -> Path:
        return _compile_codelets(path, _preprocessed(path, own), own, target)

    def produce(work: Path) -> None:
        announce(sources.folder)
        steps = [(compile_op, path) for path in sources.programs]
        steps += [(compile_codelets, path) for path in sources.codelets]
        with ThreadPoolExecutor(os.cpu_count()) as pool, _explained():
            core = pool.map(_object, _CORE)
            jobs = [pool.submit(step, path, work / f"{i}.o") for i, (step, path) in enumerate(steps)]
            objects = [job.result() for job in jobs]
            included = "".join(path.read_text(errors="replace") for path in work.glob("*.d"))
            parts = pool.map(_object, [(part,) for part in _PARTS if any(x in included for x in _headers(part))])
            (work / "exports").write_text("{ global: ipu_host_*; local: *; };")
            _link([*core, *parts, *objects], work / LIBRARY, f"--version-script={work / 'exports'}")
        for path in (*objects, *work.glob("*.d"), work / "exports"):
            path.unlink()

    return cache.built(home_of(f"host-{digest(sources.digest, _key(), *_CODELET_FLAGS, _cpu())}"), produce) / LIBRARY


def build_shared() -> Path:
    """All of the stand-in as one shared library, to which the ops that users build themselves are linked."""
    library = home_of(f"stand-in-{digest(_key(), SHARED)}") / f"{SHARED}{version()}.so"

    def produce(work: Path) -> None:
        announce(HOST)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            # With its path for a name, an op finds it whatever the environment.
            _link(list(pool.map(_object, [*_CORE, *zip(_PARTS)])), library, f"-soname={library}")
        for flag in (*SDK_LIBRARIES, "-lsnap"):
            (work / f"lib{flag[2:]}.so").write_text(f'INPUT("{library}")\n')

    cache.built(library.parent, produce)
    return library


def environment() -> dict[str, str]:
    """The variables under which `g++ ... -lpopart -lpoplar` and `popc` build for the stand-in."""

    def produce(work: Path) -> None:
        (work / "popc").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ipu.custom_ops.popc "$@"\n')
        (work / "popc").chmod(0o755)

    folders = {
        "PATH": [cache.built(home_of(f"stand-in-{digest('popc', sys.executable)}"), produce)],
        "LIBRARY_PATH": [build_shared().parent],
        "CPLUS_INCLUDE_PATH": INCLUDES[:-1],
        "CPATH": INCLUDES[-1:],
    }
    variables = {
        name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)])) for name, paths in folders.items()
    }
    variables["IPU_STAND_IN"] = version()  # poplar::packageHash(), by which cppimport's builds are found to be stale
    # Ahead of an op's own copy of ONNX's headers, which would need the SDK's build of ONNX.
    return {**variables, "CPPFLAGS": f"-I{shlex.quote(str(INCLUDES[-1]))} {os.environ.get('CPPFLAGS', '')}".strip()}


def build_codelets(paths: Sequence[Path], flags: Sequence[str], shared: Path) -> Path:
    """What popc makes of some files: a library that registers their vertices with `shared` as it is loaded."""
    for path in paths:
        if path.suffix.lower() == ".s":
            raise CompileError(f"{path} is {missing.ASSEMBLY}")
    own = ["-fvisibility=hidden", *flags]
    with _explained():
        texts = [_preprocessed(path, own) for path in paths]

    def produce(work: Path) -> None:
        announce(paths[0])
        with _explained():
            objects = [_compile_codelets(path, texts[i], own, work / f"{i}.o") for i, path in enumerate(paths)]
            _link([*objects, shared], work / LIBRARY, "-Bsymbolic")
        for path in objects:
            path.unlink()

    return cache.built(home_of(f"host-{digest(*texts, _key(), shared, *_CODELET_FLAGS, _cpu())}"), produce) / LIBRARY


@lru_cache(maxsize=None)
def version() -> str:
    files = sorted(path for path in HOST.rglob("*") if path.is_file())
    return digest(*(path.read_bytes() for path in [*files, Path(reflect.__file__)]))


def _key() -> str:
    compiler = find_compiler()
    return digest(version(), identity(compiler[0]), *compiler, *_FLAGS, *user_flags())


def _command(*flags: str) -> list[str]:
    return [*find_compiler(), *_FLAGS, *(f"-isystem{folder}" for folder in INCLUDES), *flags, *user_flags()]


def _headers(part: Path) -> list[str]:
    """Those that a file of host/lib implements."""
    return re.findall(r"#include <(.*)>", part.read_text().partition("\n\n")[0])


def _object(files: tuple[Path, ...]) -> Path:
    def produce(work: Path) -> None:
        unit = "".join(f"#include <{path.name}>\n" for path in files)
        command = _command(_CORE.get(files, "-O1"), f"-I{files[0].parent}")
        run([*command, "-c", "-xc++", "-", "-o", work / "runtime.o"], unit)

    return cache.built(home_of(f"stand-in-{digest(_key(), *(path.name for path in files))}"), produce) / "runtime.o"


def _preprocessed(path: Path, flags: Sequence[str]) -> str:
    return run([*_command(*_CODELET_FLAGS), *flags, "-E", "-xc++", path])


def _compile_codelets(path: Path, preprocessed: str, flags: Sequence[str], target: Path) -> Path:
    command = [*_command(*_CODELET_FLAGS), *flags]
    run([*command, "-include", path, "-c", "-xc++", "-", "-o", target], reflect.registration(preprocessed))
    return target


def _link(objects: Sequence[Path], target: Path, option: str) -> None:
    run([*find_compiler(), *user_flags(), "-shared", "-Wl,-z,defs", "-Xlinker", option, *objects, "-ldl", "-o", target])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        raise CompileError(f"{error}{missing.explain(str(error))}") from None


@lru_cache(maxsize=None)
def _cpu() -> str:
    """What -march=native depends on, so that unlike hosts can share a home folder."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return " ".join(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first, re.MULTILINE))
