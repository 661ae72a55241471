"""Collects what a parser has recognised as pieces."""

from dataclasses import replace

from aserve.api.replies.parsers.pieces import Content, Piece, Reasoning, ToolCallArguments, ToolCallStart


class PieceWriter:
    def __init__(self, parallel: bool, has_content: bool = False) -> None:
        self.calls = 0
        self.has_content = has_content
        self._parallel = parallel
        self._drops_call = False  # Parallel calls are off, and the call being read is not the first.
        self._pieces: list[Piece] = []
        self._held_space = ""

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def reasoning(self, text: str) -> None:
        self._add_text(Reasoning, text)

    def content(self, text: str) -> None:
        self.has_content = self.has_content or bool(text.strip())
        self._add_text(Content, text)

    def drop_space(self) -> None:
        self._held_space = ""

    def release_space(self) -> None:
        self._add(Content(self._held_space))
        self.drop_space()

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        self.drop_space()
        self._drops_call = self.calls > 0 and not self._parallel
        if not self._drops_call:
            self._pieces.append(ToolCallStart(self.calls, name, call_id))
            self.calls += 1

    def arguments(self, text: str) -> None:
        if not self._drops_call:
            self._add(ToolCallArguments(self.calls - 1, text))

    def _add_text(self, kind: type[Content | Reasoning], text: str) -> None:
        """Trailing whitespace waits, because a marker may follow it."""
        if body := text.rstrip():
            self._add(kind(self._held_space + body))
            self._held_space = text[len(body) :]
        else:
            self._held_space += text

    def _add(self, piece: Content | Reasoning | ToolCallArguments) -> None:
        if not piece.text:
            return
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, Content | Reasoning | ToolCallArguments) and type(last) is type(piece):
            self._pieces[-1] = replace(last, text=last.text + piece.text)
        else:
            self._pieces.append(piece)
