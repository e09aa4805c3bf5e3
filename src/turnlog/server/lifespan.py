"""From start to stop: the recovery sweep, and draining when the process is told to end."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FrameType

from turnlog.server.service import Service


@asynccontextmanager
async def serving(
    service: Service, recover_every: float | None, drain_seconds: float
) -> AsyncIterator[None]:
    """Sweep while the block lasts. From a signal or its end, turns have `drain_seconds` to end."""
    agent, loop = service.agent, asyncio.get_running_loop()
    service.closing, service.closed = closing, closed = asyncio.Event(), asyncio.Event()
    stopped = asyncio.Event()

    async def drain() -> None:
        sweep = loop.create_task(agent.recover(every=recover_every)) if recover_every else None
        await closing.wait()
        deadline = loop.time() + drain_seconds
        if sweep:
            sweep.cancel()
            await asyncio.wait([sweep])
        # Requests that are still open need the store, so it stays open as long as it can.
        await asyncio.wait([last := loop.create_task(stopped.wait())], timeout=drain_seconds)
        if not last.done():
            await agent.aclose(timeout=0)
            closed.set()
            await last
        await agent.aclose(timeout=max(deadline - loop.time(), 0))

    draining = loop.create_task(drain())
    try:
        with _told_of_signals(lambda: loop.call_soon_threadsafe(closing.set)):
            yield
    finally:
        closing.set()
        stopped.set()
        await draining


@contextmanager
def _told_of_signals(tell: Callable[[], object]) -> Iterator[None]:
    """Listen in on the server's own handlers.

    ASGI announces a shutdown only once every connection has closed, and a follower never would.
    """
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main else ()
    theirs = {int(n): handler for n in numbers if callable(handler := signal.getsignal(n))}

    def handle(number: int, frame: FrameType | None) -> None:
        tell()
        theirs[number](number, frame)

    for number in theirs:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
