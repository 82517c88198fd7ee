"""A folder for Python's path, in which `popart`, `poptorch`, `popdist` and Graphcore's `bF` are the simulator's."""

from __future__ import annotations

import os
from pathlib import Path

FOLDER = str(Path(__file__).parent)


def python_path() -> str:
    """PYTHONPATH with the folder ahead of any SDK. Child processes inherit it."""
    return os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))
