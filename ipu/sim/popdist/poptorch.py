"""popdist.poptorch. Scripts import it whether or not poprun started them, so it loads PopTorch only when used."""

from __future__ import annotations

from typing import Any

from ipu.engine.errors import NotSimulated


def __getattr__(name: str) -> Any:
    if name != "Options":
        raise NotSimulated(f"popdist.poptorch.{name} is not in the simulator")
    from ipu.sim.popdist.options import Options

    return Options
