"""A request's tools, and what it asks of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from aserve.errors import RequestError


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None  # A JSON schema.
    strict: bool = False  # Its calls follow the whole schema, even where the model chooses whether to call.
    is_custom: bool = False  # OpenAI's tool that takes free text. The model sees a function of one string, `input`.


@dataclass(frozen=True, slots=True)
class ToolOptions:
    tools: Sequence[Tool] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # Forces exactly one call, to this tool, whatever `choice` is.
    parallel: bool = True  # If false, the reply has at most one call.
    allowed: Collection[str] | None = None  # The model sees all the tools, but may call only these.

    @property
    def is_forced(self) -> bool:
        return self.name is not None or self.choice == "required"

    def callable_tools(self) -> list[Tool]:
        by_name = {tool.name: tool for tool in reversed(self.tools)}
        names = [self.name] if self.name is not None else self.allowed
        for name in names or ():
            if name not in by_name:
                raise RequestError(f"tool_choice names {name!r}, which is not one of the tools.")
        tools = list(self.tools) if names is None else [by_name[name] for name in dict.fromkeys(names)]
        if self.is_forced and not tools:
            raise RequestError("tool_choice requires a call, but no tools are given.")
        return tools if self.is_forced or self.choice == "auto" else []
