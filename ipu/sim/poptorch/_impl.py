"""The private names of PopTorch's that optimum-graphcore imports. No model's class is changed here."""

from __future__ import annotations

from typing import Any


def unwrapModelIfNecessary(model: Any) -> None:
    pass


def rewrapModelIfNecessary(model: Any) -> None:
    pass
