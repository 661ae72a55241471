"""The bytes of an image that is in the request itself, or in a file."""

import binascii
import os
from pathlib import Path
from urllib.parse import unquote

from aserve.api.images.fetching import check_size
from aserve.errors import RequestError
from aserve.settings import Settings

_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "UklGR", "R0lGOD")  # Of PNG, JPEG, WebP and GIF.


def read_source(value: object, field: str, settings: Settings) -> object:
    """Whatever is neither text, bytes nor a path comes back as it is."""
    if isinstance(value, os.PathLike):  # Only the program that embeds the engine can give one, and it is trusted.
        return _read_file(Path(value), field, settings)
    if isinstance(value, bytes | bytearray):
        check_size(len(value), field, settings)
        return bytes(value)
    if not isinstance(value, str):
        return value
    if value[:5].lower() == "data:":
        header, _, data = value.partition(",")
        if not header.lower().endswith(";base64"):
            raise RequestError(f"{field} is a data URL that is not in base64.")
        return _from_base64(data, field, settings)
    if value.startswith(_BASE64_STARTS):
        return _from_base64(value, field, settings)
    return _read_file(_allowed_path(value, field, settings), field, settings)


def _from_base64(text: str, field: str, settings: Settings) -> bytes:
    check_size(len(text.rstrip("=")) * 3 // 4, field, settings)
    try:
        return binascii.a2b_base64(text + "==")  # Some clients leave the padding out.
    except ValueError:
        raise RequestError(f"{field} is not valid base64.") from None


def _allowed_path(text: str, field: str, settings: Settings) -> Path:
    """The refusal is the same whether the file exists or not."""
    refusal = RequestError(
        f"{field} must be an http, https or data URL, an image in base64, or a file in a folder that the server's "
        "--allowed-local-media-path names."
    )
    if not settings.allowed_local_media_path:
        raise refusal
    try:
        path = Path(unquote(text.removeprefix("file://")) if text.startswith("file://") else text).resolve()
    except (OSError, ValueError, RuntimeError):
        raise refusal from None
    if not any(
        path.is_relative_to(Path(folder).expanduser().resolve()) for folder in settings.allowed_local_media_path
    ):
        raise refusal
    return path


def _read_file(path: Path, field: str, settings: Settings) -> bytes:
    try:
        if not path.is_file():  # A pipe or a device could block for ever.
            raise RequestError(f"{field} names no file.")
        check_size(path.stat().st_size, field, settings)
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"{field} cannot be read: {error.strerror}.") from None
