"""What a Faster R-CNN's weights do not say about it. The defaults are torchvision's, but for the fixed canvas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Tuple

from ipu.models.schema import option

STRIDES = (4, 8, 16, 32)  # of the levels that boxes are pooled from; proposals also use a fifth, at 64
MAX_SIDE = 4096


@dataclass(frozen=True)
class Settings:
    """Counts are for one picture. Those of proposals apply to each level before NMS, and to all after it."""

    image_size: Tuple[int, int] = option((800, 800), low=64, high=MAX_SIDE, step=STRIDES[-1])
    anchor_sizes: Tuple[float, float, float, float, float] = option((32, 64, 128, 256, 512), low=2)
    aspect_ratios: Tuple[float, ...] = option((0.5, 1.0, 2.0), low=0.02, high=50)
    proposals: int = option(1000, low=1, high=20_000)
    training_proposals: int = option(2000, low=1, high=20_000)
    anchor_samples: int = option(256, low=2)
    box_samples: int = option(512, low=4)
    max_detections: int = option(100, low=1, high=20_000)
    score_threshold: float = option(0.05, low=0, high=1)
    nms_threshold: float = option(0.5, low=0, high=1)
    norm_epsilon: float = option(1e-5, low=0, high=1)
