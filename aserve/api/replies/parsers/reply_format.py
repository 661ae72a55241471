"""Decides, for a model and then for a request, how replies are parsed and which grammar they follow."""

import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from aserve.api.grammar import GrammarSpec, nodes
from aserve.api.replies.parsers.formats.base import ToolFormat
from aserve.api.replies.parsers.formats.harmony import HARMONY, HarmonyParser
from aserve.api.replies.parsers.formats.json_calls import PLAIN_JSON
from aserve.api.replies.parsers.formats.registry import TOOL_FORMATS, detect_tool_call_parser, tool_format
from aserve.api.replies.parsers.reasoning import (
    HARMONY_CHANNELS,
    REASONING_FORMATS,
    ReasoningFormat,
    Thinking,
    detect_reasoning_parser,
)
from aserve.api.replies.parsers.reply_parser import ReplyParser
from aserve.api.replies.parsers.tools import ToolOptions
from aserve.errors import RequestError, StartError


@dataclass(frozen=True, slots=True)
class ReplySpec:
    grammar: GrammarSpec | None
    """Replaces the request's own grammar."""
    kept_tokens: frozenset[str]
    """Markers that the parser must see, though the tokenizer may count them as special."""
    make_parser: Callable[[], ReplyParser]
    """Makes the parser of one sample."""
    reasoning_format: ReasoningFormat | None
    """None if the prompt has closed the thinking block, or the model has none."""
    starts_thinking: bool


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """How one model writes its replies. The two names are resolved: never `auto`."""

    tool_call_parser: str | None
    reasoning_parser: str | None
    tool_format: ToolFormat | None
    reasoning_format: ReasoningFormat | None

    @classmethod
    def choose(
        cls, template: str | None, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> Self:
        """Each name is a parser's, `none`, or `auto` or None to go by the template's text. Raises StartError."""
        template = template or ""
        tools = _resolve("--tool-call-parser", tool_call_parser, TOOL_FORMATS, detect_tool_call_parser(template))
        reasoning = _resolve(
            "--reasoning-parser", reasoning_parser, REASONING_FORMATS, detect_reasoning_parser(template)
        )
        is_off = (tool_call_parser or "").lower() == "none"
        calls = tool_format(tools, template) if tools else None if is_off else PLAIN_JSON
        markers = REASONING_FORMATS[reasoning] if reasoning else None
        if calls is HARMONY or markers is HARMONY_CHANNELS:  # One parser reads both, so either name chooses it.
            if (tools and calls is not HARMONY) or markers not in (None, HARMONY_CHANNELS):
                raise StartError(f"--tool-call-parser {tools} and --reasoning-parser {reasoning} cannot be combined.")
            if calls:
                tools, calls = tools or "gpt-oss", HARMONY
            markers = HARMONY_CHANNELS
        return cls(tools, reasoning, calls, markers)

    @property
    def has_plain_calls(self) -> bool:
        """Whether the prompt must explain how to call a tool, since the template's own way cannot be parsed."""
        return self.tool_format is PLAIN_JSON

    def describe(self) -> str:
        calls = self.tool_call_parser or ("plain JSON" if self.has_plain_calls else "none")
        return f"Tool-call parser: {calls}. Reasoning parser: {self.reasoning_parser or 'none'}."

    def new_call_id(self) -> str:
        """An id that the model's template accepts when the call comes back in the history."""
        digits = secrets.token_hex(12)
        return digits[:9] if self.tool_format and self.tool_format.short_ids else f"call_{digits}"

    def for_request(
        self,
        prompt: str,
        tool_options: ToolOptions | None = None,
        grammar: GrammarSpec | None = None,
        *,
        separate_reasoning: bool = True,
        continued: str | None = None,
    ) -> ReplySpec:
        """How to constrain and parse the reply to a rendered prompt. Raises RequestError.

        `grammar` is the request's own. It binds the answer after any thinking block, unless the answer is a call.
        `continued` is the text of the assistant's turn that the prompt leaves open, if it leaves one.
        """
        tool_options = tool_options or ToolOptions()
        tool_options = replace(tool_options, parallel=tool_options.parallel and tool_options.name is None)
        tools = {tool.name: tool for tool in tool_options.callable_tools()}
        is_harmony = self.reasoning_format is HARMONY_CHANNELS
        call_format = self.tool_format if tools else None
        if tool_options.is_forced and call_format is None:  # A forced call is parsed even with --tool-call-parser none.
            call_format = HARMONY if is_harmony else PLAIN_JSON
        thinking = self.reasoning_format.thinking(prompt, continued) if self.reasoning_format else "none"
        markers = self.reasoning_format if thinking != "none" else None
        parsed_markers = markers
        if markers and grammar:  # Inside structured output, a reasoning marker is data, such as part of a JSON string.
            parsed_markers = replace(markers, may_recur=False)
        elif not grammar and self.reasoning_format and self.reasoning_format.may_recur:
            parsed_markers = self.reasoning_format  # Parsed even where the prompt has turned thinking off.

        try:
            grammar = _reply_grammar(grammar, call_format, tool_options, markers, thinking)
        except RecursionError:
            raise RequestError("The parameters of a tool are nested too deeply.") from None
        kept = {*(call_format.tokens if call_format else ()), *(parsed_markers.tokens if parsed_markers else ())}
        parser = partial(
            HarmonyParser if is_harmony else ReplyParser,
            reasoning_format=self.reasoning_format if is_harmony else parsed_markers,
            thinking=thinking,
            separate_reasoning=separate_reasoning and self.reasoning_parser is not None,
            tool_format=call_format,
            tools=tools,
            parallel=tool_options.parallel,
            continues_content=bool(continued) and thinking == "none",
        )
        return ReplySpec(
            grammar, frozenset(HARMONY.tokens if is_harmony else kept), parser, markers, thinking == "open"
        )


def _resolve(flag: str, name: str | None, known: Collection[str], detected: str | None) -> str | None:
    name = name and name.lower()
    if name in (None, "auto"):
        return detected
    if name == "none":
        return None
    for candidate in known:  # vLLM spells them deepseek_r1, minimax_m2 and llama3_json.
        if re.sub("[-_]", "", candidate) == re.sub("_json$|[-_]", "", str(name)):
            return candidate
    raise StartError(f"{flag} must be auto, none or one of {', '.join(known)}, not {name!r}.")


def _reply_grammar(
    own: GrammarSpec | None,
    call_format: ToolFormat | None,
    tool_options: ToolOptions,
    markers: ReasoningFormat | None,
    thinking: Thinking,
) -> GrammarSpec | None:
    tools, parallel, grammar = tool_options.callable_tools(), tool_options.parallel, own
    if call_format and tool_options.is_forced:
        grammar = _structural_tag(call_format.forced_grammar(tools, parallel))
    elif own:
        calls = nodes.serialize(call_format.forced_grammar(tools, parallel)) if call_format else ""
        grammar = replace(own, alternative=calls)
        if markers and own.kind not in ("json_schema", "choice") and markers.end in own.text:
            return grammar  # The request's grammar describes the thinking block itself.
        grammar = replace(grammar, header=markers.answer_header if markers else "")
    elif call_format is HARMONY and not markers:  # A harmony message that is continued cannot become a call.
        return None
    elif call_format and (tool_options.allowed is not None or any(tool.strict for tool in tools)):
        grammar = _structural_tag(call_format.auto_grammar(tools, parallel))
    return replace(grammar, prelude=nodes.serialize(markers.grammar(thinking))) if grammar and markers else grammar


def _structural_tag(node: nodes.Node) -> GrammarSpec:
    return GrammarSpec("structural_tag", nodes.serialize({"format": node}))
