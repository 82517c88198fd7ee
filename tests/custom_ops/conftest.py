import ctypes
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from ipu.cli import main
from ipu.custom_ops import shared as stand_in


@pytest.fixture(scope="session")
def shell(tmp_path_factory):
    """Runs a command in a folder of its own, in a shell that has been set up for the stand-in. Returns the folder."""
    exports, folder = CliRunner().invoke(main, ["build-ops", "--env"]).stdout, tmp_path_factory.mktemp("own")

    def run(command):
        script = f'{exports}\nSOURCES="$1"\n{command}'
        sources = Path(__file__).parent / "own_build"
        done = subprocess.run(["sh", "-c", script, "sh", sources], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return folder

    return run


@pytest.fixture(scope="session")
def loaded_for_good(shell):
    """own_build/ops.cpp, built and loaded as on a pod. It cannot be unloaded, so it is hidden from other tests."""
    folder = shell('g++ -std=c++14 -fPIC -shared "$SOURCES/ops.cpp" -lpopart -lpoplar -lpopops -lpopnn -o ops.so')
    ctypes.cdll.LoadLibrary(folder / "ops.so")
    find = stand_in.loaded
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in, "loaded", list)
        yield find


@pytest.fixture
def own_library(loaded_for_good, monkeypatch):
    monkeypatch.setattr(stand_in, "loaded", loaded_for_good)
