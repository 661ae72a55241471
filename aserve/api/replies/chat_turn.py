"""The assistant's turn in any dialect: its input, and its output as reasoning, content and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from aserve.api.replies.parsers import (
    Content,
    Piece,
    Reasoning,
    ReplyFormat,
    ReplyParser,
    ToolCallArguments,
    ToolCallStart,
    ToolOptions,
)
from aserve.api.served_model import ServedModel
from aserve.api.types import Delta, GenerateInput, GenerationOptions
from aserve.messages import LogprobParams
from aserve.tokenization.conversation import Conversation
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
        prompt = served.apply_chat_template(conversation)
        continued = conversation.messages[-1]["content"] if conversation.continue_final_message else None
        self._spec = self._format.for_request(
            prompt, tool_options, options.grammar, separate_reasoning=separate_reasoning, continued=continued
        )
        kept = served.require_tokenizer("A chat").special_ids_of(self._spec.kept_tokens)
        options = replace(options, grammar=self._spec.grammar, detokenize=replace(options.detokenize, kept_tokens=kept))
        self.input = GenerateInput(rid, prompt, options, logprob_params, add_special_tokens=False)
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
        return spans

    def finish_reason(self, delta: Delta) -> str | None:
        """Valid once the delta has been read."""
        reason = delta.finish.reason if delta.finish else None
        return "tool_calls" if reason == "stop" and self._parsers[delta.sample.index].parser.calls else reason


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
