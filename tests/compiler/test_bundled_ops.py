"""A bundle with a user's op."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.custom_ops import library

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op"


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """A bundle whose op this process has forgotten, and whose original sources are gone."""
    monkeypatch.setattr(library, "_providers", {})
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    ipu.custom_ops.load(source)
    with bF.Graph() as graph:
        boxes = bF.relu(bF.placeholder("float32", [2, 4], "boxes"))
        (areas,) = bF.get_builder().customOp("BoxArea", 1, "com.example", [boxes.name], {"offset": 0.0})
    ipu.compile(graph, {"areas": areas}, ipus=2).save(tmp_path / "bundle")
    assert ipu.load(tmp_path / "bundle").plan.fits  # these very sources are loaded, so no trust is needed
    shutil.rmtree(source)
    library._providers.clear()
    return tmp_path / "bundle"


def test_nothing_is_compiled_without_trust(bundle, monkeypatch):
    monkeypatch.setattr(library, "build", lambda *args, **options: pytest.fail("the op was built"))
    with pytest.raises(ipu.Error, match="C\\+\\+ for com.example.BoxArea.*trust_ops=True"):
        ipu.load(bundle)


def test_with_trust_another_process_runs_it(bundle, tmp_path):
    assert sorted(path.name for path in (bundle / "ops/0").iterdir()) == ["codelets.cpp", "op.cpp"]
    np.savez(tmp_path / "in.npz", boxes=[[0, 0, 2, 3], [1, 1, 5, 6], [0, 0, 1, 1]])
    arguments = ["run", bundle, "--input", "in.npz", "--output", "out.npz", "--device", "sim", "--trust-ops"]
    subprocess.run([sys.executable, "-m", "ipu", *arguments], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npz")["areas"].tolist() == [6, 20, 1]


@pytest.mark.parametrize(("name", "message"), [("op.cpp", "op.cpp has"), ("more.cpp", "more.cpp is not listed")])
def test_changed_sources_are_refused_even_with_trust(bundle, name, message):
    (bundle / "ops/0" / name).write_text("int changed;")
    with pytest.raises(ipu.Error, match=message):
        ipu.load(bundle, trust_ops=True)
