"""Renders conversations with the model's chat template."""

import json
import os
import re
from functools import cached_property
from typing import Any

from aserve.errors import RequestError, StartError
from aserve.settings.files import read_text
from aserve.tokenization.conversation import Conversation

# Arguments of transformers' renderer, which a request's variables must not become.
_RESERVED = frozenset(
    """
    self conversations messages tools chat_template add_generation_prompt continue_final_message
    return_assistant_tokens_mask
    """.split()  # noqa: SIM905
)
_TOOL_PROMPT = "You can call these functions:\n{listing}\n\n"
_CALL_PROMPT = 'To call one, reply with only JSON: {{"name": "function_name", "arguments": {{"key": "value"}}}}\n\n'


class ChatTemplate:
    """Gives each template the form that it reads, and writes out as text what it would drop."""

    def __init__(self, hf_tokenizer: Any, override: str | None) -> None:
        self._hf = hf_tokenizer
        self._override = override and _read_override(override)
        stored = self._override or getattr(hf_tokenizer, "chat_template", None) or ""
        self.text: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        # The words inside the template's Jinja tags tell which fields and roles it knows.
        jinja_tags = re.findall(r"\{[{%].*?[%}]\}", self.text, re.DOTALL)
        self._identifiers = frozenset(re.findall(r"\w+", " ".join(jinja_tags)))
        if self._override:
            self._check_syntax()

    def render(self, conversation: Conversation, plain_calls: bool = False) -> str:
        """With `plain_calls`, tools are written out as text even if the template has its own way."""
        if not self.text:
            raise RequestError("This model has no chat template; start the server with --chat-template.")
        for name in _RESERVED.intersection(conversation.template_kwargs):
            raise RequestError(f"chat_template_kwargs must not set {name}.")
        messages, tools = conversation.messages, conversation.tools
        if plain_calls or "tool_calls" not in self._identifiers:
            messages = _with_calls_as_text(messages, has_tool_role="tool" in self._identifiers and not plain_calls)
        messages = [self._adapt(message) for message in messages]
        if tools and (plain_calls or "tools" not in self._identifiers):
            listing = "\n".join(_describe(tool["function"]) for tool in tools)
            prompt = _TOOL_PROMPT + (_CALL_PROMPT if plain_calls else "")
            messages[0]["content"] = prompt.format(listing=listing) + messages[0]["content"]
            tools = []
        try:
            return self._apply(
                messages,
                tools=tools or None,
                add_generation_prompt=conversation.add_generation_prompt and not conversation.continue_final_message,
                continue_final_message=conversation.continue_final_message,
                **conversation.template_kwargs,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template refuses these messages: {' '.join(str(error).split())}") from None

    def _apply(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        # Not `apply_chat_template`, whose newer releases drop the null content by which some templates know a call.
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._hf.get_chat_template(self._override, arguments.get("tools"))
        conversations: Any = [messages]
        template_kwargs = self._hf.special_tokens_map | arguments
        return render_jinja_template(conversations, chat_template=template, **template_kwargs)[0][0]

    def _adapt(self, given: dict[str, Any]) -> dict[str, Any]:
        message = dict(given)
        if message["role"] == "developer" and "developer" not in self._identifiers:
            message["role"] = "system"
        if calls := message.get("tool_calls"):
            wants_text, wants_null = self._tool_call_form
            if wants_text:
                message["tool_calls"] = [_with_text_arguments(call) for call in calls]
            if wants_null:
                message["content"] = message["content"] or None
        return message

    @cached_property
    def _tool_call_form(self) -> tuple[bool, bool]:
        """Whether the template needs a call's arguments as JSON text, and null as the content beside it."""
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"probe_key": 1}}}
        for wants_null in (False, True):
            for wants_text in (False, True):
                calls = [_with_text_arguments(call) if wants_text else call]
                reply = {"role": "assistant", "content": None if wants_null else "", "tool_calls": calls}
                try:
                    text = self._apply([{"role": "user", "content": "?"}, reply])
                except Exception:
                    continue
                if "probe_key" in text and "'probe_key'" not in text:  # The latter is Python's spelling of a dict.
                    return wants_text, wants_null
        return False, False

    def _check_syntax(self) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self._apply([{"role": "user", "content": "?"}])
        except TemplateSyntaxError as error:
            raise StartError(f"--chat-template is not valid Jinja, at line {error.lineno}: {error.message}") from error
        except Exception:  # A valid template may still refuse this test conversation.
            return


def _describe(function: dict[str, Any]) -> str:
    """Not as one JSON object, which small models copy when they mean to make a call."""
    schema = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    return f"- {function['name']}: {function.get('description', '')}\n  Schema of its arguments: {schema}"


def _with_calls_as_text(messages: list[dict[str, Any]], has_tool_role: bool) -> list[dict[str, Any]]:
    """Calls become the assistant's words, and results the user's: templates drop or refuse roles that they lack."""
    written: list[dict[str, Any]] = []
    follows_result = False
    for given in messages:
        message, is_result = dict(given), given["role"] == "tool" and not has_tool_role
        lines = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *lines]))
        if is_result:
            message = {"role": "user", "content": f"Function result: {message['content']}"}
        if follows_result and message["role"] == "user":  # Some templates insist that the roles alternate.
            written[-1]["content"] += f"\n\n{message['content']}"
        else:
            written.append(message)
        follows_result = is_result
    return written


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _read_override(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    if not os.path.isfile(os.path.expanduser(value)):
        raise StartError(f"--chat-template must be a Jinja file or Jinja text, and {value!r} is neither.")
    text = read_text(value)
    if "{{" not in text and "{%" not in text:
        raise StartError(f"--chat-template must be a Jinja template, and {value} holds none.")
    return text
