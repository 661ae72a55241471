"""Writes a batch's results in the order of its input, so that the file alone says where to resume."""

import asyncio
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import orjson

from aserve.api.errors import status_of
from aserve.errors import AserveError, StartError
from aserve.offline.batch_input import BatchLine

_MAX_HELD_BYTES = 256 * 2**20  # Of results that wait for an earlier line's. Beyond it no further line begins.


class BatchOutput:
    def __init__(self, path: str) -> None:
        self.written = 0  # With those of earlier runs.
        self.failed = 0
        self._path = path
        self._held: dict[int, tuple[bytes, bool]] = {}  # By the line's index: its result, and whether it failed.
        self._held_bytes = 0
        self._has_room = asyncio.Event()
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self._descriptor = os.dup(1) if path == "-" else os.open(path, flags, 0o666)
        except OSError as error:
            raise StartError(f"{path} cannot be written: {error.strerror}.") from error
        self.is_resumable = path != "-" and stat.S_ISREG(os.fstat(self._descriptor).st_mode)  # A pipe is not.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def resume(self, lines: Iterator[BatchLine]) -> None:
        """Take from `lines` those that the file has answered, and drop a result that an interruption cut short."""
        if not self.is_resumable:
            return
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(f"Another run is writing {self._path}.") from None
        whole_bytes = 0
        with open(self._path, "rb") as file:
            for number, data in enumerate(file, 1):
                # A file that ends in zeros was being written when the power failed.
                text = data.decode("utf-8-sig", errors="replace").rstrip("\0").strip()
                is_whole = data.endswith(b"\n")
                if text:
                    self._check_result(text, is_whole, number, next(lines, None))
                if is_whole:
                    whole_bytes += len(data)
        os.ftruncate(self._descriptor, whole_bytes)

    def _check_result(self, text: str, is_whole: bool, number: int, line: BatchLine | None) -> None:
        if line and is_whole:
            with suppress(ValueError, LookupError, TypeError):
                result = orjson.loads(text)
                if result["id"] == line.id:
                    self.failed += result["error"] is not None
                    self.written += 1
                    return
        elif line and f'{{"id":"{line.id}"'.startswith(text[: len(line.id) + 8]):
            return
        raise StartError(
            f"{self._path} cannot be resumed, because its line {number} is not this model's result for "
            f"{f'line {line.number}' if line else 'any line'} of the input; delete it, or name another output."
        )

    async def put(self, line: BatchLine, body: object, error: Exception | None) -> None:
        """Write the result once those before it are written. This waits only while too many are held."""
        data = orjson.dumps(_result(line, body, error), option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        self._held[line.index] = data, error is not None
        self._held_bytes += len(data)
        while self.written in self._held:
            data, has_failed = self._held.pop(self.written)
            self._write(data)
            self._held_bytes -= len(data)
            self.written += 1
            self.failed += has_failed
        if self._held_bytes <= _MAX_HELD_BYTES:
            self._has_room.set()
        else:
            self._has_room.clear()
            await self._has_room.wait()

    def _write(self, data: bytes) -> None:
        """Unbuffered, so that a process that is killed loses nothing that it wrote."""
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            raise AserveError(f"{self._path} cannot be written: {error.strerror}.") from error


def _result(line: BatchLine, body: object, error: Exception | None) -> dict[str, Any]:
    """OpenAI's scripts look for a failure in `response`, and vLLM's in `error`."""
    status = status_of(error) if error else 200
    code = "invalid_request" if status < 500 else "server_error"
    return {
        "id": line.id,
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": line.id, "body": body},
        "error": {"code": code, "message": str(error), "line": line.number} if error else None,
    }
