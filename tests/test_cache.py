"""The caches of ops and engines, and `ipu cache`."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import ipu
from ipu import cache
from ipu.cli import main
from ipu.limits import byte_limit
from support import fake_sdk


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_CACHE", str(tmp_path / "cache"))
    for name in ("POPART_CACHE_DIR", "IPU_CACHE_LIMIT"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


def ipu_cache(*arguments):
    result = CliRunner().invoke(main, ["cache", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def engine(number, size=1000):
    home = cache.folder("engines") / f"{number:016x}"
    with cache.lent(home):
        if not (home / "1.popef").exists():
            (home / "1.popef").write_bytes(bytes(size))
    return home


def library(builds):
    def produce(home):
        builds.append(home)
        (home / "ops.so").write_bytes(b"library")

    return cache.built(cache.folder("ops") / f"host-{'0' * 24}", produce) / "ops.so"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 3),
        lambda path: path.write_bytes(b"LIBRARY"),
        lambda path: path.unlink(),
        lambda path: path.with_name(".contents.json").write_text("[1"),
        lambda path: path.with_name(".contents.json").unlink(),
    ],
    ids=["cut short", "same size", "gone", "damaged list", "no list"],
)
def test_a_damaged_entry_is_built_again_and_a_whole_one_is_not(damage):
    builds = []
    damage(library(builds))
    assert library(builds).read_bytes() == library(builds).read_bytes() == b"library" and len(builds) == 2


def test_popart_never_sees_an_engine_that_was_cut_short(tmp_path):
    program = """
import glob, os, ipu
with ipu.builder.Graph() as graph:
    y = ipu.builder.placeholder("float32", [], "x") + 1
for cut in (False, True, False):
    assert ipu.Session(graph, y).run({"x": 1}) == 2
    if cut:
        os.truncate(*glob.glob("engines/*/*.popef"), 4)
"""
    variables = {**os.environ, **fake_sdk.enabled(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)
    assert len((tmp_path / "compiled").read_text().split()) == 2


def test_the_engine_of_a_compile_that_failed_is_not_trusted():
    home = cache.folder("engines") / ("0" * 16)
    with pytest.raises(KeyboardInterrupt), cache.lent(home):
        (home / "1.popef").write_bytes(b"half")
        raise KeyboardInterrupt
    with cache.lent(home):
        assert not (home / "1.popef").exists()


def test_the_least_recently_used_go_when_the_limit_is_passed(monkeypatch):
    monkeypatch.setenv("IPU_CACHE_LIMIT", "3.5kB")
    homes = [engine(number) for number in range(3)]
    for number, home in enumerate(homes):
        os.utime(home / ".contents.json", (number, number))
    homes.append(engine(0) and engine(3))
    assert [home.exists() for home in homes] == [True, False, True, True]
    large = engine(4, 10_000)
    assert [entry.path for entry in cache.entries()] == [large]


def test_clearing_keeps_what_is_in_use_and_what_is_not_ours(root):
    used, unused = library([]), engine(1)
    own = [root / "notes.txt", root / "engines/mine/1.popef", root / "engines" / ("a" * 16) / "thesis.tex"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    listed = json.loads(ipu_cache("--json"))
    assert {row["path"]: row["bytes"] for row in listed["entries"]} == {str(used.parent): 7, str(unused): 1000}
    assert "1007 B in all; the limit is 20.0 GiB" in ipu_cache()
    assert json.loads(ipu_cache("clear", "--kind", "ops", "--json").splitlines()[-1])["freed"] == 0
    assert "Freed 1000 B" in ipu_cache("clear")
    assert used.exists() and not unused.exists() and all(path.exists() for path in own)


def test_what_a_killed_process_used_can_be_cleared(root):
    program = """
import os
from ipu import cache
cache.built(cache.folder("ops") / ("sdk-" + "0" * 24), lambda home: (home / "ops.so").write_text("12345"))
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "Freed 5 B" in ipu_cache("clear") and os.listdir(root / "ops") == []


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("500MB", 5 * 10**8), ("1.5 GiB", 3 << 29), ("2g", 2 << 30), ("", 7)]
)
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("IPU_CACHE_LIMIT", text)
    assert byte_limit("IPU_CACHE_LIMIT", 7) == size


@pytest.mark.parametrize("text", ["-1", "1,5GB", "lots"])
def test_a_wrong_limit_is_refused_before_building(monkeypatch, text):
    monkeypatch.setenv("IPU_CACHE_LIMIT", text)
    builds = []
    with pytest.raises(ipu.Error, match="IPU_CACHE_LIMIT.*not a size"):
        library(builds)
    assert not builds
