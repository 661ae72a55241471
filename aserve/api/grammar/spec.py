"""The constraint that a request asks for."""

from dataclasses import dataclass
from typing import Literal

MAX_GRAMMAR_CHARACTERS = 1 << 20


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """`ebnf` is GBNF or Lark, `choice` a JSON list of strings, and `json_object` needs no text."""

    kind: Literal["json_schema", "json_object", "regex", "ebnf", "choice", "structural_tag", "lark"]
    text: str = ""
    strict: bool = True  # If false, a JSON schema loses the rules that cannot be enforced, instead of being refused.
    # The output is the prelude, then either the header and the grammar, or the alternative.
    prelude: str = ""  # A structural tag's format, as JSON.
    header: str = ""  # Plain text.
    alternative: str = ""  # A structural tag's format, as JSON.
