"""Jobs: each puts a network, a Session and files together. They are imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["Boxes", "Detector", "LanguageModel", "Transcriber"]

_HOMES = {"Boxes": "detector", "Detector": "detector", "LanguageModel": "scoring", "Transcriber": "transcription"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ipu.jobs' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ipu.jobs.{_HOMES[name]}"), name)
