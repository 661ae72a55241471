"""The prefix tree. Each node is one full page of KV, and the edge to it is that page's tokens."""

from array import array

ROOT = 0  # The scratch page, which is never cached, stands for the empty prefix.


class RadixTree:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._children: dict[tuple[int, bytes], int] = {}
        self._edges: dict[int, tuple[int, bytes]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._edges

    def match(self, tokens: "array[int]", most_tokens: int) -> list[int]:
        """The pages of the longest cached prefix."""
        pages: list[int] = []
        for index in range(most_tokens // self._page_size):
            page = self._children.get(self._edge(tokens, pages, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def insert(self, tokens: "array[int]", pages: list[int], index: int) -> int:
        """Adds `pages[index]` below the page before it. Returns it, or the equal page that was there first."""
        edge = self._edge(tokens, pages, index)
        page = self._children.setdefault(edge, pages[index])
        self._edges[page] = edge
        return page

    def remove(self, page: int) -> None:
        """The caller removes a page's descendants first."""
        del self._children[self._edges.pop(page)]

    def clear(self) -> None:
        self._children.clear()
        self._edges.clear()

    def _edge(self, tokens: "array[int]", pages: list[int], index: int) -> tuple[int, bytes]:
        start = index * self._page_size
        return pages[index - 1] if index else ROOT, tokens[start : start + self._page_size].tobytes()
