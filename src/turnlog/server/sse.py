"""A response of server-sent events, which keeps itself alive and notices a client that left."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turnlog.server.limits import Limits

KEEP_ALIVE = b": keep-alive\n\n"
_END = {"type": "http.response.body"}


class EventStream(Response):
    """Sends each chunk, which is any number of whole frames, as it comes.

    The generator is cancelled and closed when the client leaves or stalls, or `until` is set.
    """

    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], limits: Limits, until: asyncio.Event
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-store, no-transform", "x-accel-buffering": "no"})
        self._chunks, self._limits, self._until = chunks, limits, until
        self._sent = self._sending = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ends = self._write(send), _departure(receive), self._until.wait()
        tasks = [asyncio.ensure_future(end) for end in ends]
        try:
            await self._attend(tasks, send)
        finally:
            stalled = self._sending
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            tasks[0].result()
        if not stalled:
            with suppress(TimeoutError):
                await asyncio.wait_for(send(_END), self._limits.keep_alive_seconds)

    async def _attend(self, tasks: Sequence[asyncio.Task[object]], send: Send) -> None:
        """Wait for one of the tasks to end. One timer serves both silence and stalls."""
        tick, stuck = self._limits.keep_alive_seconds, 0.0
        while stuck < self._limits.stall_seconds:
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
                if chunk:
                    await self._send(send, chunk)

    async def _send(self, send: Send, chunk: bytes) -> None:
        self._sending += 1
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        self._sending -= 1
        self._sent += 1


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
