"""The training config: a TOML file, read into these classes."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Dict, Literal, Optional, Tuple

import tomli
from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, StrictStr, with_config
from typing_extensions import Annotated

from ipu.errors import DataError
from ipu.jobs.validation import fill
from ipu.models.faster_rcnn.settings import Fraction, Number, Settings, Whole

MAX_BYTES = 2**16
_DROPS = (6, 8)  # the ninths of a run at which "step" falls tenfold, as in the usual 90,000-step COCO schedule
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Count = Annotated[Whole, Field(ge=1)]
_Pictures = Annotated[Whole, Field(ge=1, le=100_000)]
_Positive = Annotated[Number, Field(ge=1e-12)]
_Stage = Annotated[Literal["stem", "layer1", "layer2", "layer3", "layer4"], _ANY_CASE]


@dataclass(frozen=True)
class Data:
    """The pictures.

    Attributes:
        train: a dataset, in any format that `open_dataset` reads.
        train_images: its pictures' folder, if that is not in a customary place.
        validation: a dataset for AP. Its categories are matched to the training set's by name.
        validation_images: as `train_images`.
        shapes: instead of the paths, how many pictures of shapes to draw, as [training, validation].
        flip: mirror half of the pictures.
        smallest_zoom: shrink each picture by a random factor from this to 1.
        train_split: where one file or folder has several splits. By default `train`, but all of VOC and TFRecords.
        validation_split: the same, with `val`.
    """

    train: Optional[StrictStr] = None
    train_images: Optional[StrictStr] = None
    validation: Optional[StrictStr] = None
    validation_images: Optional[StrictStr] = None
    shapes: Optional[Tuple[_Pictures, _Pictures]] = None
    flip: StrictBool = True
    smallest_zoom: Annotated[Number, Field(ge=0.1, le=1)] = 1.0
    train_split: Optional[StrictStr] = None
    validation_split: Optional[StrictStr] = None


@dataclass(frozen=True)
class Model(Settings):
    """The network.

    Attributes:
        start: a ResNet or a Faster R-CNN, as a hub name, a folder or a file. A detector's layers are kept where their
            shapes fit.
        train_stages: the ResNet's stages that train, of `stem` and `layer1` to `layer4`. Batch norms are always frozen.
        image_size: height and width, in multiples of 32 up to 4,096. Pictures are scaled to fit, and padded.
        channels: the width of the feature pyramid.
        hidden: the width of the box head.
        anchor_sizes: one for each level of the pyramid, in pixels of the scaled picture.
        aspect_ratios: the anchors' heights over their widths.
        proposals: kept from each level before NMS, and from all levels after it.
        training_proposals: the same, in training.
        anchor_samples: anchors of each picture that the losses are taken on.
        box_samples: the same for boxes.
        max_detections: kept by the final NMS, which works within each class.
        score_threshold: for that NMS.
        nms_threshold: for that NMS.
        norm_epsilon: of the batch norms. Set it to 0 to start from torchvision's COCO weights.
    """

    start: StrictStr = "timm/resnet50.a1_in1k"
    train_stages: Tuple[_Stage, ...] = ("layer2", "layer3", "layer4")
    channels: Annotated[Whole, Field(ge=1, le=1024)] = 256
    hidden: Annotated[Whole, Field(ge=1, le=4096)] = 1024

    @property
    def settings(self) -> Settings:
        return Settings(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)})


@dataclass(frozen=True)
class Optimizer:
    """The update.

    Attributes:
        learning_rate: the peak rate. It is required.
        name: "sgd", "adam" or "egdd", which needs `weight_decay = 0` and takes no `max_norm` or `recompute`.
        momentum: for Adam, its beta1.
        weight_decay: for Adam, decoupled as in AdamW.
        max_norm: a limit on the gradients' norm. For SGD with momentum, PopART limits the velocity's instead.
        loss_scaling: keeps small gradients within float16. A power of two changes nothing in float32.
        schedule: "cosine" falls to 0, "step" falls tenfold at 2/3 and at 8/9 of the steps, and "constant" stays.
        warmup_steps: the rate rises in a line over these.
    """

    learning_rate: _Positive
    name: Annotated[Literal["sgd", "adam", "egdd"], _ANY_CASE] = "sgd"
    momentum: Annotated[Number, Field(ge=0, le=0.9999)] = 0.9
    weight_decay: Fraction = 1e-4
    max_norm: Optional[_Positive] = None
    loss_scaling: Annotated[Number, Field(ge=1e-6, le=2**24)] = 128.0
    schedule: Annotated[Literal["cosine", "step", "constant"], _ANY_CASE] = "cosine"
    warmup_steps: Annotated[Whole, Field(ge=0)] = 500


@dataclass(frozen=True)
class Training:
    """The run.

    Logging, a checkpoint and an evaluation also follow its last step.

    Attributes:
        steps: updates of the weights. It is required.
        batch: pictures in one step, over all replicas.
        micro_batch: pictures that pass through an IPU together.
        recompute: compute activations again in the backward pass, to save memory.
        precision: with "float16", the trained weights stay in float32.
        seed: fixes the new weights, the order of the pictures, their augmentation and the sampling.
        log_every: in steps.
        checkpoint_every: in steps.
        evaluate_every: in steps. The first evaluation compiles an inference model, and later ones reuse it.
    """

    steps: _Count
    batch: Annotated[Whole, Field(ge=1, le=65536)] = 16
    micro_batch: Annotated[Whole, Field(ge=1, le=256)] = 1
    recompute: StrictBool = False
    precision: Annotated[Literal["float32", "float16"], _ANY_CASE] = "float32"
    seed: Annotated[Whole, Field(ge=0)] = 0
    log_every: _Count = 20
    checkpoint_every: _Count = 500
    evaluate_every: _Count = 5000


@with_config(ConfigDict(extra="forbid"))  # in its sections too
@dataclass(frozen=True)
class Config:
    data: Data
    model: Model
    optimizer: Optimizer
    training: Training

    def learning_rate(self, step: int) -> float:
        """The rate of the step that follows `step` finished ones."""
        from ipu.builder import optimizers  # slow to import, and a config's mistakes should be told at once

        peak, schedule, steps = self.optimizer.learning_rate, self.optimizer.schedule, self.training.steps
        warmup = self.optimizer.warmup_steps + 1  # the peak follows the config's warm-up, and ends a schedule's
        if schedule == "cosine":
            return optimizers.cosine(peak, steps, warmup=warmup, overlap=True)(step)
        drops = [math.ceil(steps * ninths / 9) for ninths in _DROPS] if schedule == "step" else []
        return optimizers.piecewise(peak, drops, warmup=warmup)(step)

    def flat(self) -> Dict[str, object]:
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
    empty: Dict[str, object] = {section.name: {} for section in dataclasses.fields(Config)}
    config = fill(Config, {**empty, **table}, str(path))
    data, training, optimizer = config.data, config.training, config.optimizer
    rules = {
        "give either data.train or data.shapes.": (data.train is None) != (data.shapes is None),
        "data.shapes draws its own pictures, so leave the other paths out of [data].": not data.shapes
        or not (data.train_images or data.validation or data.validation_images or data.train_split),
        "data.validation_images needs data.validation.": data.validation or not data.validation_images,
        "data.validation_split needs data.validation.": data.validation or not data.validation_split,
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

    paths = {key: locate(value) for key, value in vars(data).items() if isinstance(value, str) and "split" not in key}
    start = config.model.start  # a hub name stays as it is
    model = dataclasses.replace(config.model, start=locate(start) if os.path.exists(locate(start)) else start)
    return dataclasses.replace(config, data=dataclasses.replace(data, **paths), model=model)  # type: ignore[arg-type]
