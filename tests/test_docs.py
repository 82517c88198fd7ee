"""The manual: its examples run, its commands exist, its links lead somewhere, and it names all that is public."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

pytest.importorskip("torch")  # some examples use it

from ipu.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PUBLIC = (
    "builder builder.optimizers builder.masked compiler custom_ops data infeed jobs metrics models runtime testing "
    "torch weights"
)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def each_page(paths):
    return pytest.mark.parametrize("page", list(paths), ids=lambda path: path.name)


@pytest.mark.slow
@each_page(path for path, text in PAGES.items() if blocks(text, "python"))
def test_python_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(PAGES[page], "python")), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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


@each_page(PAGES)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page])
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", ["ipu", *(f"ipu.{name}" for name in PUBLIC.split())])
def test_public_names_exist_and_are_in_the_manual(module):
    words, found = set(re.findall(r"\w+", " ".join(PAGES.values()))), importlib.import_module(module)
    assert [name for name in found.__all__ if name not in words or not hasattr(found, name)] == []


def test_the_manuals_dotted_names_need_only_import_ipu():
    names = "ipu.instances.current, ipu.compiler.Plan, ipu.runtime.Device, ipu.sim.popart.Builder"
    subprocess.run([sys.executable, "-c", f"import ipu; {names}"], check=True)
