"""What a Faster R-CNN's weights do not say about it. The defaults are torchvision's, but for the fixed canvas."""

from dataclasses import dataclass
from typing import Tuple

from pydantic import ConfigDict, Field, with_config
from typing_extensions import Annotated

STRIDES = (4, 8, 16, 32)  # of the levels that boxes are pooled from; proposals also use a fifth, at 64
MAX_SIDE = 4096

# Strict, so that neither text nor true passes for a number. Limits apply to what is read from a file.
Whole = Annotated[int, Field(strict=True, lt=2**63)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False, lt=2**63)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
_Side = Annotated[Whole, Field(ge=64, le=MAX_SIDE, multiple_of=STRIDES[-1])]
_Anchor = Annotated[Number, Field(ge=2)]
_Boxes = Annotated[Whole, Field(ge=1, le=20_000)]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Settings:
    """Counts are for one picture. Those of proposals apply to each level before NMS, and to all after it."""

    image_size: Tuple[_Side, _Side] = (800, 800)
    anchor_sizes: Tuple[_Anchor, _Anchor, _Anchor, _Anchor, _Anchor] = (32, 64, 128, 256, 512)
    aspect_ratios: Tuple[Annotated[Number, Field(ge=0.02, le=50)], ...] = (0.5, 1.0, 2.0)
    proposals: _Boxes = 1000
    training_proposals: _Boxes = 2000
    anchor_samples: Annotated[Whole, Field(ge=2)] = 256
    box_samples: Annotated[Whole, Field(ge=4)] = 512
    max_detections: _Boxes = 100
    score_threshold: Fraction = 0.05
    nms_threshold: Fraction = 0.5
    norm_epsilon: Fraction = 1e-5
