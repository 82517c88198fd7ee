"""Build, check, split, simulate and launch models for Graphcore IPUs."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ipu import moved, sdk
from ipu.errors import Error
from ipu.nested import NestedMap

__version__ = "0.1.0"
__all__ = ["Bundle", "Error", "Generator", "InferenceSession", "NestedMap", "Session", "compile", "load"]

# Imported on first use, so that `import ipu` and `ipu --help` stay quick.
_HOMES = {"Session": "runtime", "Bundle": "compiler", "compile": "compiler", "load": "compiler"}
_HOMES.update(Generator="jobs.generation", InferenceSession="runtime.inference_session")
_SUBPACKAGES = (
    "builder compiler custom_ops data infeed instances jobs metrics models onnxruntime runtime sim testing torch "
    "weights"
).split()

# ONNX Runtime would start a thread to upload usage data, and a forked child would wait for that thread at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
moved.install()
sdk.import_before_onnx()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ipu.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return importlib.import_module(f"ipu.{name}")
    raise AttributeError(f"module 'ipu' has no attribute {name!r}")
