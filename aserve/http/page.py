"""The page at the root: one static file, under a policy that lets only its own script and style run."""

import base64
import hashlib
import re
from importlib.resources import files

from aiohttp import web


class Page:
    def __init__(self) -> None:
        self._html = files("aserve.http").joinpath("page.html").read_text(encoding="utf-8")
        policy = (
            "default-src 'none'",
            f"script-src '{self._digest('script')}'",
            f"style-src '{self._digest('style')}'",
            "connect-src 'self'",
            "img-src data:",  # Attached images, and the empty icon that keeps a browser from asking for one.
            "base-uri 'none'",
            "form-action 'none'",
            "frame-ancestors 'none'",
            "require-trusted-types-for 'script'",
        )
        self._headers = {
            "Content-Security-Policy": "; ".join(policy),
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }

    async def handle(self, request: web.Request) -> web.Response:
        return web.Response(text=self._html, content_type="text/html", headers=self._headers)

    def _digest(self, tag: str) -> str:
        (source,) = re.findall(f"<{tag}[^>]*>(.*?)</{tag}>", self._html, re.DOTALL)
        return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
