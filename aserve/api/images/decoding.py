"""Decodes an image as a viewer would show it. Only a model with a vision tower imports this, and with it Pillow."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from aserve.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has dozens of other decoders, and some start programs.
_MAX_SCANS = 256  # A progressive JPEG has about ten. Each is a pass over all pixels, and may take only a few bytes.
_START_OF_SCAN = b"\xff\xda"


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
        if isinstance(given, bytes) and image.info.get("progressive") and given.count(_START_OF_SCAN) > _MAX_SCANS:
            raise RequestError(f"{field} is a progressive JPEG with more than {_MAX_SCANS} scans.")
        image = image.copy() if image is given else image  # A caller's own stays as it is.
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"{field} has {too_large}.") from None
    except UnidentifiedImageError:
        raise RequestError(f"{field} is not a PNG, JPEG, WebP or GIF image.") from None
    except Exception as error:  # Damaged files fail in many ways.
        raise RequestError(f"{field} is a damaged image ({first_line(error).rstrip('.')}).") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and so make it nearly all white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
