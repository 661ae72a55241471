"""Fetches an image's URL, without letting a client reach what only the server can."""

import asyncio
import ipaddress
import socket
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from aserve.api.budgets import Lease
from aserve.errors import RequestError
from aserve.settings import Settings

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _PrivateAddressError(OSError):
    pass


def is_public(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # The system would read spellings such as 127.1 as addresses too.
        return False
    if isinstance(address, ipaddress.IPv6Address):  # These three lead to the IPv4 address that they hold.
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    is_site_local = getattr(address, "is_site_local", False)
    return address.is_global and not (address.is_multicast or address.is_reserved or is_site_local)


def _public_socket(address_info: Any) -> socket.socket:
    """The check is on the very address that is connected to, so a name cannot resolve differently afterwards."""
    family, kind, protocol, _, (host, *_) = address_info
    if not is_public(host):
        raise _PrivateAddressError("private address")
    return socket.socket(family, kind, protocol)


class Fetcher:
    def __init__(self, settings: Settings, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._resolver = resolver
        self._domains = {domain.lower().rstrip(".") for domain in settings.allowed_media_domains}

    async def fetch(self, url: str, field: str, lease: Lease) -> bytes:
        """`lease` is charged for the bytes as they arrive."""
        seconds = self._settings.media_url_timeout
        try:
            async with asyncio.timeout(seconds):
                target = URL(url)
                for _ in range(_MAX_REDIRECTS + 1):
                    if isinstance(result := await self._get(target, field, lease), bytes):
                        return result
                    target = result
        except RequestError:
            raise
        except TimeoutError:
            raise RequestError(f"{field} took over {seconds:g} s to fetch (--media-url-timeout).") from None
        except ValueError:
            raise RequestError(f"{field} is not a valid URL, or redirects to one that is not.") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(getattr(error, "os_error", error), _PrivateAddressError):
                raise RequestError(
                    f"{field} leads to an address that is not public; the server would need --allowed-media-domains "
                    "or --allow-private-media-hosts."
                ) from None
            raise RequestError(f"{field} could not be fetched ({type(error).__name__}).") from None
        raise RequestError(f"{field} redirects more than {_MAX_REDIRECTS} times.")

    async def _get(self, url: URL, field: str, lease: Lease) -> bytes | URL:
        """The body, or where a redirect leads."""
        if url.scheme not in ("http", "https") or not url.host:
            raise RequestError(f"{field} must lead to a host over http or https.")
        if self._domains and self._domains.isdisjoint(str(host).rstrip(".") for host in (url.host, url.raw_host)):
            raise RequestError(f"{field} leads to {url.host[:256]}, which is not among --allowed-media-domains.")
        is_trusted = self._domains or self._settings.allow_private_media_hosts
        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=None if is_trusted else _public_socket)
        async with (
            aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return url.join(URL(response.headers["Location"]))
            if response.status != 200:
                raise RequestError(f"{field} could not be fetched: its server answered with {response.status}.")
            check_size(response.content_length or 0, field, self._settings)
            body = bytearray()
            async for chunk in response.content.iter_any():
                check_size(len(body) + len(chunk), field, self._settings)
                lease.grow(len(chunk), "its images")
                body += chunk
            return bytes(body)


def check_size(size: int, field: str, settings: Settings) -> None:
    if size > settings.max_image_size:
        raise RequestError(f"{field} is larger than the limit of {settings.max_image_size} bytes (--max-image-size).")
