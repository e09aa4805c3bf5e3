"""One request of a known caller, and what it uses of their limits until its response is sent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Self, TypeVar
from urllib.parse import unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from turnlog import InvalidInput
from turnlog.server.access import Caller
from turnlog.server.body import parse
from turnlog.server.errors import HTTPError
from turnlog.server.limits import Account, Limits
from turnlog.session.text import to_json

T = TypeVar("T")

PIECE_BYTES = 2**16  # what a server buffers before it waits for the client; less is not counted


class Connection:
    """Counts against the caller's account within a `with` block. An operator has no account.

    Args:
        admit: Names the request's caller anew, or raises. It is `None` if they cannot change.
    """

    def __init__(
        self,
        request: Request,
        caller: Caller,
        limits: Limits,
        account: Account | None,
        admit: Callable[[], Awaitable[Caller]] | None,
    ) -> None:
        self.request, self.caller, self.limits = request, caller, limits
        self._account, self._admit = account, admit
        self._buffered, self._is_stream = 0, False

    def __enter__(self) -> Self:
        if account := self._account:
            account.requests.take(1)
            account.open += 1
        return self

    def __exit__(self, *error: object) -> None:
        if account := self._account:
            account.open -= 1
            account.streams -= self._is_stream
            account.buffered -= self._buffered

    def path_param(self, name: str) -> str:
        """A part of the request's path, decoded."""
        try:
            return unquote(self.request.path_params[name], errors="strict")
        except UnicodeDecodeError:
            raise InvalidInput(f"A {name}'s name in a path is percent-encoded UTF-8.") from None

    async def body(self, shape: type[T], *, empty: bytes = b"") -> T:
        """The request's JSON, within the limits, as a value of `shape`. No body means `empty`."""
        limit, data = self.limits.body_bytes, bytearray()
        too_large = HTTPError(413, "too_large", f"The body is over the limit of {limit:,} bytes.")
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in self.request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
                if len(data) > PIECE_BYTES:
                    self.buffer(len(data) - self._buffered)
        except ClientDisconnect:
            raise HTTPError(400, "invalid_json", "The body was cut off.") from None
        return parse(data or bytearray(empty), shape, self.limits)

    def open_stream(self) -> None:
        """Count the response as a stream."""
        if account := self._account:
            if account.streams >= (limit := self.limits.streams_per_user):
                message = f"You have {limit} streams open, which is the limit. Close one."
                raise HTTPError(429, "too_many_streams", message)
            account.streams += 1
            self._is_stream = True

    def reading(self) -> AbstractAsyncContextManager[None]:
        """Wait for the caller's turn to read a log, whose size is not known until it is read."""
        return self._account.reading if self._account else nullcontext()

    def store(self, size: int) -> None:
        """Count bytes that the request is about to store."""
        if self._account:
            self._account.stored.take(size)

    def store_inputs(self, inputs: Sequence[object]) -> None:
        """Count the messages, answers and tools that the request is about to store."""
        if len(inputs) > (limit := self.limits.inputs):
            message = f"The request is over the limit of {limit:,} messages, answers and tools."
            raise HTTPError(413, "too_large", message)
        if self._account:
            self.store(len(to_json(inputs)))

    def buffer(self, size: int) -> None:
        """Count bytes that are kept in memory. A request that is alone may keep any number."""
        if account := self._account:
            limit = self.limits.buffered_bytes_per_user
            if size > 0 and account.buffered > self._buffered and account.buffered + size > limit:
                message = f"Your open requests hold {limit:,} bytes, which is the limit."
                raise HTTPError(429, "too_much_buffered", f"{message} Read or close them.")
            account.buffered += size
            self._buffered += size

    @contextmanager
    def buffering(self, data: bytes) -> Iterator[None]:
        """`buffer`, until the end of the block."""
        self.buffer(len(data))
        try:
            yield
        finally:
            self.buffer(-len(data))

    @property
    def can_be_revoked(self) -> bool:
        """Whether the caller may yet be refused, or turn out to be someone else."""
        return self._admit is not None

    async def watch_caller(self, *, resumable: bool) -> None:
        """Raise when the caller is no longer who they were, or that cannot be told in time.

        If the client would resume, it also returns when only a new request can tell.
        """
        every = self.limits.reauthenticate_seconds
        while self._admit:
            await asyncio.sleep(every)
            if resumable and "cookie" in self.request.headers:  # the browser's may have changed
                return
            async with asyncio.timeout(max(every / 4, 1)):
                caller = await self._admit()
            if caller != self.caller:
                raise HTTPError(401, "unauthenticated", "The caller has changed. Connect again.")

    async def respond(self, response: Response, send: Send) -> None:
        """Send a response. A large body goes in pieces, so that a client that stalls is noticed."""
        body = bytes(getattr(response, "body", b""))
        if len(body) <= PIECE_BYTES:
            await response(self.request.scope, self.request.receive, send)
            return
        await send(start_of(response))
        try:
            for piece in pieces(body):
                async with asyncio.timeout(self.limits.stall_seconds):
                    await send(piece)
            await send(END)
        except TimeoutError:
            await self.drop()

    async def drop(self) -> None:
        """Hang up on a client that does not read.

        ASGI has no message for this, and uvicorn's own close waits until all has been read.
        """
        cycle = getattr(self.request.receive, "__self__", None)
        if transport := getattr(cycle, "transport", None):
            transport.abort()
            await self.departure()

    async def departure(self) -> None:
        """Wait until the client has gone."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


END = {"type": "http.response.body"}


def start_of(response: Response) -> dict[str, object]:
    """The ASGI message that begins a response."""
    head = {"status": response.status_code, "headers": response.raw_headers}
    return {"type": "http.response.start", **head}


def pieces(data: bytes) -> Iterator[dict[str, object]]:
    """The ASGI messages that send part of a body."""
    for start in range(0, len(data), PIECE_BYTES):
        body = data[start : start + PIECE_BYTES]
        yield {"type": "http.response.body", "body": body, "more_body": True}
