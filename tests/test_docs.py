"""The manual: its examples run, its commands exist, and its reference has all that is public. MkDocs checks links."""

import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import onnxruntime
import pytest

pytest.importorskip("torch")  # some examples use it

from ipu.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
PUBLIC = (
    "builder builder.optimizers builder.masked compiler custom_ops data infeed jobs metrics models runtime testing "
    "torch weights"
)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def generate():
    return runpy.run_path(str(ROOT / "docs/hooks.py"))["on_page_markdown"]


@pytest.fixture(scope="module")
def reference(generate):
    return generate("\n".join(PAGES.values()))


@pytest.mark.slow
@pytest.mark.parametrize("page", [path for path in PAGES if blocks(PAGES[path], "python")], ids=lambda path: path.name)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(PAGES[page], "python")), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_walk_from_the_hub_to_a_server_gives_the_original_models_vectors(tmp_path, monkeypatch):
    serving = pytest.importorskip("support.serving")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    page = PAGES[ROOT / "docs/try/walk.md"]
    (*steps, serve), (client,), names = blocks(page, "sh"), blocks(page, "py"), {}
    subprocess.run(["sh", "-ec", "".join(steps)], check=True)
    assert serve.startswith("ipu serve ")
    with serving.process(*shlex.split(serve)[2:]) as (_, endpoint):
        serving.until(lambda: endpoint.call("/v2/health/ready")[0] == 200)
        exec(client.replace("http://127.0.0.1:8000", endpoint.url), names)

    original = onnxruntime.InferenceSession("minilm/onnx/model.onnx")
    (expected,) = original.run(None, {name: np.array([row]) for name, row in names["rows"].items()})
    np.testing.assert_allclose(np.reshape(names["vectors"]["data"], names["vectors"]["shape"]), expected, atol=0.03)


def test_shell_examples_use_real_commands_and_options():
    script = "\n".join(block for text in PAGES.values() for block in blocks(text, "sh")).replace("\\\n", " ")
    calls = re.findall(r"^(?:ipu|\./run_ipu\.sh(?: +--\S+ +[^-\s]\S*)*) +([a-z][^#\n|>]*)", script, re.MULTILINE)
    assert len(calls) > 20
    for words in map(str.split, calls):
        if words[0] in ("test", "help", "sim", "demo"):  # these pass their options on
            continue
        command = main
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        known = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}, words


def test_pages_and_files_that_are_named_outside_the_sites_links_exist():
    folders = ("benchmarks", "builder", "custom_ops", "examples", "ipu", "models", "tests")
    sources = [path for folder in folders for kind in ("*.py", "*.?pp") for path in (ROOT / folder).rglob(kind)]
    text = " ".join([*PAGES.values(), *(path.read_text(encoding="utf-8") for path in [*sources, ROOT / "run_ipu.sh"])])
    named = re.findall(r"\bdocs/[\w/-]+\.md", text)
    named += re.findall(rf"`((?:{'|'.join(folders)})/[\w/.]+)`", " ".join(PAGES.values()))
    assert len(named) > 30
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_included_files_are_spelt_as_mkdocs_reads_them():
    """A formatter may take the line for Python, and MkDocs then shows it in place of the file."""
    lines = re.findall(r"^--8.*", "\n".join(PAGES.values()), re.MULTILINE)
    assert lines and all(re.fullmatch(r'--8<-- "[\w/.]+"', line) for line in lines)


@pytest.mark.parametrize("module", ["ipu", *(f"ipu.{name}" for name in PUBLIC.split())])
def test_every_public_name_has_an_entry_in_the_reference(module, reference):
    entries, found = set(re.findall(r"\{#ipu[\w.]*\.(\w+)\}", reference)), importlib.import_module(module)
    assert [name for name in found.__all__ if name not in entries or not hasattr(found, name)] == []


@pytest.mark.parametrize(
    ("directive", "expected"),
    [
        ("commands", "### ipu eval coco\n\n```text\nipu eval coco [OPTIONS] ANNOTATIONS DETECTIONS\n```"),
        ("commands", "| `--ipus N|auto` | IPUs to split each replica over"),
        ("ipu.load", "load(folder: PathLike, *, trust_ops: bool = False) -> Bundle"),
        ("ipu.load", "\n- `trust_ops`: compile and load the C++ of the user's ops that the bundle carries. That runs"),
        ("ipu.Session", "`.weights()`\n:   The present value"),
        ("ipu.compiler.Plan", "\n- `capacity`: bytes on one IPU\n"),
        ("ipu.data.Sample", "\n- `labels`: int32 positions"),
        ("text ipu.jobs.training.config.Model", "- `image_size = (800, 800)`: height and width"),
    ],
)
def test_the_reference_is_written_from_the_code(generate, directive, expected):
    assert expected in generate(f"::: {directive}")


def test_the_commands_are_grouped_as_the_manual_is():
    chapters = re.findall(r"^  - ([\w ]+):$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.MULTILINE)
    shown = re.findall(r"^([\w ]+):$", main.get_help(click.Context(main)), re.MULTILINE)
    assert [*shown[1:], "Reference"] == chapters


def test_the_manuals_dotted_names_need_only_import_ipu():
    names = "ipu.instances.current, ipu.compiler.Plan, ipu.runtime.Device, ipu.sim.popart.Builder"
    subprocess.run([sys.executable, "-c", f"import ipu; {names}"], check=True)
