"""How each family's models write a whole reply, from the reasoning, the words and the calls in it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from aserve.api.replies.parsers import ReplyFormat
from tests.api.replies.replies import SPELLINGS, write_calls


@dataclass
class Family:
    tool_parser: str
    reasoning_parser: str
    write_calls: Callable
    thought: str = "<think>\n%s\n</think>\n\n"
    answer: str = "%s"
    preamble: str = "%s"
    template: str = ""
    most_calls: int = 3

    @property
    def format(self):
        return ReplyFormat.choose(self.template, self.tool_parser, self.reasoning_parser)

    def write(self, reasoning="", content="", calls=()):
        words = (self.preamble if calls else self.answer) % content if content else ""
        return (self.thought % reasoning if reasoning else "") + words + (self.write_calls(calls) if calls else "")

    @property
    def special_tokens(self):
        """Tags with an attribute, and the inner tags of Qwen and MiniMax, are plain text to their tokenizers."""
        sample = self.write("a", "a", [("f", {"a": "a"})]) + self.write(content="a")
        tags = set(re.findall(r"<[^<>=\s]+>|\[/?[A-Z_]+\]", sample))
        return sorted(tags - {"</parameter>", "</function>", "</invoke>"})


def _in_json(spelling):
    def write(calls):
        return write_calls(spelling, [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls])

    parser, _, call, _, _ = SPELLINGS[spelling]
    return Family(parser, "qwen3", write, template=call)


def _in_tags(call, argument, separator, section="%s"):
    def raw(value):
        return value if isinstance(value, str) else json.dumps(value)

    def one(name, arguments):
        return call % (name, "".join(argument % (key, raw(value)) for key, value in arguments.items()))

    return lambda calls: section % separator.join(one(*pair) for pair in calls)


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _gemma(calls):
    return "".join(f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>" for name, arguments in calls)


def _harmony(calls):
    ((name, arguments),) = calls
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


def _kimi(calls):
    call = "<|tool_call_begin|>functions.%s:%d<|tool_call_argument_begin|>%s<|tool_call_end|>"
    written = "".join(call % (name, index, json.dumps(arguments)) for index, (name, arguments) in enumerate(calls))
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"


def _minicpm(calls):
    lines = [f"{name}({','.join(f'{k}={json.dumps(v)}' for k, v in given.items())})" for name, given in calls]
    return "<|tool_call_start|>\n```python\n" + "\n".join(lines) + "\n```\n<|tool_call_end|>"


_QWEN = _in_tags("<tool_call>\n<function=%s>\n%s</function>\n</tool_call>", "<parameter=%s>\n%s\n</parameter>\n", "\n")
_GLM45 = _in_tags("<tool_call>%s\n%s</tool_call>", "<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n", "\n")
_GLM47 = _in_tags("<tool_call>%s%s</tool_call>", "<arg_key>%s</arg_key><arg_value>%s</arg_value>", "")
_MINIMAX = _in_tags(
    '<invoke name="%s">\n%s</invoke>\n',
    '<parameter name="%s">%s</parameter>\n',
    "",
    "<minimax:tool_call>\n%s</minimax:tool_call>",
)
FAMILIES = {spelling: _in_json(spelling) for spelling in SPELLINGS} | {
    "qwen-xml": Family("qwen3_coder", "qwen3", _QWEN),
    "glm45": Family("glm45", "glm45", _GLM45),
    "glm47": Family("glm47", "glm45", _GLM47),
    "minimax": Family("minimax-m2", "minimax", _MINIMAX),
    "kimi": Family("kimi_k2", "kimi_k2", _kimi),
    "gemma4": Family("gemma4", "gemma4", _gemma, "<|channel>thought\n%s\n<channel|>"),
    "minicpm3": Family("minicpm3", "minicpm3", _minicpm, "<|thought_start|>\n%s\n<|thought_end|>\n"),
    "harmony": Family(
        "gpt-oss",
        "gpt-oss",
        _harmony,
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s",
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
        most_calls=1,
    ),
}
FAMILIES["mistral-name-first"].reasoning_parser = "mistral"
FAMILIES["mistral-name-first"].thought = "[THINK]%s[/THINK]"
