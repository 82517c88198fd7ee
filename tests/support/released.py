"""What tests/released holds of release 0.1.0."""

import json
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "released"
SURFACE = json.loads((FOLDER / "surface.json").read_text(encoding="utf-8"))
PAGES = sorted(path.stem for path in FOLDER.glob("manual/*.txt"))
TORCH_PAGES = ["importing", "simulator"]


def run_page(page, folder):
    """Run the examples of one page of the manual, in order, as one script."""
    (folder / "page.py").write_bytes((FOLDER / "manual" / f"{page}.txt").read_bytes())
    return subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
