"""Ways to say the same conversation to a template that is stricter than the APIs. None drops a word."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile

from aserve.tokenization.conversation import Message, merged, tool_result

Rewrite = Callable[[list[Message]], list[Message]]

_ACKNOWLEDGEMENT = "OK."  # Some templates refuse an empty turn.
_MAX_NAME_CHARS = 256  # Each result repeats a name, so a long one could multiply the size of a request.


def pair_results(messages: list[Message]) -> list[Message]:
    """Results follow in the order of their calls and carry their names, since many templates ignore the ids."""
    paired = []
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", ())
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls):  # Otherwise ids are missing or repeated, and only the order tells.
            results = sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for index, result in enumerate(results if calls else ()):
            place = places.get(result.get("tool_call_id"), index) if len(places) == len(calls) else index
            results[index] = {"name": calls[min(place, len(calls) - 1)]["function"]["name"][:_MAX_NAME_CHARS], **result}
        paired += [message, *results]
    return paired


def developer_as_system(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def one_system_message(messages: list[Message]) -> list[Message]:
    """Later instructions stay in place as the user's, so that the prompt before them is still cached."""
    leading = list(takewhile(_is_instruction, messages))
    return ([merged(leading)] if leading else []) + system_as_user(messages[len(leading) :])


def system_as_user(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "user"} if _is_instruction(message) else message for message in messages]


def system_as_user_in_mid_turn(messages: list[Message]) -> list[Message]:
    """For a template that writes the system text into the last message, and only if that is the user's."""
    return messages if messages[-1]["role"] == "user" else system_as_user(messages)


def without_empty_replies(messages: list[Message]) -> list[Message]:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [message for message in messages if not is_empty(message)] or [{"role": "user", "content": ""}]


def merge_assistant_turns(messages: list[Message]) -> list[Message]:
    return _merge_runs(messages, "assistant")


def merge_user_turns(messages: list[Message]) -> list[Message]:
    return _merge_runs(messages, "user")


def user_first(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(_is_instruction, messages))
    rest = messages[len(leading) :]
    return messages if rest and rest[0]["role"] == "user" else [*leading, {"role": "user", "content": ""}, *rest]


def some_user_turn(messages: list[Message]) -> list[Message]:
    return messages if any(message["role"] == "user" for message in messages) else user_first(messages)


def answer_before_user(messages: list[Message]) -> list[Message]:
    """For a template in which calls and results are no turn, so that the user would speak twice in a row."""
    written: list[Message] = []
    for message in messages:
        if message["role"] == "user" and written and (written[-1]["role"] == "tool" or "tool_calls" in written[-1]):
            written.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        written.append(message)
    return written


def one_call_per_message(messages: list[Message]) -> list[Message]:
    written = []
    for message, results in _exchanges(messages):
        first, *others = message.get("tool_calls") or [None]
        written.append({**message, "tool_calls": [first]} if others else message)
        unread = iter(results)
        waiting = next(unread, None)
        for call in others:
            if waiting and waiting.get("tool_call_id") != call["id"]:  # Otherwise the call before has no result.
                written.append(waiting)
                waiting = next(unread, None)
            written.append({"role": "assistant", "content": "", "tool_calls": [call]})
        written += [waiting, *unread] if waiting else []
    return written


def text_before_calls(messages: list[Message]) -> list[Message]:
    written = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            written += [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
        else:
            written.append(message)
    return written


def text_in_first_result(messages: list[Message]) -> list[Message]:
    """For a template that has no place at all for the words beside a call."""
    written = []
    for message, results in _exchanges(messages):
        if message["content"] and "tool_calls" in message:
            first, *others = results or [tool_result(message["tool_calls"][0]["id"], "")]
            results = [{**first, "content": f"(The assistant said: {message['content']})\n{first['content']}"}, *others]
            message = {**message, "content": ""}
        written += [message, *results]
    return written


def stray_results_as_user(messages: list[Message]) -> list[Message]:
    """A client that trims its history may keep a result and lose the call."""
    written = []
    for message, results in _exchanges(messages):
        written += [message, *results] if "tool_calls" in message else results_as_user([message, *results])
    return written


def results_as_user(messages: list[Message]) -> list[Message]:
    written = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            written.append(merged([{"role": "user", "content": f"Function result: {m['content']}"} for m in run]))
        else:
            written += run
    return written


def calls_as_text(messages: list[Message]) -> list[Message]:
    written = []
    for given in messages:
        message = dict(given)
        lines = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        written.append({**message, "content": "\n".join(filter(None, [message["content"], *lines]))})
    return written


def calls_and_results_as_text(messages: list[Message]) -> list[Message]:
    return results_as_user(calls_as_text(messages))


def short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only nine letters and digits."""

    def short(call_id: str) -> str:
        is_short = re.fullmatch("[0-9a-zA-Z]{9}", call_id)
        return call_id if is_short else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    messages = [{**m, "tool_call_id": short(m.get("tool_call_id", ""))} if m["role"] == "tool" else m for m in messages]
    return _map_calls(messages, lambda call: {**call, "id": short(call["id"])})


def arguments_as_text(messages: list[Message]) -> list[Message]:
    def rewrite(call: Message) -> Message:
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return _map_calls(messages, rewrite)


def null_beside_calls(messages: list[Message]) -> list[Message]:
    return [{**m, "content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def null_and_arguments_as_text(messages: list[Message]) -> list[Message]:
    return null_beside_calls(arguments_as_text(messages))


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the tool results that follow it."""
    starts = [index for index, message in enumerate(messages) if not index or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _merge_runs(messages: list[Message], role: str) -> list[Message]:
    written: list[Message] = []
    for run_role, run in groupby(messages, key=lambda message: message["role"]):
        turns = list(run)
        written += [merged(turns)] if run_role == role else turns
    return written


def _map_calls(messages: list[Message], rewrite: Callable[[Message], Message]) -> list[Message]:
    return [{**m, "tool_calls": list(map(rewrite, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
