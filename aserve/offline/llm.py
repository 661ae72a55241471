"""Generation for scripts and notebooks: lists of prompts in, lists of completions out."""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, overload

from tqdm.auto import tqdm

from aserve.api.dialects.python import Completion, is_batch
from aserve.api.parsing.fields import as_list, invalid
from aserve.client import Engine
from aserve.errors import AserveError, RequestError
from aserve.offline.dispatch import for_each, retry_while_busy
from aserve.offline.loop_thread import LoopThread

_Messages = Sequence[Mapping[str, Any]]
_Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class LLM:
    """An `Engine` whose calls block and take lists. The constructor loads the model, or raises `StartError`.

        llm = LLM("Qwen/Qwen3-0.6B")
        for completion in llm.generate(["Once upon a time", "The capital of France is"], max_tokens=32):
            print(completion.text)

    The memory is freed by `close`, at the end of a `with` block, or when the last reference goes.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: object) -> None:
        self._engine = Engine(model, **settings)
        self._loop = LoopThread(self._engine)
        weakref.finalize(self, self._loop.close)  # Also at the program's exit.
        try:
            self._loop.run(self._engine.start)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail other threads' live calls, end the threads and free the memory."""
        self._loop.close()

    @overload
    def generate(  # type: ignore[overload-overlap]  # A string is an iterable of strings too.
        self, prompts: str | Iterable[int], sampling_params: _Params = None, **options: Any
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompts: Iterable[str | Iterable[int]],
        sampling_params: _Params = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Completion]: ...
    @overload
    def generate(
        self,
        prompts: Iterable[str | Iterable[int]],
        sampling_params: _Params = None,
        *,
        return_exceptions: bool,
        **options: Any,
    ) -> list[Completion | AserveError]: ...
    def generate(
        self,
        prompts: Any,
        sampling_params: _Params = None,
        *,
        return_exceptions: bool = False,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> Any:
        """Continue a text or a list of token ids, or each in a list of these. The results keep the prompts' order.

        `sampling_params` is a dict of options or a list with one for each prompt, and overrides the keywords.
        With `return_exceptions`, a prompt that fails has its error as its result; otherwise the first error is raised.
        """
        call = self._engine.generate
        return self._run(call, "prompts", prompts, sampling_params, options, return_exceptions, use_tqdm)

    @overload
    def chat(self, messages: _Messages, sampling_params: _Params = None, **options: Any) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Iterable[_Messages],
        sampling_params: _Params = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Completion]: ...
    @overload
    def chat(
        self, messages: Iterable[_Messages], sampling_params: _Params = None, *, return_exceptions: bool, **options: Any
    ) -> list[Completion | AserveError]: ...
    def chat(
        self,
        messages: Any,
        sampling_params: _Params = None,
        *,
        return_exceptions: bool = False,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> Any:
        """Write the assistant's next message in a conversation, or in each of a list. Otherwise like `generate`."""
        call = self._engine.chat
        return self._run(call, "messages", messages, sampling_params, options, return_exceptions, use_tqdm)

    def flush_cache(self) -> bool:
        """Empty the prefix cache unless a request is running, and say whether it was emptied."""
        return self._loop.run(self._engine.flush_cache)

    def _run(
        self,
        call: Callable[..., Awaitable[Completion]],
        name: str,
        given: object,
        sampling_params: _Params,
        options: Mapping[str, Any],
        return_exceptions: bool,
        use_tqdm: bool | None,
    ) -> object:
        given = as_list(given)
        is_list = given == [] or is_batch(given)
        inputs = given if is_list and isinstance(given, list) else [given]
        params = _params_for_each(sampling_params, len(inputs))
        service = self._engine._service
        results: list[Completion | AserveError | None] = [None] * len(inputs)
        if use_tqdm is None and not is_list:
            use_tqdm = False

        async def complete(index: int) -> None:
            keywords = {**options, **params[index]}
            try:
                results[index] = await retry_while_busy(service, lambda: call(inputs[index], **keywords))
            except AserveError as error:
                service.check_serving()  # A dead engine is not this prompt's failure.
                if not return_exceptions:
                    raise type(error)(f"{name}[{index}]: {error}" if is_list else str(error)) from None
                results[index] = error.with_traceback(None)
            bar.update()

        # For tqdm, None means a bar in a terminal or a notebook, and none in a log.
        with tqdm(total=len(inputs), unit="prompt", disable=None if use_tqdm is None else not use_tqdm) as bar:
            self._loop.run(lambda: for_each(service, range(len(inputs)), complete))
        return results if is_list else results[0]


def _params_for_each(sampling_params: _Params, count: int) -> Sequence[Mapping[str, Any]]:
    if sampling_params is None or isinstance(sampling_params, Mapping):
        return [sampling_params or {}] * count
    if not (isinstance(sampling_params, list | tuple) and all(isinstance(item, Mapping) for item in sampling_params)):
        raise invalid("sampling_params", "a dict of options, or a list with one for each prompt", sampling_params)
    if len(sampling_params) != count:
        raise RequestError(f"sampling_params has {len(sampling_params)} entries for {count} prompts.")
    return sampling_params
