"""How each family of models spells tool calls and thinking, and how a chat template gives that away."""

from dataclasses import dataclass, replace

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Reading is lenient, since models drop and repeat markers. Forcing writes the one trained spelling."""

    # A call is read as: a trigger, any leaders, its name and arguments, any trailers, and perhaps the next call.
    triggers: tuple[str, ...] = ()
    leaders: tuple[str, ...] = ()
    joiners: tuple[str, ...] = ()  # Between a bare name and its arguments. Without them the name is inside the JSON.
    trailers: tuple[str, ...] = ()
    may_open_bare: bool = False  # A call needs no trigger at the very start of the answer.
    tokens: tuple[str, ...] = ()  # The markers that a tokenizer may count as special.

    # Calls are forced as: opening, (before_name NAME after_name ARGUMENTS after_call) with separators, closing.
    opening: str = ""
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_call: str = "}"
    separator: str = "\n"
    closing: str = ""

    short_ids: bool = False  # The template refuses any call id but nine letters and digits.


PLAIN_JSON = ToolFormat(
    triggers=("<tool_call>", "```json"),
    leaders=("[",),
    trailers=("</tool_call>", "```", ",", "]"),
    may_open_bare=True,
    tokens=("<tool_call>", "</tool_call>"),
)
"""For a model with no known format, which the prompt asks for bare JSON. Models tend to wrap it all the same."""

_HERMES = ToolFormat(
    triggers=("<tool_call>",),
    trailers=("</tool_call>",),
    tokens=("<tool_call>", "</tool_call>"),
    before_name='<tool_call>\n{"name": "',
    after_call="}\n</tool_call>",
)
_LLAMA3 = ToolFormat(
    triggers=("<|python_tag|>",),
    trailers=(";", ","),
    may_open_bare=True,
    tokens=("<|python_tag|>",),
    opening="<|python_tag|>",
    after_name='", "parameters": ',
    separator="; ",
)

CALL_ID = "[CALL_ID]"
"""Mistral's marker between a tool's name and its arguments. Unlike other joiners, it is followed by an id."""

_MISTRAL = ToolFormat(
    triggers=("[TOOL_CALLS]",),
    leaders=("[",),
    joiners=("[ARGS]", CALL_ID),
    trailers=(",", "]"),
    tokens=("[TOOL_CALLS]", "[ARGS]", CALL_ID),
    opening="[TOOL_CALLS][",
    separator=", ",
    closing="]",
    short_ids=True,
)
_MISTRAL_NAME_FIRST = replace(
    _MISTRAL, opening="", before_name="[TOOL_CALLS]", after_name="[ARGS]", after_call="", separator="", closing=""
)

_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = _DEEPSEEK_TOKENS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
_DEEPSEEK_V31 = ToolFormat(
    triggers=(_CALLS_BEGIN, _CALL_BEGIN),
    joiners=(_SEP,),
    trailers=(_CALL_END, _CALLS_END),
    tokens=_DEEPSEEK_TOKENS,
    opening=_CALLS_BEGIN,
    before_name=_CALL_BEGIN,
    after_name=_SEP,
    after_call=_CALL_END,
    separator="",
    closing=_CALLS_END,
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    leaders=(f"function{_SEP}",),
    joiners=("```json",),
    trailers=("```", _CALL_END, _CALLS_END),
    before_name=f"{_CALL_BEGIN}function{_SEP}",
    after_name="\n```json\n",
    after_call=f"\n```{_CALL_END}",
    separator="\n",
)

_TOOL_FORMATS = {
    "hermes": _HERMES,
    "qwen": _HERMES,
    "qwen25": _HERMES,
    "llama3": _LLAMA3,
    "mistral": _MISTRAL,
    "deepseekv3": _DEEPSEEK_V3,
    "deepseekv31": _DEEPSEEK_V31,
}
TOOL_CALL_PARSERS = tuple(_TOOL_FORMATS)

ALWAYS_THINKING = ("deepseek-r1", "qwen3-thinking")
"""These models start inside the block even where their template does not open it."""

REASONING_PARSERS = (*ALWAYS_THINKING, "deepseek-v3", "qwen3")


def tool_format(name: str, template: str) -> ToolFormat:
    return _MISTRAL_NAME_FIRST if name == "mistral" and "[ARGS]" in template else _TOOL_FORMATS[name]


def detect_tool_call_parser(template: str) -> str | None:
    if _CALL_BEGIN in template:
        return "deepseekv3" if "```json" in template else "deepseekv31"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<tool_call>" in template:
        # Some families put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else "qwen"
    if "<|start_header_id|>" in template and "ipython" in template:
        return "llama3"
    return None


def detect_reasoning_parser(template: str) -> str | None:
    if THINK_CLOSE not in template and THINK_OPEN not in template:
        return None
    return "deepseek-v3" if "<\uff5cAssistant\uff5c>" in template else "qwen3"
