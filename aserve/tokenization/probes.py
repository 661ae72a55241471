"""Finds out which rewrites a chat template needs, by rendering small conversations and looking for their words."""

import re
from collections.abc import Callable
from typing import NamedTuple

from aserve.tokenization import rewrites
from aserve.tokenization.conversation import Message, tool_call, tool_result
from aserve.tokenization.rewrites import Rewrite

_IDS = ("a1b2c3d4e", "f5g6h7i8j")


class _Probe(NamedTuple):
    messages: list[Message]  # Each word in them that begins with `probe` must reach the prompt.
    remedies: list[Rewrite]  # If one does not, these are tried in order.
    in_order: bool = False  # The words must keep their order too.


def _say(role: str, content: str = "?") -> Message:
    return {"role": role, "content": content}


def _call(*keys: str, content: str = "", ids: tuple[str, ...] = _IDS) -> Message:
    calls = [tool_call(call_id, "f", {key: 1}) for call_id, key in zip(ids, keys or ["key"], strict=False)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


_USER, _ANSWER, _RESULT = _say("user"), _say("assistant"), tool_result(_IDS[0], "?")
_SYSTEM = _say("system", "probe_system")
_THOUGHT = {"reasoning_content": "?"}

# In the order in which the rewrites apply. Each may leave what only a later one mends, such as two user turns in a row.
_PROBES = (
    _Probe(
        [_SYSTEM, _say("system", "probe_more"), _USER, _ANSWER, _say("system", "probe_late"), _USER],
        [rewrites.one_system_message],
    ),
    _Probe([_SYSTEM, _USER, _call(), _RESULT], [rewrites.system_as_user_in_mid_turn]),
    _Probe([_USER, _ANSWER, tool_result(_IDS[0], "probe_result"), _ANSWER], [rewrites.stray_results_as_user]),
    _Probe([_USER, _say("assistant", ""), _USER], [rewrites.without_empty_replies]),
    _Probe(
        [_USER, _say("assistant", "probe_a"), _say("assistant", "probe_b"), _USER], [rewrites.merge_assistant_turns]
    ),
    # Gemma 4's template takes the words beside a call for the answer to its result, and ends the turn after them.
    _Probe(
        [_USER, _call(content="probe_text"), tool_result(_IDS[0], "probe_result")],
        [rewrites.text_before_calls],
        in_order=True,
    ),
    _Probe(
        [_USER, _call("probe_key", content="probe_text") | _THOUGHT, _RESULT, _ANSWER, _USER],
        [rewrites.text_before_calls, rewrites.text_in_first_result],
    ),
    _Probe([_USER, _call("probe_a", "probe_b"), _RESULT, tool_result(_IDS[1], "?")], [rewrites.one_call_per_message]),
    _Probe([_USER, _call(), _RESULT, _say("user", "probe_user")], [rewrites.answer_before_user]),
    _Probe([_USER, _call(), tool_result(_IDS[0], "probe_result")], [rewrites.results_as_user]),
    _Probe([_USER, _call("probe_key")], [rewrites.calls_as_text]),
    _Probe([_SYSTEM, _USER], [rewrites.system_as_user]),
    _Probe([_say("assistant", "probe_first"), _USER], [rewrites.user_first]),
    _Probe([_call("probe_first"), _RESULT, _ANSWER, _USER], [rewrites.user_first]),
    _Probe([_say("system")], [rewrites.some_user_turn]),
    _Probe([_say("user", "probe_a"), _say("user", "probe_b")], [rewrites.merge_user_turns]),
    _Probe([_USER, _call(ids=("call_1",))], [rewrites.short_ids]),
    _Probe(
        [_USER, _call("probe_key")],
        [rewrites.arguments_as_text, rewrites.null_beside_calls, rewrites.null_and_arguments_as_text],
    ),
)


def find_rewrites(render: Callable[[list[Message]], str]) -> list[Rewrite]:
    """The rewrites to apply, in order. A template that shows a probe's conversation gets none for it."""

    def passes(probe: _Probe, chain: list[Rewrite]) -> bool:
        try:
            prompt = render(apply_rewrites(probe.messages, chain))
        except Exception:  # A template is a program, and may raise anything.
            return False
        words = re.findall(r"probe_\w+", str(probe.messages))
        if probe.in_order and words != sorted(words, key=prompt.find):
            return False
        return all(word in prompt and f"'{word}'" not in prompt for word in words)  # Quoted so, it is a Python dict's.

    chosen: list[Rewrite] = []
    for probe in reversed(_PROBES):
        candidates = [chosen, *([remedy, *chosen] for remedy in probe.remedies)]
        chosen = next((chain for chain in candidates if passes(probe, chain)), chosen)
    return chosen


def apply_rewrites(messages: list[Message], chain: list[Rewrite]) -> list[Message]:
    for rewrite in chain:
        messages = rewrite(messages)
    return messages
