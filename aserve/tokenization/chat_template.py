"""Renders conversations with the model's chat template."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from aserve.errors import RequestError, StartError
from aserve.settings.files import read_text
from aserve.tokenization import rewrites
from aserve.tokenization.cancellation import cancellable_templates
from aserve.tokenization.conversation import Conversation, Message
from aserve.tokenization.image_parts import ImageText, markers_in, with_inline_images, with_parts
from aserve.tokenization.probes import apply_rewrites, find_rewrites
from aserve.tokenization.rewrites import Rewrite

# Arguments of transformers' renderer, which a request's variables must not become.
_RESERVED = frozenset(
    """
    self conversations messages tools chat_template add_generation_prompt continue_final_message
    return_assistant_tokens_mask
    """.split()  # noqa: SIM905
)
_TOOL_PROMPT = "You can call these functions:\n{listing}\n\n"
_PLAIN_CALL_PROMPT = "To call one, reply with only JSON: {example}\n\n"
_CALL_PROMPT = "To call one, write:\n{example}\n\n"
_MANY_MESSAGES = 1024  # Fewer are rendered before it is worth stopping.
# SGLang's `--chat-template chatml` begins with this system message unless the chat has its own.
_CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")  # gpt-oss knows only these, though its template prints any word.
_REASONING_KEYS = ("reasoning", "thinking", "thought")  # Other templates' names for `reasoning_content`.
_QUESTION = {"role": "user", "content": "?"}
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "integer", "description": "?"}}, "required": ["key"]}
_PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": "probe_tool", "parameters": _PROBE_SCHEMA}}


class ChatTemplate:
    """Gives each template the form that it reads, and writes out as text what it would drop."""

    def __init__(
        self, hf_tokenizer: Any, override: str | None, default_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._hf = hf_tokenizer
        self._override = override and read_override(override)
        # Tokens that end a reply, beside the model's.
        self.turn_ends = _CHATML_ENDS if self._override == _CHATML else ()
        self._default_kwargs = dict(default_kwargs or {})
        stored = self._override or getattr(hf_tokenizer, "chat_template", None) or ""
        self.text: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        # The words inside the template's Jinja tags tell which fields and roles it knows.
        jinja_tags = re.findall(r"\{[{%].*?[%}]\}", self.text, re.DOTALL)
        self._identifiers = frozenset(re.findall(r"\w+", " ".join(jinja_tags)))
        self._rewrites: dict[bool, list[Rewrite]] = {}  # With tools and without: a model may have two templates.
        self._needs_parts = False  # Some templates of models that see cannot read a plain text.
        for name in _RESERVED.intersection(self._default_kwargs):
            raise StartError(f"--default-chat-template-kwargs must not set {name}.")
        for tools in (None, [_PROBE_TOOL]) if self.text else ():  # A model may have a template for each.
            self._check_syntax(tools)
        probe = {"role": "user", "content": "probe_text"}
        if self.text and "probe_text" not in (self._try([probe]) or ""):
            self._needs_parts = "probe_text" in (self._try([_with_text_part(probe)]) or "")

    def render(
        self,
        conversation: Conversation,
        call_example: str = "",
        plain_calls: bool = False,
        image_text: ImageText | None = None,
    ) -> str:
        """If the template cannot show the tools, the prompt lists them, with `call_example` to show how to call one.

        With `plain_calls`, tools and calls are written out as text even if the template has its own way.
        A conversation with images needs `image_text`.
        """
        if not self.text:
            raise RequestError("This model has no chat template; start the server with --chat-template.")
        for name in _RESERVED.intersection(conversation.template_kwargs):
            raise RequestError(f"chat_template_kwargs must not set {name}.")
        messages, tools = rewrites.pair_results(conversation.messages), conversation.tools
        if not self._shows_developer or any(m["role"] == "developer" for m in messages[1:]):
            messages = rewrites.developer_as_system(messages)
        try:
            if plain_calls:
                messages = rewrites.calls_and_results_as_text(messages)
            elif tools and self._shows_tools:
                # A template may need fields that a tool can omit, and may choke on a schema altogether.
                for form in (tools, list(map(_with_all_fields, tools))):
                    with suppress(Exception):
                        return self._render(conversation, messages, form, image_text)
            if tools:
                instruction = (_PLAIN_CALL_PROMPT if plain_calls else _CALL_PROMPT) if call_example else ""
                messages = _with_tools_as_text(messages, tools, instruction.format(example=call_example))
            return self._render(conversation, messages, [], image_text)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The chat template refuses these messages: {' '.join(str(error).split())}") from None

    def _render(
        self,
        conversation: Conversation,
        messages: list[Message],
        tools: list[dict[str, Any]],
        image_text: ImageText | None,
    ) -> str:
        is_continued = conversation.continue_final_message and bool(messages[-1]["content"])
        if conversation.continue_final_message and not is_continued:
            messages = messages[:-1] or messages  # To continue nothing is to begin.
        kwargs = dict(conversation.template_kwargs)
        if kwargs.get("reasoning_effort") in _EFFORTS and "reasoning_effort" in self._identifiers:
            kwargs["reasoning_effort"] = self._nearest_effort(kwargs["reasoning_effort"])
        messages = apply_rewrites(messages, self._rewrites_for(bool(tools)))
        kwargs |= {
            "tools": tools or None,
            "add_generation_prompt": conversation.add_generation_prompt and not is_continued,
            "continue_final_message": is_continued,
        }

        def apply(form: list[Message]) -> str:
            return self._apply(form, **kwargs)

        return _render_images(apply, messages, conversation, image_text) if image_text else apply(messages)

    def _apply(self, messages: list[Message], **arguments: Any) -> str:
        # Not `apply_chat_template`, whose newer releases drop the null content by which some templates know a call.
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._hf.get_chat_template(self._override, arguments.get("tools"))
        if self._needs_parts:
            messages = list(map(_with_text_part, messages))
        conversations: Any = [list(map(self._with_reasoning_keys, messages))]
        template_kwargs = self._hf.special_tokens_map | self._default_kwargs | arguments
        with cancellable_templates() if len(messages) > _MANY_MESSAGES else nullcontext():
            return render_jinja_template(conversations, chat_template=template, **template_kwargs)[0][0]

    def _with_reasoning_keys(self, message: Message) -> Message:
        if "reasoning_content" not in message or "reasoning_content" in self._identifiers:
            return message
        return message | dict.fromkeys(self._identifiers.intersection(_REASONING_KEYS), message["reasoning_content"])

    def _rewrites_for(self, has_tools: bool) -> list[Rewrite]:
        if has_tools not in self._rewrites:
            render = partial(self._apply, tools=[_PROBE_TOOL] if has_tools else None, add_generation_prompt=True)
            self._rewrites[has_tools] = find_rewrites(render)
        return self._rewrites[has_tools]

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in (self._try(tools=[_PROBE_TOOL]) or "")

    @cached_property
    def _shows_developer(self) -> bool:
        """A template that merely prints each role would show one that the model has never seen."""
        messages = [{"role": "developer", "content": "probe_developer"}, _QUESTION]
        return "developer" in self._identifiers and "probe_developer" in (self._try(messages) or "")

    def _nearest_effort(self, effort: str) -> str:
        """The APIs allow more levels than a template may know. Of two that are as near, the higher is taken."""
        known = _HARMONY_EFFORTS if "<|channel|>final<|message|>" in self.text else _EFFORTS
        level = _EFFORTS.index
        by_distance = sorted(known, key=lambda other: (abs(level(other) - level(effort)), -level(other)))
        return next((other for other in by_distance if self._try(reasoning_effort=other) is not None), effort)

    def _try(self, messages: list[Message] | None = None, **arguments: Any) -> str | None:
        try:
            return self._apply(messages or [_QUESTION], add_generation_prompt=True, **arguments)
        except Exception:
            return None

    def _check_syntax(self, tools: list[dict[str, Any]] | None) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self._apply([_QUESTION], tools=tools)
        except TemplateSyntaxError as error:
            fault = f"is not valid Jinja, at line {error.lineno}: {str(error.message).partition('. ')[0].rstrip('.')}"
            own = f"The model's chat template {fault}; restore its file, or give another with --chat-template."
            raise StartError(f"--chat-template {fault}." if self._override else own) from error
        except Exception:  # A valid template may still refuse this test conversation.
            return


def _with_text_part(message: Message) -> Message:
    text = message["content"]
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _render_images(
    apply: Callable[[list[Message]], str], messages: list[Message], conversation: Conversation, image_text: ImageText
) -> str:
    """A template gets images as parts where it shows them all. In other roles they are written into the text."""
    markers, count = conversation.images, len(markers_in(conversation))
    inline = [with_inline_images(message, markers, image_text.inline) for message in messages]
    parts = [with_parts(message, markers) for message in messages]
    users_parts = [own if own["role"] == "user" else other for own, other in zip(parts, inline, strict=True)]
    if not any(image_text.placeholder in (message["content"] or "") for message in messages):
        for form in (parts, users_parts):
            with suppress(Exception):
                if (prompt := apply(form)).count(image_text.placeholder) == count:
                    return prompt
    return apply(inline)


def _describe(function: dict[str, Any]) -> str:
    """Not as one JSON object, which small models copy when they mean to make a call."""
    schema = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    return f"- {function['name']}: {function.get('description', '')}\n  Schema of its arguments: {schema}"


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], instruction: str) -> list[Message]:
    text = _TOOL_PROMPT.format(listing="\n".join(_describe(tool["function"]) for tool in tools)) + instruction
    first, *rest = messages
    if first["role"] in ("assistant", "tool"):
        return [{"role": "user", "content": text.rstrip()}, *messages]
    return [{**first, "content": text + first["content"]}, *rest]


def _with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": "", "description": "", **tool["function"]}
    function["parameters"] = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": function}


def read_override(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    if not os.path.isfile(os.path.expanduser(value)):
        if value.lower() == "chatml":
            return _CHATML
        raise StartError(
            f"--chat-template must be a Jinja file, Jinja text or chatml, and {value!r} is neither; drop the flag to "
            "use the model's own template."
        )
    text = read_text(value)
    if "{{" not in text and "{%" not in text:
        raise StartError(f"--chat-template must be a Jinja template, and {value} holds none.")
    return text
