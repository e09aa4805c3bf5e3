"""A response of server-sent events, which keeps itself alive and notices a client that left."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnlog.server.connection import END, PIECE_BYTES, Connection, pieces, start_of
from turnlog.server.errors import HTTPError, http_error_of

KEEP_ALIVE = b": keep-alive\n\n"
BRIEF_SECONDS = 0.01  # a response that is over by then is sent whole, and needs no watching

Frames = AsyncGenerator[bytes, None]


class EventStream(Response):
    """Sends each chunk, which is any number of whole frames, as it comes.

    The generator is cancelled and closed when the client leaves or stalls, when the caller is no
    longer let in, or when `until` is set.

    Args:
        error_frame: The last frame of a stream that fails.
        resumable: Whether its client connects again by itself, and goes on where it was.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        chunks: Frames,
        connection: Connection,
        error_frame: Callable[[HTTPError], bytes],
        *,
        until: asyncio.Event,
        resumable: bool = False,
    ) -> None:
        connection.open_stream()
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-store, no-transform", "x-accel-buffering": "no"})
        self._chunks, self._connection, self._limits = chunks, connection, connection.limits
        self._error_frame, self._until, self._resumable = error_frame, until, resumable
        self._sent = self._sending = 0
        self._held: bytes | None = b""  # the body so far, until the response has begun
        self._turn, self._has_begun = asyncio.Lock(), False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(self._write(send))]
        try:
            _, is_long = await asyncio.wait(tasks, timeout=BRIEF_SECONDS)
            if is_long:
                await self._begin(send)
                tasks += self._watchers()
                await self._attend(tasks, send)
        finally:
            stalled = self._sending
            if unfinished := [task for task in tasks if task.cancel()]:
                await asyncio.wait(unfinished)
        errors = [task.exception() for task in tasks if not task.cancelled()]
        last = [self._error_frame(http_error_of(e)) for e in errors if isinstance(e, Exception)]
        if self._held is not None:
            body = b"".join([self._held, *last])
            self.raw_headers.append((b"content-length", b"%d" % len(body)))
            await send(start_of(self))
            await send({**END, "body": body})
            return
        if not stalled:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.keep_alive_seconds):
                    await send({**END, "body": b"".join(last[:1])})
                return
        await self._connection.drop()

    def _watchers(self) -> list[asyncio.Task[object]]:
        """A task for each thing that ends the response early."""
        connection = self._connection
        ends = [connection.departure(), self._until.wait()]
        if connection.can_be_revoked:
            ends.append(connection.watch_caller(resumable=self._resumable))
        return [asyncio.create_task(end) for end in ends]

    async def _attend(self, tasks: Sequence[asyncio.Task[object]], send: Send) -> None:
        """Wait for one of the tasks to end. One timer serves both silence and stalls."""
        limits, stuck = self._limits, 0.0
        tick = min(limits.keep_alive_seconds, limits.stall_seconds)
        while stuck < limits.stall_seconds:
            before = self._sent
            done, _ = await asyncio.wait(tasks, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return
            stuck = stuck + tick if self._sent == before and self._sending else 0
            if self._sent == before and not self._sending:
                try:
                    await asyncio.wait_for(self._send(send, KEEP_ALIVE), tick)
                except TimeoutError:
                    return

    async def _write(self, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            async for chunk in chunks:
                if self._held is not None and len(self._held) + len(chunk) <= PIECE_BYTES:
                    self._held += chunk
                elif len(chunk) > PIECE_BYTES:
                    with self._connection.buffering(chunk):
                        await self._send(send, chunk)
                elif chunk:
                    await self._send(send, chunk)

    async def _begin(self, send: Send) -> None:
        """Send the head, and what was held."""
        async with self._turn:
            held, self._held = self._held, None
            if held is not None:
                await send(start_of(self))
                for piece in pieces(held):
                    await send(piece)
            self._has_begun = True

    async def _send(self, send: Send, chunk: bytes) -> None:
        self._sending += 1
        if not self._has_begun:
            await self._begin(send)
        for piece in pieces(chunk):
            await send(piece)
            self._sent += 1
        self._sending -= 1
