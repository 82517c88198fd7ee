"""The levels of PopTorch's logs. The simulator writes none."""

from __future__ import annotations


def setLogLevel(level: str | int) -> None:
    pass


def setPopartLogLevel(level: str) -> None:
    pass
