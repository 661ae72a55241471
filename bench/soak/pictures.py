"""Chats with pictures, some of which the server has seen before, and some of which are broken."""

import base64
import io
import random

from PIL import Image

from bench.soak.traffic import Body, Traffic, check, check_usage

_ROUTE = "/v1/chat/completions"
_LONGEST_SIDE = 72


def draw_picture(rng: random.Random, size: tuple[int, int] | None = None) -> str:
    """Noise, as a data URL."""
    width, height = size or (rng.randint(8, _LONGEST_SIDE), rng.randint(8, _LONGEST_SIDE))
    image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
    kind = rng.choice(["png", "jpeg", "webp", "gif"])
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_about(pictures: list[str], question: str) -> list[Body]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


class PictureClients:
    def __init__(self, traffic: Traffic, seed: int) -> None:
        self._traffic = traffic
        rng = random.Random(seed)
        self._familiar = [draw_picture(rng) for _ in range(6)]

    async def picture(self, rng: random.Random) -> None:
        body = self._body(rng, self._pictures(rng)) | {"n": rng.choice([1, 1, 1, 2])}
        counted = await self._traffic.post("/tokenize", {"messages": body["messages"]})
        check_usage(body | {"prompt": counted["tokens"]}, await self._traffic.post(_ROUTE, body))

    async def picture_disconnect(self, rng: random.Random) -> None:
        await self._traffic.abandon(rng, _ROUTE, self._body(rng, self._pictures(rng)))

    async def broken_picture(self, rng: random.Random) -> None:
        head, _, data = draw_picture(rng, (_LONGEST_SIDE, _LONGEST_SIDE)).partition(",")
        cut_short, headless = data[: len(data) // 8 * 4], data[16:]
        pictures = self._pictures(rng)
        pictures[rng.randrange(len(pictures))] = f"{head},{rng.choice([cut_short, headless, '', '!?'])}"
        status, text = await self._traffic.send(_ROUTE, self._body(rng, pictures) | {"stream": rng.random() < 0.5})
        check(status == 400, f"HTTP {status} for a broken picture", text)

    def _pictures(self, rng: random.Random) -> list[str]:
        count = rng.choice([1, 1, 2, 3])
        return [rng.choice(self._familiar) if rng.random() < 0.5 else draw_picture(rng) for _ in range(count)]

    def _body(self, rng: random.Random, pictures: list[str]) -> Body:
        return self._traffic.options(rng) | {"messages": chat_about(pictures, "What is this? " * rng.randint(0, 4))}
