"""Chats with images, some of which the server has seen before, and some of which are broken."""

import base64
import io
import random

from PIL import Image

from bench.soak.traffic import Body, Traffic, check, check_usage

_ROUTE = "/v1/chat/completions"
_LONGEST_SIDE = 72


def draw_image(rng: random.Random, size: tuple[int, int] | None = None) -> str:
    """Noise, as a data URL."""
    width, height = size or (rng.randint(8, _LONGEST_SIDE), rng.randint(8, _LONGEST_SIDE))
    image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
    kind = rng.choice(["png", "jpeg", "webp", "gif"])
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_about(images: list[str], question: str) -> list[Body]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


class ImageClients:
    def __init__(self, traffic: Traffic, seed: int) -> None:
        self._traffic = traffic
        rng = random.Random(seed)
        self._familiar = [draw_image(rng) for _ in range(6)]

    async def image(self, rng: random.Random) -> None:
        body = self._body(rng, self._images(rng)) | {"n": rng.choice([1, 1, 1, 2])}
        counted = await self._traffic.post("/tokenize", {"messages": body["messages"]})
        check_usage(body | {"prompt": counted["tokens"]}, await self._traffic.post(_ROUTE, body))

    async def image_disconnect(self, rng: random.Random) -> None:
        await self._traffic.abandon(rng, _ROUTE, self._body(rng, self._images(rng)))

    async def broken_image(self, rng: random.Random) -> None:
        head, _, data = draw_image(rng, (_LONGEST_SIDE, _LONGEST_SIDE)).partition(",")
        cut_short, headless = data[: len(data) // 8 * 4], data[16:]
        images = self._images(rng)
        images[rng.randrange(len(images))] = f"{head},{rng.choice([cut_short, headless, '', '!?'])}"
        status, text = await self._traffic.send(_ROUTE, self._body(rng, images) | {"stream": rng.random() < 0.5})
        check(status == 400, f"HTTP {status} for a broken image", text)

    def _images(self, rng: random.Random) -> list[str]:
        count = rng.choice([1, 1, 2, 3])
        return [rng.choice(self._familiar) if rng.random() < 0.5 else draw_image(rng) for _ in range(count)]

    def _body(self, rng: random.Random, images: list[str]) -> Body:
        return self._traffic.options(rng) | {"messages": chat_about(images, "What is this? " * rng.randint(0, 4))}
