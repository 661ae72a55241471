"""The assistant's turn in any dialect: its job, and the reading of its text as reasoning, prose and calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from aserve.api.replies.parsers import CallArguments, CallStart, Piece, Reasoning, ReplyFormat, ReplyParser, ToolUse
from aserve.api.served_model import Served
from aserve.api.types import Delta, Job, Options
from aserve.messages import LogprobParams
from aserve.tokenization.conversation import Conversation
from aserve.tokenization.tokenizer import Tokenizer


@dataclass(slots=True)
class Span:
    """Neighbouring pieces of one kind, joined."""

    kind: str  # reasoning, content or call.
    text: str = ""  # For a call, its arguments.
    call_index: int = 0
    call_id: str | None = None  # This and the name are set where a call begins.
    name: str | None = None


class Turn:
    def __init__(
        self,
        served: Served,
        rid: str,
        conversation: Conversation,
        use: ToolUse,
        options: Options,
        logprob_params: LogprobParams | None = None,
        separate_reasoning: bool = True,
    ) -> None:
        self._format = served.reply_format
        prompt = served.render(conversation)
        continued = conversation.messages[-1]["content"] if conversation.continue_final else None
        self._plan = self._format.plan(
            prompt, use, options.grammar, separate_reasoning=separate_reasoning, continued=continued
        )
        kept = served.need_tokenizer("A chat").special_ids_of(self._plan.kept_tokens)
        options = replace(options, grammar=self._plan.grammar, text=replace(options.text, kept_tokens=kept))
        self.job = Job(rid, prompt, options, logprob_params, add_special_tokens=False)
        self._readers: dict[int, _Reader] = {}

    @property
    def reasoning_tokens(self) -> int:
        return sum(reader.reasoning_tokens for reader in self._readers.values())

    def read(self, delta: Delta) -> list[Span]:
        reader = self._readers.get(delta.sample.index)
        if reader is None:
            reader = self._readers[delta.sample.index] = _Reader(self._plan.parser())
        spans: list[Span] = []
        for piece in reader.read(delta):
            if isinstance(piece, CallStart):
                spans.append(Span("call", "", piece.index, self._format.new_call_id(), piece.name))
                continue
            is_call = isinstance(piece, CallArguments)
            kind = "call" if is_call else "reasoning" if isinstance(piece, Reasoning) else "content"
            if spans and spans[-1].kind == kind:
                spans[-1].text += piece.text
            else:
                spans.append(Span(kind, piece.text, getattr(piece, "index", 0)))
        return spans

    def finish_reason(self, delta: Delta) -> str | None:
        """Valid once the delta has been read."""
        reason = delta.ending.reason if delta.ending else None
        return "tool_calls" if reason == "stop" and self._readers[delta.sample.index].parser.calls else reason


def joined(spans: Iterable[Span], kind: str) -> str:
    return "".join(span.text for span in spans if span.kind == kind)


class ReasoningCount:
    """Counts the reasoning tokens of a sample whose text goes out unparsed."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._reader = _Reader(reply_format.plan(tokenizer.decode(prompt[-16:], False)).parser())

    def after(self, delta: Delta) -> int:
        if not self._reader.is_answering:  # The delta's own text may lack the markers, if they are special tokens.
            self._reader.read(replace(delta, pieces=list(map(self._tokenizer.token_text, delta.tokens))))
        return self._reader.reasoning_tokens


class _Reader:
    def __init__(self, parser: ReplyParser) -> None:
        self.parser = parser
        self.reasoning_tokens = 0
        self.is_answering = False

    def read(self, delta: Delta) -> list[Piece]:
        pieces: list[Piece] = []
        texts, position = iter(delta.pieces), delta.total - len(delta.tokens)
        # Token by token until the answer begins, since every token before that counts as reasoning.
        while not self.is_answering and (text := next(texts, None)) is not None:
            new = self.parser.feed(text)
            pieces += new
            position += 1
            self.is_answering = any(not isinstance(piece, Reasoning) for piece in new)
            if not self.is_answering and (new or self.reasoning_tokens):
                self.reasoning_tokens = position
        pieces += self.parser.feed("".join(texts))
        return pieces + self.parser.finish() if delta.ending else pieces
