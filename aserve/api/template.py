"""Renders conversations with the model's chat template."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from aserve.api.job import Conversation
from aserve.errors import RequestError, StartError
from aserve.settings.files import read_text

# Arguments of transformers' renderer, which a request's variables must not become.
_RESERVED = frozenset(
    """
    self conversations messages tools chat_template add_generation_prompt continue_final_message
    return_assistant_tokens_mask
    """.split()  # noqa: SIM905
)


class ChatTemplate:
    """Gives each template the form that it reads, and writes out as text what it would drop."""

    def __init__(self, hf_tokenizer: Any, override: str | None) -> None:
        self._hf = hf_tokenizer
        self._override = override and _read_override(override)
        stored = self._override or getattr(hf_tokenizer, "chat_template", None) or ""
        self.text: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        self._names = frozenset(re.findall(r"\w+", " ".join(re.findall(r"\{[{%].*?[%}]\}", self.text, re.DOTALL))))
        if self._override:
            self._check_syntax()

    def render(self, conversation: Conversation) -> str:
        if not self.text:
            raise RequestError("This model has no chat template; start the server with --chat-template.")
        for name in _RESERVED.intersection(conversation.variables):
            raise RequestError(f"chat_template_kwargs must not set {name}.")
        messages, tools = [self._adapt(message) for message in conversation.messages], conversation.tools
        if tools and "tools" not in self._names:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            messages[0]["content"] = f"You can call these functions:\n{listing}\n\n{messages[0]['content']}"
        try:
            return self._apply(
                messages,
                tools=tools or None,
                add_generation_prompt=not conversation.continue_final,
                continue_final_message=conversation.continue_final,
                **conversation.variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template refuses these messages: {' '.join(str(error).split())}") from None

    def _apply(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        # Not `apply_chat_template`, whose newer releases drop the null content by which some templates know a call.
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._hf.get_chat_template(self._override, arguments.get("tools"))
        conversations: Any = [messages]
        variables = self._hf.special_tokens_map | arguments
        return render_jinja_template(conversations, chat_template=template, **variables)[0][0]

    def _adapt(self, given: dict[str, Any]) -> dict[str, Any]:
        message = dict(given)
        if message["role"] == "developer" and "developer" not in self._names:
            message["role"] = "system"
        calls = message.get("tool_calls")
        if calls and "tool_calls" not in self._names:
            lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            message["content"] = "\n".join(filter(None, [message["content"], *lines]))
        elif calls:
            wants_text, wants_null = self._call_form
            if wants_text:
                message["tool_calls"] = [_with_text_arguments(call) for call in calls]
            if wants_null:
                message["content"] = message["content"] or None
        return message

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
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
        except Exception:  # It may rightly refuse this one conversation.
            return


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _read_override(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    if not Path(value).expanduser().is_file():
        raise StartError(f"--chat-template must be a Jinja file or Jinja text, and {value!r} is neither.")
    text = read_text(value)
    if "{{" not in text and "{%" not in text:
        raise StartError(f"--chat-template must be a Jinja template, and {value} holds none.")
    return text
