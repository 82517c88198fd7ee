import os
from pathlib import Path

import pytest
from hypothesis import settings

from ipu.compiler import passes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
# Test graphs are tiny, and tests run side by side.
os.environ.setdefault("IPU_SIM_THREADS", "1")

passes.VERIFY = True


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="leave out slow tests and modules that need an extra")
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--core") and collection_path.match("test_*.py"):
        return "importorskip(" in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--core"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def _fail_if_skipped(config, report):
    if config.getoption("--no-skips") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    _fail_if_skipped(item.config, (yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    _fail_if_skipped(collector.config, (yield).get_result())


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def golden(shared):
    """Outputs recorded from upstream software."""
    return shared / "golden"
