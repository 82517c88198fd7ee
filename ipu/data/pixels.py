"""Picture files to arrays."""

from __future__ import annotations

import io
from contextlib import contextmanager
from typing import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ipu.errors import DataError
from ipu.files import PathLike

# Pillow knows more, but some of its readers (EPS) start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")


def read_photo(source: PathLike | bytes, *, rotate: bool = True, name: str | None = None) -> np.ndarray:
    """Read a file, or a file's bytes, as uint8 [height, width, 3], the way a viewer shows it.

    Transparent parts are white. `rotate=False` ignores the EXIF orientation. `name` is used in errors.
    """
    with open_image(source, name) as image:
        if rotate:
            ImageOps.exif_transpose(image, in_place=True)
        image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))


@contextmanager
def open_image(source: PathLike | bytes, name: str | None = None) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever goes wrong with it inside the block becomes a DataError."""
    name = name or ("the picture" if isinstance(source, bytes) else str(source))
    Image.init()
    formats = [known for known in _FORMATS if known in Image.OPEN]
    try:
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats
        ) as image:
            yield image
    except UnidentifiedImageError:
        raise DataError(f"{name}: not a picture in a known format. Convert it to JPEG or PNG.") from None
    except Image.DecompressionBombError as error:
        raise DataError(f"{name}: too large. {str(error).partition(',')[0]}. Scale it down.") from None
    except Exception as error:  # Pillow's readers signal damage with a dozen exception types.
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{name}: cannot be read: {reason}") from error


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale deep greyscale, which Pillow's `convert` would clip to white."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image), posinf=0).clip(0)
        return Image.fromarray((values * (255 / max(values.max(), 1))).round().astype(np.uint8))
    return image
