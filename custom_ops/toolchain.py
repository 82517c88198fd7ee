"""Compiles a folder of C++ into a shared library, for the SDK or for the host stand-in."""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Sequence

from ipu import cache
from ipu.custom_ops import reflect
from ipu.custom_ops.sources import Sources, digest
from ipu.errors import CompileError, DeviceError
from ipu.terminal import printable

HOST = Path(__file__).resolve().parent / "host"
LIBRARY = "ops.so"

# graphcore/popart, docs/popart/custom_ops.rst, and the Makefiles of Graphcore's examples.
_COMMON_FLAGS = ("-std=c++14", "-fPIC", "-DONNX_NAMESPACE=onnx")
_SDK_LIBRARIES = ("-lpopart", "-lpoplar", "-lpopops", "-lpoputil", "-lpopnn", "-lpoplin", "-lpoprand")
# Without contraction into fused multiply-adds, results are the same on every CPU.
_HOST_FLAGS = (*_COMMON_FLAGS, "-fvisibility=hidden", "-ffp-contract=off")
_HOST_INCLUDES = tuple(f"-isystem{HOST / part}" for part in ("poplar", "poplibs", "popart"))
_NATIVE_FLAGS = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
    "aarch64": ("-mcpu=native",),
}

# How g++ and clang report a header or a name that the stand-in lacks.
_SDK = r"(?:poplar|popart|popops|poputil|popnn|poplin|poprand)"
_MISSING = [
    re.compile(pattern)
    for pattern in (
        rf"error: '?(?P<name>(?:{_SDK}|onnx)/\S+?|ipu\w+\.h|print\.h)(?:: No such file|' file not found)",
        rf"'(?P<name>\w+)' is not a member of '(?P<scope>{_SDK}[\w:]*)'",
        rf"'(?:const )?(?:class|struct) (?P<scope>{_SDK}[\w:]*)' has no member named '(?P<name>\w+)'",
        rf"'(?P<name>\w+)' in namespace '(?P<scope>{_SDK}[\w:]*)' does not name a",
        rf"no (?:member|type|template) named '(?P<name>\w+)' in (?:namespace )?'(?P<scope>{_SDK}[\w:]*)'",
        rf"'(?P<name>{_SDK}[\w:]*)' has not been declared",
    )
]
# An inherited method, an overload or a name brought in by `using` may be the stand-in's gap or the user's slip.
_PERHAPS_MISSING = re.compile(
    rf"was not declared in this scope|use of undeclared|does not override|does not name a type|call to '{_SDK}::"
)
_COVERAGE = (
    "It covers the part of the SDK listed in docs/custom-ops.md. Write that step as a codelet, or build with the "
    "SDK enabled."
)


def build_for_sdk(sources: Sources) -> Path:
    """Precompile the codelets with popc, and link the rest against the enabled SDK."""
    compiler, codelets = _compiler(), sources.codelets
    popc = shutil.which("popc")
    if popc is None:
        raise DeviceError("popc is not on PATH. Run `source <sdk>/enable`, or build for the simulator with --sim.")
    flags = [*_COMMON_FLAGS, "-O2", *_user_flags(), "-shared"]
    # The library holds the path of its codelets, so a build is not valid in another cache.
    key = digest(sources.digest, _identity(popc), _identity(compiler[0]), *compiler, *flags, *_SDK_LIBRARIES, _home(""))
    home = _home(f"sdk-{key}")

    def produce(work: Path) -> None:
        _announce(sources)
        # graphcore/poptorch, popart_compiler/source/CodeletsCompilation.cpp, and graphcore/poplibs,
        # cmake/Modules/AddGPLibrary.cmake. With no --target, popc builds for each IPU and for the IPU Model.
        if codelets:
            _run([popc, "-O3", "-I", sources.folder, *codelets, "-o", work / "codelets.gp"])
        define = f"-DIPU_CODELETS={json.dumps(str(home / 'codelets.gp'), ensure_ascii=False)}"
        _run(
            [*compiler, *flags, "-I", sources.folder, define, *sources.programs, "-o", work / LIBRARY, *_SDK_LIBRARIES]
        )

    return cache.built(home, produce) / LIBRARY


def build_for_host(sources: Sources) -> Path:
    """Compile the same files against the stand-in, and link it in.

    Only the C interface is exported, so the library can share a process with the real Poplar.
    """
    compiler = _compiler()
    base = [*compiler, *_HOST_FLAGS, *_HOST_INCLUDES]
    extra = _user_flags()
    # -fno-access-control lets the registration reach private fields, as popc does.
    fast = ["-O3", *_NATIVE_FLAGS.get(platform.machine(), ()), "-fno-access-control", "-fno-math-errno"]
    stand_in = digest(_stand_in_digest(), _identity(compiler[0]), *compiler, *_HOST_FLAGS, *extra)
    own = [f"-I{sources.folder}", '-DIPU_CODELETS="codelets"']

    def compile_runtime(work: Path) -> None:
        # As one unit, since the standard headers take longer than our code.
        unit = "".join(f"#include <{path.name}>\n" for path in sorted((HOST / "src").glob("*.cpp")))
        _run([*base, "-O2", *extra, f"-I{HOST / 'src'}", "-c", "-xc++", "-", "-o", work / "runtime.o"], unit)

    def compile_codelets(path: Path, target: Path) -> Path:
        flags = [*base, *fast, *extra, *own]
        unit = reflect.registration(_run([*flags, "-E", "-xc++", path]))
        _run([*flags, "-include", path, "-c", "-xc++", "-", "-o", target], unit)
        return target

    def compile_op(path: Path, target: Path) -> Path:
        _run([*base, *extra, *own, "-c", "-xc++", path, "-o", target])
        return target

    def produce(work: Path) -> None:
        _announce(sources)
        steps = [(compile_op, path) for path in sources.programs]
        steps += [(compile_codelets, path) for path in sources.codelets]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            runtime = pool.submit(cache.built, _home(f"stand-in-{stand_in}"), compile_runtime)
            jobs = [pool.submit(step, path, work / f"{i}.o") for i, (step, path) in enumerate(steps)]
            try:
                objects = [job.result() for job in jobs]
            except CompileError as error:
                raise CompileError(f"{error}{_explain_missing(str(error))}") from None
        exports = work / "exports"
        exports.write_text("{ global: ipu_host_*; local: *; };")
        link = ["-shared", "-Wl,-z,defs", "-Xlinker", f"--version-script={exports}"]
        _run([*compiler, *extra, *link, runtime.result() / "runtime.o", *objects, "-o", work / LIBRARY])
        for path in (*objects, exports):
            path.unlink()

    return cache.built(_home(f"host-{digest(sources.digest, stand_in, *fast, _cpu())}"), produce) / LIBRARY


def _announce(sources: Sources) -> None:
    if os.isatty(2):  # someone is waiting
        print(f"Compiling the C++ in {printable(str(sources.folder))}. The result is cached.", file=sys.stderr)


def _home(name: str) -> Path:
    return cache.folder("ops") / name


def _run(command: Sequence[str | Path], stdin: str = "") -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(words, input=stdin, capture_output=True, encoding="utf-8", errors="replace", env=environment)
    if done.returncode:
        lines = done.stderr.splitlines()
        shown = "\n".join(lines[:40] + ([f"({len(lines) - 40} more lines)"] if len(lines) > 40 else []))
        raise CompileError(f"{Path(words[0]).name} failed with status {done.returncode}:\n{shown}")
    return done.stdout


def _explain_missing(output: str) -> str:
    found = [match.groupdict() for pattern in _MISSING for match in pattern.finditer(output)]
    names = sorted({"::".join(filter(None, (match.get("scope"), match["name"]))) for match in found})
    if names:
        return f"\nThe host stand-in does not have {', '.join(names)}. {_COVERAGE}"
    if _PERHAPS_MISSING.search(output):
        return f"\nIf the SDK has this name, then the host stand-in does not. {_COVERAGE}"
    return ""


def _compiler() -> list[str]:
    name, *arguments = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    path = shutil.which(name)
    if path is None:
        raise DeviceError(
            f"Custom ops need a C++ compiler, and {name} was not found. Install g++ (on Debian and Ubuntu: "
            "sudo apt install g++), or set CXX to another."
        )
    return [path, *arguments]


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("IPU_CXXFLAGS", ""))


def _identity(program: str) -> str:
    """Changes when a program is replaced, and is much quicker than asking for its version."""
    status = os.stat(program)
    return f"{os.path.realpath(program)} {status.st_size} {status.st_mtime_ns}"


@lru_cache(maxsize=None)
def _cpu() -> str:
    """What -march=native depends on, so that unlike hosts can share a home folder."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return " ".join(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first, re.MULTILINE))


@lru_cache(maxsize=None)
def _stand_in_digest() -> str:
    return digest(*(path.read_bytes() for path in [*sorted(HOST.rglob("*.[ch]pp")), Path(reflect.__file__)]))
