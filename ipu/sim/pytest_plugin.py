"""`pytest --ipu-sim`. Every pytest run loads this module, so it imports nothing heavy and does nothing unasked."""

from __future__ import annotations

import sys

import pytest

from ipu.sim import stand_ins

_HELP = "make `import popart` and `import poptorch` give ipu-deploy's simulator"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ipu").addoption("--ipu-sim", action="store_true", help=_HELP)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The last moment before a conftest.py can import either."""
    if early_config.known_args_namespace.ipu_sim:
        patch = pytest.MonkeyPatch()
        early_config.add_cleanup(patch.undo)
        patch.setenv("PYTHONPATH", stand_ins.python_path())
        patch.syspath_prepend(stand_ins.FOLDER)
        patch.delitem(sys.modules, "popart", raising=False)  # `import ipu` loads the SDK's, if that is enabled


def pytest_report_header(config: pytest.Config) -> list[str]:
    return ["ipu: popart and poptorch are simulated"] if config.getoption("--ipu-sim") else []
