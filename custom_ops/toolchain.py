"""Compiles a folder of C++ into a shared library for the SDK, and runs the compiler."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from ipu import cache
from ipu.custom_ops.sources import Sources, digest
from ipu.errors import CompileError, DeviceError
from ipu.terminal import printable

LIBRARY = "ops.so"

# graphcore/popart, docs/popart/custom_ops.rst, and the Makefiles of Graphcore's examples.
COMMON_FLAGS = ("-std=c++14", "-fPIC", "-DONNX_NAMESPACE=onnx")
SDK_LIBRARIES = ("-lpopart", "-lpoplar", "-lpopops", "-lpoputil", "-lpopnn", "-lpoplin", "-lpoprand")


def build_for_sdk(sources: Sources) -> Path:
    """Precompile the codelets with popc, and link the rest against the enabled SDK."""
    compiler, codelets = find_compiler(), sources.codelets
    popc = shutil.which("popc")
    if popc is None:
        raise DeviceError("popc is not on PATH. Run `source <sdk>/enable`, or build for the simulator with --sim.")
    flags = [*COMMON_FLAGS, "-O2", *user_flags(), "-shared"]
    # The library holds the path of its codelets, so a build is not valid in another cache.
    key = digest(sources.digest, identity(popc), identity(compiler[0]), *compiler, *flags, *SDK_LIBRARIES, home_of(""))
    home = home_of(f"sdk-{key}")

    def produce(work: Path) -> None:
        announce(sources.folder)
        # graphcore/poptorch, popart_compiler/source/CodeletsCompilation.cpp, and graphcore/poplibs,
        # cmake/Modules/AddGPLibrary.cmake. With no --target, popc builds for each IPU and for the IPU Model.
        if codelets:
            run([popc, "-O3", "-I", sources.folder, *codelets, "-o", work / "codelets.gp"])
        define = f"-DIPU_CODELETS={json.dumps(str(home / 'codelets.gp'), ensure_ascii=False)}"
        run([*compiler, *flags, "-I", sources.folder, define, *sources.programs, "-o", work / LIBRARY, *SDK_LIBRARIES])

    return cache.built(home, produce) / LIBRARY


def announce(source: Path) -> None:
    if os.isatty(2):  # someone is waiting
        print(f"Compiling the C++ in {printable(str(source))}. The result is cached.", file=sys.stderr)


def home_of(name: str) -> Path:
    return cache.folder("ops") / name


def run(command: Sequence[str | Path], stdin: str = "") -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(words, input=stdin, capture_output=True, encoding="utf-8", errors="replace", env=environment)
    if done.returncode:
        lines = done.stderr.splitlines()
        shown = "\n".join(lines[:40] + ([f"({len(lines) - 40} more lines)"] if len(lines) > 40 else []))
        raise CompileError(f"{Path(words[0]).name} failed with status {done.returncode}:\n{shown}")
    return done.stdout


def find_compiler() -> list[str]:
    name, *arguments = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    path = shutil.which(name)
    if path is None:
        raise DeviceError(
            f"Custom ops need a C++ compiler, and {name} was not found. Install g++ (on Debian and Ubuntu: "
            "sudo apt install g++), or set CXX to another."
        )
    return [path, *arguments]


def user_flags() -> list[str]:
    return shlex.split(os.environ.get("IPU_CXXFLAGS", ""))


def identity(program: str) -> str:
    """Changes when a program is replaced, and is much quicker than asking for its version."""
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"
