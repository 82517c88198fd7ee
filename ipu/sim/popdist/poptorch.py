"""popdist.poptorch. Scripts import it whether or not poprun started them."""

from __future__ import annotations

from typing import Any

from ipu.engine.errors import NotSimulated


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"popdist.poptorch.{name} is not in the simulator, whose PopTorch runs as one process")
