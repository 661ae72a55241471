"""Every name here resolves, by a fake resolver, to a server that the test has started on the loopback interface."""

import asyncio
import socket

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver

from aserve.api.budgets import Lease, RequestMemory
from aserve.api.images.fetching import Fetcher, is_public
from aserve.errors import RequestError
from aserve.settings import make_settings
from tests.api.serving import hosting, serving
from tests.images.models import data_url, encoded, noise

FILE = encoded(noise(16, 16))


class LoopbackResolver(AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


class Site:
    def __init__(self):
        self.hosts = []
        self.ended = asyncio.Event()

    async def handle(self, request):
        self.hosts.append(request.url.host)
        match request.path:
            case "/image":
                return web.Response(body=FILE)
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/endless":
                await (response := web.StreamResponse()).prepare(request)
                for _ in range(100):
                    await response.write(bytes(1000))
                await self.ended.wait()
                return response
        raise web.HTTPNotFound

    def url(self, path, host="images.test"):
        return f"http://{host}:{self.port}{path}"


@pytest.fixture
async def site():
    site, app = Site(), web.Application()
    app.router.add_get("/{path}", site.handle)
    async with hosting(app) as address:
        site.port = address.rpartition(":")[2]
        yield site
        site.ended.set()


async def fetch(url, **given):
    settings = make_settings({"model": "m", **given})
    return await Fetcher(settings, LoopbackResolver()).fetch(url, "The image", Lease(RequestMemory(settings)))


@pytest.mark.parametrize("host", ["images.test", "127.0.0.1", "[::ffff:127.0.0.1]", "127.1", "2130706433"])
async def test_by_default_no_private_address_is_connected_to(site, host):
    with pytest.raises(RequestError, match=r"not public|not a valid URL"):
        await fetch(site.url("/image", host))
    assert site.hosts == []


async def test_each_redirect_is_checked_for_its_address(site, monkeypatch):
    answers = iter([True, False])  # The loopback address stands for a public one, but only at first.
    monkeypatch.setattr("aserve.api.images.fetching.is_public", lambda host: next(answers))
    with pytest.raises(RequestError, match="not public"):
        await fetch(site.url("/redirect?to=/image"))
    assert len(site.hosts) == 1


async def test_allowed_domains_are_the_only_ones_even_after_a_redirect(site):
    allowed = {"allowed_media_domains": ["Images.test", "second.test"]}
    assert await fetch(site.url("/redirect?to=" + site.url("/image", "second.test")), **allowed) == FILE
    for url in (site.url("/image", "other.test"), site.url("/redirect?to=" + site.url("/image", "other.test"))):
        with pytest.raises(RequestError, match=r"other\.test, which is not among --allowed-media-domains"):
            await fetch(url, **allowed)
    assert "other.test" not in site.hosts


@pytest.mark.parametrize(
    ("path", "settings", "cause"),
    [
        ("/missing", {}, "answered with 404"),
        ("/redirect", {}, "redirects more than 5 times"),
        ("/redirect?to=ftp://images.test/a", {}, "over http or https"),
        ("/image", {"max_image_size": 100}, "--max-image-size"),
        ("/endless", {"max_image_size": 50_000}, "--max-image-size"),
        ("/endless", {"media_url_timeout": 0.05}, "--media-url-timeout"),
    ],
)
async def test_limits(site, path, settings, cause):
    with pytest.raises(RequestError, match=cause):
        await fetch(site.url(path), allow_private_media_hosts=True, **settings)


def test_which_addresses_are_public():
    """Nothing is connected to here."""
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))
    private = "10.0.0.1 192.168.0.1 100.64.0.1 169.254.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1 fec0::1"
    holding_private = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1"
    assert not [address for address in f"{private} {holding_private}".split() if is_public(address)]


async def test_a_url_shows_the_model_the_same_image(site, oracle_of):
    def message(source):
        content = [{"type": "image", "source": {"type": "url", "url": source}}]
        return {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": content}]}

    async with serving(oracle_of("qwen3_vl").folder, allowed_media_domains="127.0.0.1", page_size=1) as client:
        await client.json("/v1/messages", message(data_url(FILE)))
        reply = await client.json("/v1/messages", message(site.url("/image", "127.0.0.1")))
    assert reply["usage"]["input_tokens"] == 1
