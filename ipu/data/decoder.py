"""Detection records in the layout of TensorFlow's Model Garden."""

from __future__ import annotations

from typing import Any

import farmhash
import numpy as np

from ipu.data.example import Features
from ipu.data.pixels import decode_image, decode_mask
from ipu.errors import DataError, ShapeError

BOX_KEYS = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
_COCO_80_IDS = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])
_SOURCE_ID_BUCKETS = 2**22 - 1


class TfExampleDecoder:
    """Decodes a detection record as the Model Garden's class of this name does, into NumPy arrays.

    Args:
        coco91_to_80: renumber COCO's 80 used ids as 0 to 79, and drop objects with any other id.
        include_mask: also decode each object's PNG mask. It cannot be combined with `coco91_to_80`.
        regenerate_source_id: derive `source_id` from TensorFlow's hash of the picture, whatever the record says.
        mask_binarize_threshold: mask values above it become 1, and the others 0.

    Unlike a `Sample`'s, its boxes are ymin, xmin, ymax, xmax as fractions of the picture. It differs from the Model
    Garden in two ways. A missing area comes from the picture's real size, so it is never negative. JPEGs are decoded
    with the accurate DCT, like TensorFlow's `dct_method="INTEGER_ACCURATE"`.
    """

    def __init__(
        self,
        coco91_to_80: bool | None = False,
        include_mask: bool = False,
        regenerate_source_id: bool = False,
        mask_binarize_threshold: float | None = None,
    ) -> None:
        if coco91_to_80 and include_mask:
            raise ShapeError("TfExampleDecoder: include_mask cannot be combined with coco91_to_80. Drop one.")
        self._coco91_to_80 = coco91_to_80
        self._include_mask = include_mask
        self._regenerate_source_id = regenerate_source_id
        self._mask_binarize_threshold = mask_binarize_threshold

    def decode(self, serialized_example: bytes) -> dict[str, Any]:
        """`source_id`, `image`, `height`, `width` and the `groundtruth_*` arrays. Safe across threads.

        Those are `groundtruth_classes`, `_boxes`, `_area` and `_is_crowd`, and with `include_mask` also
        `_instance_masks` and `_instance_masks_png`.
        """
        features = Features(serialized_example)
        encoded = features.required("image/encoded", "bytes")
        image = decode_image(encoded, "image/encoded")
        height, width = stored_size(features) or image.shape[:2]
        # Stored sizes are believed even when wrong, but a missing area never depends on them.
        objects = read_objects(features, image.shape[0] * image.shape[1])
        if self._coco91_to_80:
            known = np.isin(objects["classes"], _COCO_80_IDS)
            objects = {key: values[known] for key, values in objects.items()}
            objects["classes"] = np.searchsorted(_COCO_80_IDS, objects["classes"])
        if self._include_mask:
            objects.update(self._masks(features, (height, width)))
        return {
            "source_id": self._source_id(features, encoded),
            "image": image,
            "height": np.int64(height),
            "width": np.int64(width),
            **{f"groundtruth_{key}": values for key, values in objects.items()},
        }

    def _source_id(self, features: Features, encoded: bytes) -> str:
        if self._regenerate_source_id:
            return hashed_source_id(encoded)
        if features.optional("image/source_id", "bytes") is None:
            raise DataError("the record has no 'image/source_id'. Pass regenerate_source_id=True to derive one.")
        return features.text("image/source_id") or hashed_source_id(encoded)

    def _masks(self, features: Features, size: tuple[int, int]) -> dict[str, np.ndarray]:
        pngs = features.values("image/object/mask", "bytes")
        decoded = [decode_mask(png, f"image/object/mask {index}") for index, png in enumerate(pngs)]
        if len(shapes := {mask.shape for mask in decoded}) > 1:
            raise DataError(f"the masks differ in size: {sorted(shapes)}.")
        masks = np.array(decoded, np.float32) if decoded else np.zeros((0, *size), np.float32)
        if self._mask_binarize_threshold is not None:
            masks = (masks > self._mask_binarize_threshold).astype(np.float32)
        return {"instance_masks": masks, "instance_masks_png": np.array(pngs, dtype=object)}


def hashed_source_id(encoded: bytes) -> str:
    """What `tf.strings.to_hash_bucket_fast` makes of a picture's bytes."""
    return str(farmhash.Fingerprint64(encoded) % _SOURCE_ID_BUCKETS)


def stored_size(features: Features) -> tuple[int, int] | None:
    """(height, width), unless the record lacks either."""
    height, width = (int(features.optional(f"image/{side}", "int64", -1)) for side in ("height", "width"))
    return (height, width) if min(height, width) >= 0 else None


def read_objects(features: Features, pixels: int) -> dict[str, np.ndarray]:
    """Classes, boxes (ymin, xmin, ymax, xmax as fractions), crowd flags and areas of a picture of `pixels`."""
    count = len(features.values(BOX_KEYS[0], "float"))
    boxes = np.stack([per_object(features, key, "float", count) for key in BOX_KEYS], axis=1)
    areas = np.abs((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])) * np.float32(pixels)
    return {
        "classes": per_object(features, "image/object/class/label", "int64", count),
        "boxes": boxes,
        "is_crowd": flags(features, "image/object/is_crowd", count),
        "area": per_object(features, "image/object/area", "float", count, default=areas),
    }


def flags(features: Features, key: str, count: int) -> np.ndarray:
    return per_object(features, key, "int64", count, default=np.zeros(count)) != 0


def per_object(features: Features, key: str, kind: str, count: int, default: Any = None) -> Any:
    """A feature with one value an object, or `default` if it is empty."""
    values = features.values(key, kind)
    if len(values) == 0 and default is not None:
        return default
    if len(values) != count:
        raise DataError(f"the feature {key!r} has {len(values)} values, but {BOX_KEYS[0]!r} has {count}.")
    return values
