"""Where a server is, how its transport opens, and which parts of that are secret."""

import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO, cast

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from turnlog.errors import InvalidInput
from turnlog.models.endpoint import HEADER_NAME

MAX_EVENT_BYTES = 64 * 2**20  # the SDK's own limit, 1 MiB, is less than a screenshot
SHORTEST_SECRET = 6  # a shorter value, such as DEBUG=1, would be found in any text


@dataclass
class Exchange:
    """What HTTP said of a request. The SDK turns every status into the same few errors."""

    status: int = 0
    in_session: bool = False


exchange: ContextVar[Exchange] = ContextVar("exchange")


@dataclass(frozen=True, repr=False)
class Command:
    """A server that runs as a child process."""

    program: str
    args: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None

    def __post_init__(self) -> None:
        if isinstance(self.args, str) or not all(isinstance(arg, str) for arg in self.args):
            raise InvalidInput("args is a list of strings, one for each argument.")
        for name, value in self.env.items():
            if not isinstance(value, str):
                raise InvalidInput(f"The variable {name!r} is {type(value).__name__}, not text.")

    @property
    def secrets(self) -> Iterable[str]:
        return self.env.values()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        child = StdioServerParameters(
            command=self.program, args=list(self.args), env=dict(self.env), cwd=self.cwd
        )
        # In a notebook `sys.stderr` is not a file that a child could write to.
        async with stdio_client(child, cast(TextIO, sys.__stderr__)) as streams:
            yield streams


@dataclass(frozen=True, repr=False)
class Url:
    """A server that is reached over HTTP."""

    url: str
    headers: Mapping[str, str]
    auth: httpx2.Auth | None
    sse: bool

    def __post_init__(self) -> None:
        try:
            parts = httpx2.URL(self.url)
        except httpx2.InvalidURL:
            parts = httpx2.URL()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise InvalidInput("url must be an address that begins with http:// or https://.")
        for number, (name, value) in enumerate(self.headers.items(), 1):
            if not HEADER_NAME.fullmatch(name):  # it may be a whole line, with its secret
                raise InvalidInput(f"The name of header number {number} is not a single word.")
            if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
                raise InvalidInput(f"The header {name!r} must be one line of ASCII text.")

    @property
    def secrets(self) -> Iterable[str]:
        parts = httpx2.URL(self.url)
        words = [word for value in self.headers.values() for word in value.split()[-1:]]
        return [self.url, parts.password, *parts.params.values(), *self.headers.values(), *words]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        if self.sse:
            async with sse_client(
                self.url, httpx_client_factory=self._client, max_sse_event_size=MAX_EVENT_BYTES
            ) as streams:
                yield streams
            return
        async with (
            self._client() as http,
            streamable_http_client(
                self.url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers={name: value.strip() for name, value in self.headers.items()},
            auth=self.auth,
            timeout=httpx2.Timeout(30, read=None),  # a call is bounded by its tool's timeout
            # A call sent on a connection just as the server drops it is of unknown outcome, so
            # drop idle ones first.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1.5),
            event_hooks={"request": [_note_request], "response": [_note_response]},
        )


Address = Command | Url


def redacted(text: str, address: Address) -> str:
    """The text of an error without the address's secrets, which servers are apt to quote."""
    for secret in sorted(address.secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


async def _note_request(request: httpx2.Request) -> None:
    # A call that is sent again with a new token may run, though its first try was refused.
    if (current := exchange.get(None)) and request.method == "POST":
        current.status, current.in_session = 0, MCP_SESSION_ID in request.headers


async def _note_response(response: httpx2.Response) -> None:
    if (current := exchange.get(None)) and response.request.method == "POST":
        current.status = response.status_code
