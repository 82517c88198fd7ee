"""`import ipu.onnxruntime as ort`: ONNX Runtime's own module, with our InferenceSession in place of its own."""

from __future__ import annotations

from typing import Any

import onnxruntime

from ipu.runtime.inference_session import PROVIDER, InferenceSession

__all__ = ["InferenceSession", "get_available_providers"]


def get_available_providers() -> list[str]:
    """The CPU's is listed since scripts look for it before they ask for it."""
    return [PROVIDER, "CPUExecutionProvider"]


def __getattr__(name: str) -> Any:
    if name == "__path__":  # or Python would import ONNX Runtime's modules again, as ours
        raise AttributeError(name)
    return getattr(onnxruntime, name)
