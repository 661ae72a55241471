"""Decodes an image as a viewer would show it. Only a model with a vision tower imports this, and with it Pillow."""

import io
import re
from itertools import islice

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from aserve.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has dozens of other decoders, and some start programs.
_MAX_SCANS = 256  # A progressive JPEG has about ten. Each is a pass over all pixels, and may take only a few bytes.
# With the lengths that a scan's header may have. The marker alone occurs by chance in a motion photo's video.
_START_OF_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(given: object, field: str, max_pixels: int) -> Image.Image:
    """A file's bytes or a Pillow image, upright and in RGB. Of an animation, the first frame."""
    if not isinstance(given, bytes | Image.Image):
        raise RequestError(
            f"{field} must be a URL, base64, bytes, a path or a Pillow image, not {type(given).__name__}."
        )
    too_large = f"more than the limit of {max_pixels} pixels (--max-image-pixels)"
    try:
        image = Image.open(io.BytesIO(given), formats=_FORMATS) if isinstance(given, bytes) else given
        if image.width * image.height > max_pixels:  # So far only its header has been read.
            raise RequestError(f"{field} is {image.width}x{image.height}, {too_large}.")
        if not image.width * image.height:
            raise RequestError(f"{field} has no pixels.")
        if isinstance(given, bytes) and image.format in ("JPEG", "MPO") and _has_too_many_scans(given):
            raise RequestError(f"{field} is a JPEG with more than {_MAX_SCANS} scans.")
        image.load()
        return _to_rgb(_upright(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"{field} has {too_large}.") from None
    except UnidentifiedImageError:
        raise RequestError(f"{field} is not a PNG, JPEG, WebP or GIF image.") from None
    except Exception as error:  # Damaged files fail in many ways.
        raise RequestError(f"{field} is a damaged image ({first_line(error).rstrip('.')}).") from None


def _has_too_many_scans(jpeg: bytes) -> bool:
    return any(islice(_START_OF_SCAN.finditer(jpeg), _MAX_SCANS, None))


def _upright(image: Image.Image) -> Image.Image:
    """Not `exif_transpose`, which also writes the other tags back, and fails on one of an unexpected type."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose metadata is damaged.
        return image
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and so make it nearly all white.
        levels = np.asarray(image)
        is_transparent = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_transparent, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
