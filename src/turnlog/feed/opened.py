"""A feed that is open, and that frees its name when it, its agent or its event loop is closed."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from turnlog.feed.reading import FeedBatch
from turnlog.log.lease import RELEASE_SECONDS
from turnlog.loops import is_shared, run_on


class OpenFeed(AsyncIterator[FeedBatch]):
    """Batches that a task reads when it is asked to. The feed is in `opened` while that task runs.

    Nobody waits for a generator that a `break` has left, nor can close one that another reads.
    A task can be cancelled and waited for by anyone, and `asyncio.run` does both as it ends.
    """

    def __init__(self, batches: AsyncGenerator[FeedBatch, None], opened: set["OpenFeed"]) -> None:
        self._requests: asyncio.Queue[asyncio.Future[FeedBatch]] = asyncio.Queue()
        self._is_closing = self._is_left = False
        self._task = asyncio.create_task(self._read(batches))
        opened.add(self)
        self._task.add_done_callback(lambda _: opened.discard(self))
        atexit.register(self._close_at_exit)
        self._task.add_done_callback(lambda _: atexit.unregister(self._close_at_exit))

    async def __anext__(self) -> FeedBatch:
        self._requests.put_nowait(batch := asyncio.Future[FeedBatch]())
        either: list[asyncio.Future[Any]] = [batch, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if batch.done():
            return batch.result()
        if not self._task.cancelled():
            self._task.result()
        raise StopAsyncIteration

    def leave_to_loop(self) -> None:
        """The loop is ending, and has cancelled the task. `aclose` need not wait for it."""
        self._is_left = True

    async def aclose(self) -> None:
        """End the batches, and return once the name is free. Another thread's are left to it."""
        if is_shared(loop := self._task.get_loop()) and not (self._is_left or self._task.done()):
            await run_on(loop, self._close())

    async def _read(self, batches: AsyncGenerator[FeedBatch, None]) -> None:
        async with aclosing(batches):
            while not self._is_closing:
                request = await self._requests.get()
                request.set_result(await anext(batches))

    async def _close(self) -> None:
        if not self._is_closing:  # a second cancel would cut off the name's release
            self._is_closing = True
            self._task.cancel()
        await asyncio.wait([self._task])

    def _close_at_exit(self) -> None:
        """The loop of the blocking verbs never ends, so nothing else would cancel the task."""
        if (loop := self._task.get_loop()).is_running():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._close(), loop).result(RELEASE_SECONDS)
