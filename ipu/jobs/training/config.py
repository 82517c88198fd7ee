"""The training config: a TOML file, read into these classes."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, Tuple

import tomli

from ipu.errors import DataError
from ipu.models.faster_rcnn.settings import Settings
from ipu.models.schema import fill, option

MAX_BYTES = 2**16
_DROPS = (2 / 3, 8 / 9)  # where the "step" schedule falls tenfold, as in the usual 90,000-step COCO schedule


@dataclass(frozen=True)
class Data:
    train: Optional[str] = None
    train_images: Optional[str] = None
    validation: Optional[str] = None
    validation_images: Optional[str] = None
    shapes: Optional[Tuple[int, int]] = option(None, low=1, high=100_000)
    flip: bool = True
    smallest_zoom: float = option(1.0, low=0.1, high=1)


@dataclass(frozen=True)
class Model(Settings):
    start: str = "timm/resnet50.a1_in1k"
    train_stages: Tuple[Literal["stem", "layer1", "layer2", "layer3", "layer4"], ...] = ("layer2", "layer3", "layer4")
    channels: int = option(256, low=1, high=1024)
    hidden: int = option(1024, low=1, high=4096)

    @property
    def settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float = option(low=1e-12)
    name: Literal["sgd", "adam", "egdd"] = "sgd"
    momentum: float = option(0.9, low=0, high=0.9999)
    weight_decay: float = option(1e-4, low=0, high=1)
    max_norm: Optional[float] = option(None, low=1e-12)
    loss_scaling: float = option(128.0, low=1e-6, high=2**24)  # a power of two changes nothing in float32
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup_steps: int = option(500, low=0)


@dataclass(frozen=True)
class Training:
    steps: int = option(low=1)
    batch: int = option(16, low=1, high=65536)
    micro_batch: int = option(1, low=1, high=256)
    recompute: bool = False
    precision: Literal["float32", "float16"] = "float32"
    seed: int = option(0, low=0)
    log_every: int = option(20, low=1)
    checkpoint_every: int = option(500, low=1)
    evaluate_every: int = option(5000, low=1)


@dataclass(frozen=True)
class Config:
    data: Data
    model: Model
    optimizer: Optimizer
    training: Training

    def learning_rate(self, step: int) -> float:
        """The rate of the step that follows `step` finished ones."""
        done, optimizer = step / self.training.steps, self.optimizer
        decay = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": 0.1 ** sum(done >= drop for drop in _DROPS),
            "constant": 1.0,
        }
        return optimizer.learning_rate * decay[optimizer.schedule] * min(1.0, (step + 1) / (optimizer.warmup_steps + 1))

    def flat(self) -> dict[str, object]:
        """Every value by its dotted key, as JSON would give it back."""
        return {
            f"{section}.{key}": list(value) if isinstance(value, tuple) else value
            for section, table in dataclasses.asdict(self).items()
            for key, value in table.items()
        }


def read_config(path: Path) -> Config:
    """Paths in the result are absolute. In the file, they start from the file's folder."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(
            f"{path} is over {MAX_BYTES // 1024} KiB. Give a TOML config, such as examples/train_coco.toml."
        )
    try:
        table = tomli.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not TOML in UTF-8: {error}. For the form, see examples/train_coco.toml.") from error
    config = fill(Config, table, str(path))
    data, training, optimizer = config.data, config.training, config.optimizer
    rules = {
        "give either data.train or data.shapes.": (data.train is None) != (data.shapes is None),
        "data.shapes draws its own pictures, so leave the other paths out of [data].": not data.shapes
        or not (data.train_images or data.validation or data.validation_images),
        "data.validation_images needs data.validation.": data.validation or not data.validation_images,
        "training.batch must be a multiple of training.micro_batch.": training.batch % training.micro_batch == 0,
        "EGDD takes no decay, clipping or recomputation. Set optimizer.weight_decay = 0, and leave out "
        "optimizer.max_norm and training.recompute.": optimizer.name != "egdd"
        or not (optimizer.weight_decay or optimizer.max_norm or training.recompute),
        "model.aspect_ratios needs at least one value.": config.model.aspect_ratios,
    }
    for rule, holds in rules.items():
        if not holds:
            raise DataError(f"{path}: {rule}")

    def locate(name: str) -> str:
        return os.path.abspath(path.parent / os.path.expanduser(name))

    paths = {key: locate(value) for key, value in vars(data).items() if isinstance(value, str)}
    start = config.model.start  # a hub name stays as it is
    model = dataclasses.replace(config.model, start=locate(start) if os.path.exists(locate(start)) else start)
    return dataclasses.replace(config, data=dataclasses.replace(data, **paths), model=model)  # type: ignore[arg-type]
