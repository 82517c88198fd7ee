"""The compile step: its cache, its messages, and the commands it gives an SDK."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from click.testing import CliRunner

import ipu
from ipu import custom_ops
from ipu.cli import main
from ipu.custom_ops import library, native
from ipu.files import cache_dir

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "custom_op"
BOX = np.float32([[0, 0, 2, 3]])

# Records its arguments, a line each, and writes its output slowly enough for a second process to arrive.
FAKE_TOOL = """#!/bin/sh
printf '%s\\n' "${0##*/}" "$@" "" >> "$CALLS"
if [ "${0##*/}" = "$FAIL" ]; then echo "codelets.cpp:3:1: error: expected ';'" >&2; exit 1; fi
while [ "$1" != -o ]; do shift; done
: > "$2"; sleep "${DELAY:-0}"; echo built > "$2"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, but for the stand-in itself, which is slow to build. No op is loaded."""
    custom_ops.build(sdk=False)
    ops = tmp_path / "cache" / "ops"
    ops.mkdir(parents=True)
    for built in (cache_dir() / "ops").glob("stand-in-*[!k]"):
        (ops / built.name).symlink_to(built)
    monkeypatch.setenv("IPU_CACHE", str(ops.parent))
    monkeypatch.setattr(library, "_providers", {})
    return ops


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(EXAMPLE, tmp_path / "my é op"))


@pytest.fixture
def sdk(tmp_path, cache, monkeypatch):
    """Enables an SDK whose popc and g++ only record. Returns a function that lists their calls."""
    tools, calls = tmp_path / "sdk", tmp_path / "calls"
    tools.mkdir()
    calls.touch()
    for name in ("popc", "g++"):
        (tools / name).write_text(FAKE_TOOL)
        (tools / name).chmod(0o755)
    monkeypatch.delenv("CXX", raising=False)
    for name, value in {"PATH": f"{tools}:{os.environ['PATH']}", "POPLAR_SDK_ENABLED": tools, "CALLS": calls}.items():
        monkeypatch.setenv(name, str(value))
    return lambda: [call.split("\n") for call in calls.read_text(encoding="utf-8").split("\n\n") if call]


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def area():
    return custom_ops.HostOp("com.example", "BoxArea", {}, [(BOX.shape, BOX.dtype)]).run([BOX])[0].item()


@pytest.mark.slow
def test_an_edited_codelet_is_rebuilt_and_takes_over(cache, folder, tmp_path, monkeypatch):
    (tmp_path / "codelets.cpp").write_text("#error The working folder is not the op's.")
    monkeypatch.chdir(tmp_path)
    assert custom_ops.folder_of("com.example", "BoxArea") is None
    first = custom_ops.load(folder.name)
    assert (first.ops, custom_ops.folder_of("com.example", "BoxArea"), area()) == (
        (("com.example", "BoxArea"),),
        folder,
        6,
    )
    edit(folder / "codelets.cpp", "width * height", "width + height")
    second = custom_ops.load(folder)
    assert (second.digest != first.digest, area()) == (True, 5)


def test_a_host_library_exports_no_sdk_name():
    """So it can share a process with the real Poplar."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", custom_ops.build(sdk=False).path], text=True)
    assert {line.split()[-1][:9] for line in listing.splitlines()} == {"ipu_host_"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int x = ;", r"(?s)g\+\+ failed.*op\.cpp:1:9: error: expected primary-expression(?!.*stand-in)"),
        ("#include <popsparse/MatMul.hpp>", "The host stand-in does not have popsparse/MatMul.hpp"),
        (
            "#include <popops/Zero.hpp>\nvoid f(poplar::Graph &g) { g.addFunction({}); popops::pad(g); }",
            "The host stand-in does not have poplar::Graph::addFunction, popops::pad",
        ),
        (
            "#include <popart/popx/opx.hpp>\nstruct X : popart::popx::Opx { void f() { getInView(0); } };",
            "(?s)'getInView' was not declared.*If the SDK has this name, then the host stand-in does not",
        ),
        ("int missing(); int x = missing();", "undefined reference to `missing"),
        ("int x;", "registers no op"),
    ],
)
def test_compile_errors(cache, tmp_path, source, message):
    (tmp_path / "op.cpp").write_text(source)
    with pytest.raises(ipu.Error, match=message):
        custom_ops.build(tmp_path)
    assert not list(cache.glob(".*"))


@pytest.mark.parametrize(("name", "message"), [("absent", "is not a folder"), ("", "has no .cpp file")])
def test_a_folder_without_an_op(tmp_path, name, message):
    result = CliRunner().invoke(main, ["build-ops", str(tmp_path / name)])
    assert (result.exit_code, message in result.output) == (1, True)


def test_no_compiler(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ipu.Error, match=r"need a C\+\+ compiler, and g\+\+ was not found.*apt install"):
        custom_ops.build(sdk=False)


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IPU_CACHE", str(tmp_path / "file"))
    with pytest.raises(ipu.Error, match="Set IPU_CACHE to a writable folder"):
        custom_ops.build(sdk=False)


def test_the_command_builds_our_op():
    built = json.loads(CliRunner().invoke(main, ["build-ops", "--sim", "--json"]).stdout)
    assert (built["target"], built["ops"]) == ("sim", ["ai.graphcore.Nms", "ai.graphcore.nms"])
    assert Path(built["path"]).is_file()


def test_sdk_commands(sdk):
    """popc as in PopTorch's CodeletsCompilation.cpp; g++ as in PopART's docs/popart/custom_ops.rst."""
    built = custom_ops.build()
    popc, compiler = sdk()
    sources = {path.name for path in built.source.glob("*.cpp")}
    codelets = {name for name in sources if name.endswith("_codelets.cpp")}

    def files(call):
        return {Path(word).name for word in call if word.endswith(".cpp")}

    assert (popc[:2], files(popc), Path(popc[-1]).name) == (["popc", "-O3"], codelets, "codelets.gp")
    assert (compiler[0], files(compiler)) == ("g++", sources - codelets)
    assert {"-std=c++14", "-shared", "-fPIC", "-DONNX_NAMESPACE=onnx"} <= set(compiler)
    assert {"-lpopart", "-lpoplar", "-lpopops", "-lpoputil"} <= set(compiler[compiler.index("-o") :])
    assert not [word for word in popc + compiler if "custom_ops/host" in word or "-march" in word]
    precompiled = built.path.with_name("codelets.gp")
    assert f'-DIPU_CODELETS="{precompiled}"' in compiler
    assert precompiled.read_text() == built.path.read_text() == "built\n"
    assert (built.sdk, built.ops) == (True, (("ai.graphcore", "Nms"), ("ai.graphcore", "nms")))


def test_loading_for_the_sdk(sdk, folder, monkeypatch):
    with pytest.raises(ipu.Error, match="Cannot load a compiled op"):
        custom_ops.load(folder)
    opened = []
    monkeypatch.setattr(native, "open_library", opened.append)
    assert [custom_ops.load(folder).path] == opened
    assert custom_ops.folder_of("com.example", "BoxArea") == folder


def test_an_op_that_only_the_sdk_can_build(sdk, folder, monkeypatch):
    """Its shapes come from popart.Builder, and the planner counts it as free."""
    monkeypatch.setattr(native, "open_library", lambda path: None)
    custom_ops.load(folder)
    monkeypatch.setenv("FAIL", "g++")
    popart = Mock(popart_exception=LookupError)
    monkeypatch.setattr(ipu.sdk, "import_popart", lambda: popart)
    builder = popart.Builder()
    builder.customOp.return_value = ["y", "z"]
    builder.getTensorShape.side_effect = {"y": [3], "z": []}.get
    builder.getTensorDtypeString.side_effect = {"y": "float32", "z": "int32"}.get
    request = "com.example", "BoxArea", {"offset": 1.0}, [((3, 4), np.float16)]

    assert custom_ops.infer(*request, outputs=2) == [((3,), np.float32), ((), np.int32)]
    builder.customOp.assert_called_once_with("BoxArea", 1, "com.example", [builder.addInputTensor()], request[2], 2)
    with pytest.warns(UserWarning, match="estimates leave it out"):
        assert custom_ops.estimate(*request)["cycles"] == 0
    builder.getTensorShape.side_effect = LookupError("y is not an known tensor")
    with pytest.raises(ipu.Error, match="must come from a popart::RegisterShapeInferenceFunction"):
        custom_ops.infer(*request)


def test_what_makes_a_new_build(sdk, folder, tmp_path, monkeypatch):
    def rebuilds():
        before = len(sdk())
        custom_ops.build(folder)
        return len(sdk()) > before

    (folder / "op.cpp").write_text('#include "parts/a.inl"\n' + (folder / "op.cpp").read_text())
    (folder / "parts").mkdir()
    (folder / "parts" / "a.inl").write_text('#include "../../shared.h"')
    (tmp_path / "shared.h").write_text("// 1")
    assert rebuilds()
    (folder / "op.cpp").touch()
    (folder / "notes.txt").write_text("not a source")
    (folder / ".#op.cpp").symlink_to("an editor's lock")
    assert not rebuilds()
    (tmp_path / "shared.h").write_text("// 2")
    assert rebuilds()
    monkeypatch.setenv("IPU_CXXFLAGS", "-g")
    assert rebuilds()
    assert "-g" in sdk()[-1]
    os.utime(tmp_path / "sdk" / "popc", (0, 0))
    assert rebuilds()
    with pytest.raises(ipu.Error, match=r"includes \.\./shared\.h. To go in a bundle"):
        custom_ops.source_files(folder)


def test_a_windows_editors_files_are_read_alike(sdk, folder):
    path = folder / "codelets.cpp"
    path.write_bytes(b"\xef\xbb\xbf#include <poplar/Vertex.hpp>\r\n// caf\xe9\r\n")
    path.rename(folder / "Codelets.CPP")
    custom_ops.build(folder)
    assert str(folder / "Codelets.CPP") in sdk()[0]


def test_a_failed_build_leaves_nothing(sdk, cache, monkeypatch):
    monkeypatch.setenv("FAIL", "popc")
    with pytest.raises(ipu.Error, match="popc failed with status 1:\ncodelets.cpp:3:1: error"):
        custom_ops.build()
    assert not [path for path in cache.iterdir() if path.is_dir() and not path.is_symlink()]
    monkeypatch.delenv("FAIL")
    assert custom_ops.build().path.is_file()


def test_an_sdk_without_popc(sdk, tmp_path):
    (tmp_path / "sdk" / "popc").unlink()
    with pytest.raises(ipu.Error, match="popc is not on PATH"):
        custom_ops.build()


def test_processes_that_start_together_build_once(sdk, monkeypatch):
    monkeypatch.setenv("DELAY", "0.5")
    command = [sys.executable, "-c", "import ipu; print(ipu.custom_ops.build().path.read_text(), end='')"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == [b"built\n"] * 3
    assert [call[0] for call in sdk()] == ["popc", "g++"]


@pytest.mark.slow
def test_the_examples_test_passes():
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE]).returncode == 0
