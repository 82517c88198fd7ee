"""poptorch.testing."""

from __future__ import annotations

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Of tensors, or of tuples and lists of them."""
    if isinstance(ref, torch.Tensor):
        return torch.allclose(other, ref)
    return isinstance(other, type(ref)) and len(ref) == len(other) and all(map(allclose, ref, other))
