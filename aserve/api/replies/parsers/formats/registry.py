"""Each tool-call format under SGLang's and vLLM's names, and how a chat template gives it away."""

from aserve.api.replies.parsers.formats import json_calls, xml_calls
from aserve.api.replies.parsers.formats.base import ToolFormat
from aserve.api.replies.parsers.formats.gemma4 import GEMMA4
from aserve.api.replies.parsers.formats.harmony import HARMONY
from aserve.api.replies.parsers.formats.pythonic import MINICPM3

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": json_calls.HERMES,
    "qwen": json_calls.HERMES,
    "qwen25": json_calls.HERMES,
    "qwen3_coder": xml_calls.QWEN3_CODER,
    "qwen3_xml": xml_calls.QWEN3_CODER,
    "llama3": json_calls.LLAMA3,
    "mistral": json_calls.MISTRAL,
    "deepseekv3": json_calls.DEEPSEEK_V3,
    "deepseekv31": json_calls.DEEPSEEK_V31,
    "kimi_k2": json_calls.KIMI_K2,
    "glm": xml_calls.GLM45,
    "glm45": xml_calls.GLM45,
    "glm47": xml_calls.GLM47,
    "minimax-m2": xml_calls.MINIMAX_M2,
    "gemma4": GEMMA4,
    "gpt-oss": HARMONY,
    "openai": HARMONY,
    "minicpm3": MINICPM3,
}

# A template has the first format of which it holds every sign.
_SIGNS = {
    "gpt-oss": ("<|channel|>final<|message|>",),
    "gemma4": ("<|tool_call>", "call:"),
    "deepseekv3": (json_calls.DEEPSEEK_V31.before_name, "```json"),
    "deepseekv31": (json_calls.DEEPSEEK_V31.before_name,),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "mistral": ("[TOOL_CALLS]",),
    "minimax-m2": ("<minimax:tool_call>",),
    "minicpm3": ("<|tool_call_start|>", "```python"),
    "qwen3_coder": ("<tool_call>", "<function="),
    "glm47": ("<tool_call>", "</arg_key><arg_value>"),
    "glm45": ("<tool_call>", "<arg_key>"),
    "qwen": ("<tool_call>",),
    "llama3": ("<|start_header_id|>", "ipython"),
}


def tool_format(name: str, template: str) -> ToolFormat:
    return json_calls.MISTRAL_NAME_FIRST if name == "mistral" and "[ARGS]" in template else TOOL_FORMATS[name]


def detect_tool_call_parser(template: str) -> str | None:
    return next((name for name, signs in _SIGNS.items() if all(sign in template for sign in signs)), None)
