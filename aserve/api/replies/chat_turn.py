"""The assistant's turn in any dialect: its input, and its output as reasoning, content and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from aserve.api.grammar.thinking_budget import ThinkingBudget
from aserve.api.replies.parsers import (
    Content,
    Piece,
    Reasoning,
    ReplyFormat,
    ReplyParser,
    ReplySpec,
    ToolCallArguments,
    ToolCallStart,
    ToolOptions,
    parse_arguments,
)
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, GenerateInput, GenerationOptions
from aserve.messages import LogprobParams
from aserve.tokenization.conversation import Conversation
from aserve.tokenization.detokenize import ThinkingBlock
from aserve.tokenization.tokenizer import Tokenizer

_KINDS = {Reasoning: "reasoning", Content: "content", ToolCallArguments: "tool_call"}


@dataclass(slots=True)
class Span:
    """Neighbouring pieces of one kind, joined."""

    kind: str  # reasoning, content or tool_call.
    text: str = ""  # For a tool call, its arguments.
    call_index: int = 0
    call_id: str | None = None  # `call_id` and `name` are set only in a tool call's first span.
    name: str | None = None
    is_custom: bool = False  # A call to a custom tool comes in one span, whose text is the tool's input.


class ChatTurn:
    def __init__(
        self,
        served: ServedModel,
        rid: str,
        conversation: Conversation,
        tool_options: ToolOptions,
        options: GenerationOptions,
        logprob_params: LogprobParams | None = None,
        separate_reasoning: bool = True,
    ) -> None:
        self._format = served.reply_format
        prompt, images = served.apply_chat_template(conversation)
        continued = conversation.messages[-1]["content"] if conversation.continue_final_message else None
        self._spec = self._format.for_request(
            prompt, tool_options, options.grammar, separate_reasoning=separate_reasoning, continued=continued
        )
        tokenizer = served.require_tokenizer("A chat")
        kept = options.detokenize.kept_tokens | tokenizer.special_ids_of(self._spec.kept_tokens)
        detokenize = replace(options.detokenize, kept_tokens=kept, thinking_block=_thinking_block(self._spec))
        self.input = GenerateInput(
            rid,
            prompt,
            replace(options, grammar=self._spec.grammar, detokenize=detokenize),
            logprob_params,
            add_special_tokens=False,
            thinking_budget=_thinking_budget(self._spec, tokenizer, options.thinking_budget),
            images=images,
        )
        self._custom_tools = {tool.name for tool in tool_options.tools if tool.is_custom}
        self._custom_calls: dict[int, Span] = {}  # For each sample, the call that is still arriving.
        self._parsers: dict[int, _SampleParser] = {}

    @property
    def reasoning_tokens(self) -> int:
        return sum(sample_parser.reasoning_tokens for sample_parser in self._parsers.values())

    def read(self, delta: Delta) -> list[Span]:
        sample_parser = self._parsers.get(delta.sample.index)
        if sample_parser is None:
            sample_parser = self._parsers[delta.sample.index] = _SampleParser(self._spec.make_parser())
        spans: list[Span] = []
        for piece in sample_parser.read(delta):
            if isinstance(piece, ToolCallStart):
                spans.append(Span("tool_call", "", piece.index, piece.id or self._format.new_call_id(), piece.name))
                continue
            kind = _KINDS[type(piece)]
            if spans and spans[-1].kind == kind:
                spans[-1].text += piece.text
            else:
                spans.append(Span(kind, piece.text, getattr(piece, "index", 0)))
        return self._with_whole_custom_calls(delta, spans) if self._custom_tools else spans

    def _with_whole_custom_calls(self, delta: Delta, spans: list[Span]) -> list[Span]:
        """The model writes a custom tool's input as a JSON argument, which is unwrapped once the call has ended."""
        released, held = [], self._custom_calls.pop(delta.sample.index, None)
        for span in spans:
            if held and span.kind == "tool_call" and not span.name:
                held.text += span.text
                continue
            if held:
                released.append(_unwrapped(held))
            held = span if span.name in self._custom_tools else None
            if not held:
                released.append(span)
        if held and delta.finish:
            released.append(_unwrapped(held))
        elif held:
            self._custom_calls[delta.sample.index] = held
        return released

    def finish_reason(self, delta: Delta) -> str | None:
        """Valid once the delta has been read."""
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self._parsers[delta.sample.index].parser.calls else reason


def _thinking_block(spec: ReplySpec) -> ThinkingBlock | None:
    if not (markers := spec.reasoning_format):
        return None
    if markers.answer_header:  # Harmony's answer may come with no reasoning before it, but never without its header.
        return ThinkingBlock("", markers.answer_header)
    return ThinkingBlock("" if spec.starts_thinking else markers.start, markers.end)


def _thinking_budget(spec: ReplySpec, tokenizer: Tokenizer, tokens: int | None) -> ThinkingBudget | None:
    if tokens is None or not (markers := spec.reasoning_format):
        return None
    return ThinkingBudget(
        tokenizer, tokens, "" if spec.starts_thinking else markers.start, markers.end, markers.closings
    )


def _unwrapped(call: Span) -> Span:
    values = list(parse_arguments(call.text).values())
    is_one_string = len(values) == 1 and isinstance(values[0], str)
    return replace(call, text=values[0] if is_one_string else call.text, is_custom=True)


def joined(spans: Iterable[Span], kind: str) -> str:
    return "".join(span.text for span in spans if span.kind == kind)


class ReasoningTokenCounter:
    """Counts the reasoning tokens of a sample whose text goes out unparsed."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        prompt_end = tokenizer.decode(prompt[-16:], skip_special_tokens=False)  # It may open a thinking block.
        self._parser = _SampleParser(reply_format.for_request(prompt_end).make_parser())

    def count(self, delta: Delta) -> int:
        if not self._parser.is_answering:  # The delta's own text may lack the markers, if they are special tokens.
            self._parser.read(replace(delta, token_texts=list(map(self._tokenizer.token_text, delta.tokens))))
        return self._parser.reasoning_tokens


class _SampleParser:
    def __init__(self, parser: ReplyParser) -> None:
        self.parser = parser
        self.reasoning_tokens = 0
        self.is_answering = False

    def read(self, delta: Delta) -> list[Piece]:
        pieces: list[Piece] = []
        texts, position = iter(delta.token_texts), delta.completion_tokens - len(delta.tokens)
        # Token by token until the answer begins, since every token before that counts as reasoning.
        while not self.is_answering and (text := next(texts, None)) is not None:
            new = self.parser.feed(text)
            pieces += new
            position += 1
            self.is_answering = any(not isinstance(piece, Reasoning) for piece in new)
            if not self.is_answering and (new or self.reasoning_tokens):
                self.reasoning_tokens = position
        pieces += self.parser.feed("".join(texts))
        if delta.finish:
            is_cut = delta.finish.reason != "stop" or isinstance(delta.finish.matched, str)
            pieces += self.parser.finish(is_cut)
        return pieces
