"""Reads a file in OpenAI's batch format: one request in JSON on each line."""

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import BinaryIO, TextIO

import orjson

from aserve.api.errors import NotFound, TooLarge
from aserve.api.parsing.fields import Fields
from aserve.errors import RequestError, StartError
from aserve.http.routes import GENERATION_ROUTES, POOLING_ROUTES, RESPONSES_PATH
from aserve.settings import Settings

_PATHS = sorted([RESPONSES_PATH, *POOLING_ROUTES, *(route.path for route in GENERATION_ROUTES)])


@dataclass(frozen=True, slots=True)
class BatchRequest:
    path: str
    body: Fields


@dataclass(frozen=True, slots=True)
class BatchLine:
    index: int  # Among the lines that are not blank, and so the place of its result in the output.
    number: int  # As an editor counts.
    id: str  # A digest of the model's name, the index and the line, by which a resumed run recognises its results.
    custom_id: object
    request: BatchRequest | RequestError


@contextmanager
def open_input(path: str) -> Iterator[TextIO]:
    """The file as text that can be read more than once, even if it is a pipe."""
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(open(os.dup(0) if path == "-" else path, "rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            encoding = json.detect_encoding(file.read(4))
        except OSError as error:
            raise StartError(f"{path} cannot be read: {error.strerror}.") from error
        try:  # With surrogateescape, bytes that are not UTF-8 fail only their own line.
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except UnicodeDecodeError as error:
            raise StartError(f"{path} is not UTF-8 text; save it as that.") from error


def read_lines(file: TextIO, settings: Settings) -> Iterator[BatchLine]:
    """Every line that is not blank, from the file's start."""
    model = settings.model_names[0].rstrip("/")
    first_uses: dict[object, int] = {}  # The line of each custom_id.
    file.seek(0)
    stripped = (text.lstrip("\ufeff").strip() for text in file)  # Files that were joined keep their byte-order marks.
    for index, (number, text) in enumerate((number, text) for number, text in enumerate(stripped, 1) if text):
        data = text.encode(errors="backslashreplace")
        custom_id = None
        request: BatchRequest | RequestError
        try:
            fields = _parse(text)
            custom_id = _read_custom_id(fields)
            if (first := first_uses.setdefault(custom_id, number)) != number:
                raise RequestError(f"custom_id must be unique, and line {first} has the same.")
            if len(data) > settings.max_body_size:
                raise TooLarge(f"The line is larger than {settings.max_body_size} bytes (--max-body-size).")
            request = _read_request(fields)
        except RequestError as error:
            request = error
        digest = hashlib.blake2b(b"%a %d %b" % (model, index, data), digest_size=16)
        yield BatchLine(index, number, f"batch_req_{digest.hexdigest()}", custom_id, request)


def _parse(text: str) -> Fields:
    try:
        values = orjson.loads(text.encode())
    except UnicodeEncodeError:
        raise RequestError("The line is not UTF-8 text; save the file as that.") from None
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"The line is not valid JSON, at column {error.colno}: {error.msg}. Each request takes exactly one line."
        ) from None
    if not isinstance(values, dict):
        raise RequestError("The line must be one JSON object, with custom_id, url and body.")
    return Fields(values)


def _read_custom_id(fields: Fields) -> str | int:
    fields.require("custom_id")
    custom_id = fields.get("custom_id")
    if type(custom_id) not in (str, int):
        raise fields.invalid("custom_id", "a string or an integer")
    return custom_id


def _read_request(fields: Fields) -> BatchRequest:
    fields.require("url", "body")
    if fields.string("method", "POST").strip().upper() != "POST":
        raise fields.invalid("method", "POST")
    path = "/" + fields.string("url").strip().strip("/").lower()
    if path not in _PATHS:
        raise NotFound(*fields.invalid("url", f"one of {', '.join(_PATHS)}").args)
    body = Fields(fields.child("body").values)  # Its errors name the fields as the server's do.
    if body.flag("stream"):
        raise RequestError("stream is refused in a batch, where each reply is one line.")
    return BatchRequest(path, body)
