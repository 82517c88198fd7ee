"""Picture files to arrays."""

from __future__ import annotations

import io
from contextlib import contextmanager, suppress
from typing import Iterator

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from ipu.errors import DataError
from ipu.files import PathLike

# Pillow knows more, but some of its readers (EPS) start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_FAST_PATH_PIXELS = 64_000_000


def read_photo(source: PathLike | bytes, *, rotate: bool = True, name: str | None = None) -> np.ndarray:
    """Read a file, or a file's bytes, as uint8 [height, width, 3], the way a viewer shows it.

    Transparent parts are white. `rotate=False` ignores the EXIF orientation. `name` is used in errors.

    It reads JPEG, PNG, BMP, GIF, TIFF, WebP, PPM and JPEG 2000 of up to 178 million pixels, whether grey, palette, CMYK
    or 16-bit, and AVIF where Pillow does. It does not read HEIC.
    """
    with open_image(source, name) as image:
        image.load()  # Pillow turns a TIFF itself as it loads it.
        # Not exif_transpose: it also rewrites the EXIF block, and fails on the odd tags of some cameras.
        if rotate and (code := orientation(image)) > 1:
            image = image.transpose(Image.Transpose[_TURNS[code - 2]])
        image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))


def decode_image(encoded: bytes, name: str) -> np.ndarray:
    """uint8 [height, width, 3] as TensorFlow decodes it: alpha is dropped and EXIF is ignored."""
    # libjpeg-turbo straight into an array gives Pillow's pixels in 60% of the time, without the GIL.
    # Pillow takes what it declines: other formats, CMYK, very large pictures, and any with a blemish.
    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
        if colours in ("YCbCr", "Gray") and height * width <= _FAST_PATH_PIXELS:
            return simplejpeg.decode_jpeg(encoded, strict=True)
    with open_image(encoded, name) as image:
        return np.array(_to_8_bits(image).convert("RGB"))


def decode_mask(encoded: bytes, name: str) -> np.ndarray:
    with open_image(encoded, name) as image:
        return np.asarray(_to_8_bits(image).convert("L"))


def orientation(image: Image.Image) -> int:
    """EXIF's code: 1 is upright, 2 to 4 keep the height and width, and 5 to 8 swap them."""
    # Pillow would decode a whole PNG to look for EXIF after its pixels, where no camera puts it.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    code = image.getexif().get(ExifTags.Base.Orientation, 1)
    return code if code in range(1, 9) else 1


def is_turned(encoded: bytes, name: str, labelled_size: tuple[int, int] | None) -> bool:
    """Whether EXIF turns a picture, unless the (height, width) in its labels shows that their tool did not."""
    with open_image(encoded, name) as image:
        code, (width, height) = orientation(image), image.size
    return code > 1 and not (code > 4 and height != width and labelled_size == (height, width))


def upright_size(path: PathLike) -> tuple[int, int]:
    """A picture's (height, width) as a viewer shows it, from its header."""
    with open_image(path) as image:
        width, height = image.size
        if image.format == "TIFF" and orientation(image) > 4:  # Pillow's releases differ on a turned TIFF's size.
            return read_photo(path).shape[:2]
        return (width, height) if orientation(image) > 4 else (height, width)


@contextmanager
def open_image(source: PathLike | bytes, name: str | None = None) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever goes wrong with it inside the block becomes a DataError."""
    name = name or ("the picture" if isinstance(source, bytes) else str(source))
    Image.init()
    formats = [known for known in _FORMATS if known in Image.OPEN]
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats) as image:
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
