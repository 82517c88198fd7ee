import ctypes
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from ipu.cli import main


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
def own_library(shell):
    """own_build/ops.cpp, built and loaded as on a pod."""
    folder = shell('g++ -std=c++14 -fPIC -shared "$SOURCES/ops.cpp" -lpopart -lpoplar -lpopops -lpopnn -o ops.so')
    return ctypes.cdll.LoadLibrary(folder / "ops.so")
