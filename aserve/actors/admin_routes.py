"""The routes of `Admin`, with SGLang's requests and replies, and vLLM's for adapters."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from aserve.actors.service import Service
from aserve.api.budgets import MAX_CHARS
from aserve.api.errors import openai_error
from aserve.api.parsing.fields import Fields, invalid, parse_body
from aserve.api.types import RequestContext
from aserve.errors import RequestError
from aserve.http.body import read_body
from aserve.http.replies import json_response
from aserve.http.routes import Route
from aserve.messages import TensorSpec, UpdateFromGroup, UpdateWeights

_DTYPES = ("float32", "float64", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8", "int16", "int32", "int64")
_DEFAULT_GROUP = "weight_update_group"
_MAX_WORLD_SIZE = 1 << 16
_MAX_DIMENSION = 1 << 31
_UPDATED = {"success": True, "message": "The weights are updated, and the prefix cache is empty."}


class AdminRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        handlers: dict[str, Callable[[Fields], Awaitable[object]]] = {
            "/load_lora_adapter /v1/load_lora_adapter": self._load_adapter,
            "/unload_lora_adapter /v1/unload_lora_adapter": self._unload_adapter,
            "/update_weights_from_disk": self._update_from_disk,
            "/init_weights_update_group": self._join_group,
            "/destroy_weights_update_group": self._leave_group,
            "/update_weights_from_distributed": self._update_from_group,
            "/update_weights_from_tensor": self._refuse_pickles,
            "/begin_weight_update /end_weight_update": self._acknowledge,
            "/pause_generation": self._pause,
            "/continue_generation": self._continue,
            "/release_memory_occupation": self._release,
            "/resume_memory_occupation": self._resume,
        }
        return [
            Route(["POST"], paths.split(), partial(self._handle, handler), "owner", _failure)
            for paths, handler in handlers.items()
        ]

    async def _handle(
        self, handler: Callable[[Fields], Awaitable[object]], request: web.Request, context: RequestContext
    ) -> web.Response:
        self._service.check_serving()
        body = await read_body(request, self._service.settings, context.lease)
        return json_response(await handler(parse_body(body.strip() or b"{}")))

    async def _load_adapter(self, body: Fields) -> object:
        name, path = _required(body, "lora_name"), _required(body, "lora_path")
        await self._service.admin.load_adapter(name, path, body.flag("pinned"), body.flag("load_inplace"))
        return self._loaded_adapters()

    async def _unload_adapter(self, body: Fields) -> object:
        self._service.admin.unload_adapter(_required(body, "lora_name"))
        return self._loaded_adapters()

    def _loaded_adapters(self) -> object:
        paths = {name: adapter.path for name, adapter in self._service.served.adapters.items()}
        return {"success": True, "error_message": "", "loaded_adapters": paths}

    async def _update_from_disk(self, body: Fields) -> object:
        body.choice("load_format", ["auto"], "auto")
        update = UpdateWeights(_required(body, "model_path"), abort_all_requests=body.flag("abort_all_requests"))
        await self._service.admin.update_weights(update, _weight_version(body))
        return _UPDATED

    async def _join_group(self, body: Fields) -> object:
        body.require("master_port", "rank_offset", "world_size")
        await self._service.admin.join_group(
            _label(body, "group_name") or _DEFAULT_GROUP,
            _required(body, "master_address"),
            body.integer("master_port", low=1, high=65535),
            body.integer("rank_offset", low=1, high=_MAX_WORLD_SIZE),
            body.integer("world_size", low=2, high=_MAX_WORLD_SIZE),
            body.choice("backend", ["nccl", "gloo"], "nccl"),
        )
        return {"success": True, "message": "The group is joined."}

    async def _leave_group(self, body: Fields) -> object:
        await self._service.admin.leave_group(_label(body, "group_name") or _DEFAULT_GROUP)
        return {"success": True, "message": "The group is left."}

    async def _update_from_group(self, body: Fields) -> object:
        body.refuse({"load_format": "flattened buckets; broadcast each tensor by itself"})
        names, dtypes, shapes = body.strings("names"), body.strings("dtypes"), body.items("shapes")
        if not 0 < len(set(names)) == len(names) == len(dtypes) == len(shapes):
            raise RequestError("names, dtypes and shapes must be lists of one length, and no name may repeat.")
        update = UpdateFromGroup(
            tuple(map(_tensor_spec, names, dtypes, shapes)),
            _label(body, "group_name") or _DEFAULT_GROUP,
            abort_all_requests=body.flag("abort_all_requests"),
        )
        await self._service.admin.update_weights(update, _weight_version(body))
        return _UPDATED

    async def _refuse_pickles(self, body: Fields) -> object:
        raise RequestError(
            "This route takes pickles, which aserve never loads; use /update_weights_from_distributed, or "
            "Engine.update_weights in the trainer's process."
        )

    async def _acknowledge(self, body: Fields) -> object:
        return {"success": True, "message": "Each update is complete in itself."}

    async def _pause(self, body: Fields) -> object:
        await self._service.admin.pause(body.string("mode", "abort").lower())
        return {"status": "ok", "message": "Generation is paused."}

    async def _continue(self, body: Fields) -> object:
        await self._service.admin.continue_generation()
        return {"status": "ok", "message": "Generation continues."}

    async def _release(self, body: Fields) -> None:
        await self._service.admin.release_memory(body.strings("tags"))

    async def _resume(self, body: Fields) -> None:
        await self._service.admin.resume_memory(body.strings("tags"))


def _failure(error: Exception) -> dict[str, object]:
    reply = openai_error(error)
    return {**reply, "success": False, "error_message": reply["message"]}


def _label(body: Fields, name: str) -> str | None:
    text = body.string(name)
    if text and (len(text) > MAX_CHARS or not text.isprintable()):
        raise body.invalid(name, f"at most {MAX_CHARS} printable characters")
    return text or None


def _weight_version(body: Fields) -> str | int | None:
    """Trainers often send their step's number."""
    version = body.get("weight_version")
    return version if type(version) is int else _label(body, "weight_version")


def _required(body: Fields, name: str) -> str:
    if (text := _label(body, name)) is None:
        raise RequestError(f"The request needs {name}.")
    return text


def _tensor_spec(name: str, dtype: str, shape: object) -> TensorSpec:
    if (dtype := dtype.removeprefix("torch.")) not in _DTYPES:
        raise invalid("Each of dtypes", f"one of {', '.join(_DTYPES)}", dtype)
    if not (isinstance(shape, list) and all(type(size) is int and 0 <= size < _MAX_DIMENSION for size in shape)):
        raise invalid("Each of shapes", "a list of sizes", shape)
    return TensorSpec(name, dtype, tuple(shape))
