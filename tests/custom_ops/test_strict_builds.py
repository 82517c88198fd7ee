"""The op and the stand-in as strict C++14, and under AddressSanitizer and UBSan."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ipu.custom_ops.stand_in import HOST, INCLUDES

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.mark.parametrize(
    ("pattern", "extra"),
    [
        ("host/*/*.cpp", []),
        ("nms/*[!s].cpp", []),
        # double is done in software on an IPU, so PopLibs builds its codelets with this warning too.
        ("nms/*_codelets.cpp", ["-Wdouble-promotion", "-fno-exceptions"]),
    ],
)
def test_cpp14_without_a_warning(pattern, extra):
    """With -I, since the usual build's -isystem hides warnings in the stand-in's headers."""
    unit = "".join(f'#include "{path}"\n' for path in sorted(HOST.parent.glob(pattern)))
    includes = [f"-I{folder}" for folder in INCLUDES]
    command = ["g++", "-std=c++14", "-fsyntax-only", *WARNINGS, *extra, *includes, '-DIPU_CODELETS=""', "-xc++", "-"]
    assert unit
    subprocess.run(command, input=unit, text=True, check=True)


def test_the_nms_tests_pass_under_sanitizers():
    # libstdc++ is preloaded too, or AddressSanitizer finds no __cxa_throw to wrap.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {**os.environ, "IPU_CXXFLAGS": " ".join(WARNINGS + SANITIZERS), "ASAN_OPTIONS": "detect_leaks=0"}
    # Built apart, so that the compiler does not run with the sanitizer preloaded.
    build = "from ipu.custom_ops import library as it; it.stand_in.build_folder(it.Sources.read(it._NMS))"
    subprocess.run([sys.executable, "-c", build], env=environment, check=True)
    environment.update(LD_PRELOAD=" ".join(runtimes), NMS_EXAMPLES="25")
    tests = [HERE / f"test_nms{part}.py" for part in ("", "_sweeps", "_rotated")]
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", *tests, "-k", "not twice"]
    subprocess.run(command, env=environment, check=True)
