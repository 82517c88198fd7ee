"""The private name of PopTorch's that PopTorch Geometric imports."""

from __future__ import annotations

from typing import Iterator, Sequence

import torch


def combine_batch_tensors_gen(tensors: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Join the first tensors of all batches, then the second ones, and so on."""
    return map(torch.cat, zip(*tensors))
