"""The constraint that a request asks for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class GrammarSpec:
    """`ebnf` is GBNF or Lark, `choice` a JSON list of strings, and `json_object` needs no text."""

    kind: Literal["json_schema", "json_object", "regex", "ebnf", "choice", "structural_tag", "lark"]
    text: str = ""
    # Both are structural-tag formats as JSON. The output is the prelude, then the grammar or its alternative.
    prelude: str = ""
    alternative: str = ""
