"""What every wire format of tool calls provides: a reader of one call, and the grammar of its calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from aserve.api.grammar import nodes
from aserve.api.grammar.nodes import Node
from aserve.api.replies.parsers.arguments import escape
from aserve.api.replies.parsers.cursor import Cursor, Reading
from aserve.api.replies.parsers.parameters import Parameters
from aserve.api.replies.parsers.tools import Tool
from aserve.api.replies.parsers.writer import PieceWriter

_ANY_OBJECT = {"type": "object"}


class CallSite(NamedTuple):
    """A place in a reply where a call may begin."""

    cursor: Cursor
    writer: PieceWriter
    tools: Mapping[str, Tool]
    markers: set[str]  # The triggers and leaders that came just before.


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Reading is lenient, since models drop and repeat markers. Forcing writes the one trained spelling."""

    # A call is read as: a trigger, any leaders, what `read_call` takes, any trailers, and perhaps the next call.
    triggers: tuple[str, ...] = ()
    leaders: tuple[str, ...] = ()
    trailers: tuple[str, ...] = ()
    may_open_bare: bool = False  # A call needs no trigger at the very start of the answer.
    tokens: tuple[str, ...] = ()  # The markers that a tokenizer may count as special.
    stop_tokens: tuple[str, ...] = ()  # These hand the turn to the tool, but checkpoints may not list them as EOS.

    # Calls are written as: opening, (before_name NAME after_name ARGUMENTS after_call) with separators, closing.
    opening: str = ""
    before_name: str = ""
    after_name: str = ""
    after_call: str = ""
    separator: str = ""
    closing: str = ""
    example_arguments: str = '{"key": "value"}'

    short_ids: bool = False  # The template refuses any call id but nine letters and digits.

    @abstractmethod
    def read_call(self, site: CallSite) -> Reading[bool]:
        """Read one call into the writer. If the text is no call, write nothing and return False."""

    def arguments_grammar(self, parameters: Parameters) -> Node:
        return parameters.as_json(parameters.schema)

    def forced_grammar(self, tools: Sequence[Tool], parallel: bool) -> Node:
        """Calls, and nothing else."""
        calls = nodes.repeated(self._calls(tools), self.separator, at_least_one=True, at_most_one=not parallel)
        return nodes.tag(self.opening, calls, self.closing)

    def auto_grammar(self, tools: Sequence[Tool], parallel: bool) -> Node:
        """Free text, in which any call goes to one of the tools, and follows its schema if that is strict."""
        tools = with_strict_schemas_only(tools)
        calls = self._calls(tools)
        tags, triggers = [], []
        if self.opening:
            tags, triggers = [self.forced_grammar(tools, parallel)], [self.triggers[0]]
        else:
            for trigger in self.triggers:  # A model may leave out the outer one of two.
                if (start := self.before_name.find(trigger)) >= 0:
                    tags += [{**call, "begin": call["begin"][start:]} for call in calls]
                    triggers.append(trigger)
        if self.may_open_bare:  # Only the tool's name tells such a call from an answer in JSON.
            tags += calls
            triggers += [f'{self.before_name}{escape(tool.name)}"' for tool in tools]
        return nodes.triggered(tags, triggers, at_most_one=not parallel)

    def example(self) -> str:
        """A call for the prompt to show, where the chat template does not."""
        call = f"{self.before_name}function_name{self.after_name}{self.example_arguments}{self.after_call}"
        return self.opening + call + self.closing

    def names_a_tool(self, name: str, site: CallSite) -> bool:
        """A client can answer a call to a wrong name, so that counts too, behind a marker that means nothing else."""
        return name in site.tools or bool(name and site.markers.intersection(self.tokens))

    def _calls(self, tools: Sequence[Tool]) -> list[Node]:
        return [
            nodes.tag(
                self.before_name + escape(tool.name) + self.after_name,
                self.arguments_grammar(Parameters(tool)),
                self.after_call,
            )
            for tool in tools
        ]


def with_strict_schemas_only(tools: Sequence[Tool]) -> list[Tool]:
    return [tool if tool.strict else replace(tool, parameters=_ANY_OBJECT) for tool in tools]
