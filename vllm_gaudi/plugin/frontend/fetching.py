"""Fetches the URL that a request names, unless it leads to an address that is not public."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from vllm.connections import HTTPConnection

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.media_budget import MediaBudget
from vllm_gaudi.plugin.frontend.refusal import refusal

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons take most of it for public


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS
    translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    if carried := address.ipv4_mapped or address.sixtofour or translated:
        return is_public(str(carried))
    return address.is_global and not (address.is_multicast or address.is_reserved or address.is_site_local)


class _CheckingResolver(aiohttp.ThreadedResolver):
    """A connection goes to the very addresses that were checked, so a name cannot change its meaning in between."""

    def __init__(self, named_hosts: Collection[str]) -> None:
        super().__init__()
        self._named_hosts = named_hosts
        self._checked: dict[tuple[str, int], list[ResolveResult]] = {}

    async def check(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        """As a middleware, it sees the first request and each redirect."""
        host = request.url.raw_host or ""
        port = request.url.port or 0
        if host in self._named_hosts or f"[{host}]" in self._named_hosts:
            return await send(request)
        if self._named_hosts:
            raise refusal("url", f"leads to {host[:200]!r}, which --allowed-media-domains does not name")
        try:
            addresses = await super().resolve(host, port, socket.AF_UNSPEC)
        except OSError:
            if request.proxy:  # behind one, public names often do not resolve
                return await send(request)
            addresses = []
        if not addresses or not all(is_public(address["host"]) for address in addresses):
            problem = f"leads to {host[:200]!r}, which has no public address. --allowed-media-domains can allow it"
            raise refusal("url", problem)
        self._checked[host.rstrip("."), port] = addresses
        return await send(request)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return self._checked.get((host.rstrip("."), port)) or await super().resolve(host, port, family)


class _BoundedResponse(aiohttp.ClientResponse):
    budget: MediaBudget

    async def read(self) -> bytes:
        body = bytearray()
        async for chunk in self.content.iter_any():
            self.budget.spend_fetched_bytes(len(chunk))
            body += chunk
            if len(body) > limits.MAX_FETCHED_BYTES:
                raise refusal("url", f"may give at most {limits.MAX_FETCHED_BYTES} bytes")
        return bytes(body)


class PublicConnection:
    """It stands for vLLM's connection, and keeps that one's retries and limits."""

    def __init__(self, named_hosts: Collection[str], budget: MediaBudget) -> None:
        self._named_hosts = named_hosts
        self._budget = budget

    async def _charge(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        response = await send(request)
        assert isinstance(response, _BoundedResponse)
        response.budget = self._budget
        return response

    async def async_get_bytes(self, url: str, **options: Any) -> bytes:
        if "max_bytes" in options:  # 0.36.0 counts the bytes itself
            options["max_bytes"] = limits.MAX_FETCHED_BYTES
        resolver = _CheckingResolver(self._named_hosts)
        connection = HTTPConnection()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver),
            middlewares=[resolver.check, self._charge],
            response_class=_BoundedResponse,
            trust_env=True,
        ) as connection._async_client:
            return await connection.async_get_bytes(url, **options)

    def get_bytes(self, url: str, deadline: float | None = None, **options: object) -> bytes:
        """The caller's thread may have a running loop. The timeout covers a whole fetch, so it needs no deadline."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self.async_get_bytes(url, **options)).result()
