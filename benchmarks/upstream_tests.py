"""Run PopTorch's own tests, or PopART's of its operators, unedited, on the simulator.

ipu sim benchmarks/upstream_tests.py poptorch|popart CLONE [PYTEST_ARGUMENT...]

CLONE is graphcore/poptorch or graphcore/popart at SDK 3.4, and is left as it is. Left out are the files that need
hardware, a download or a C++ build of another package.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

LEFT_OUT = """attach_detach_wait_for_ipu_test bert_small_and_medium_test custom_ops_attributes_test custom_ops_test
grouping_scatters_gathers_test io_performance_test pyg_torch_scatter_test test_doc_urls test_perf_counters""".split()
NEEDS_A_BUILD = ("torch_scatter", "torch_spline_conv", "import pva")


def tests_in(folder: Path) -> dict[Path, str]:
    texts = {file: file.read_text() for file in sorted(folder.glob("*.py"))}
    found = {file: text for file, text in texts.items() if "\ndef test" in text}
    return found or sys.exit(f"{folder} has no tests")


def poptorch_arguments(clone: Path) -> list[str]:
    import poptorch  # noqa: F401

    gc.freeze()  # the suite collects garbage before each test
    return [str(file) for file in tests_in(clone / "tests") if file.stem not in LEFT_OUT]


def popart_arguments(clone: Path) -> list[str]:
    import numpy as np
    import popart  # noqa: F401  (before onnx, as with the SDK)
    from onnx.backend.test.case.node import resize
    from onnx.reference.ops.op_resize import _interpolate_nd

    # Two names that NumPy and ONNX have since removed.
    vars(np).setdefault("bool", bool)
    vars(resize)["interpolate_nd"] = lambda x, weights, **rest: _interpolate_nd(x, lambda at, _: weights(at), **rest)
    texts = tests_in(clone / "tests/integration/operators_test")
    files = [str(file) for file, text in texts.items() if not any(x in text for x in NEEDS_A_BUILD)]
    return [*files, "--device-type=IpuModel"]


SUITES = {"poptorch": poptorch_arguments, "popart": popart_arguments}


def main(suite: str, clone: str, *extra: str) -> None:
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    arguments = SUITES[suite](Path(clone).resolve())
    flags = "-q --tb=no --disable-warnings --continue-on-collection-errors -p no:cacheprovider".split()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        pytest.main([*arguments, *flags, *extra])


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 and sys.argv[1] in SUITES else sys.exit(__doc__)
