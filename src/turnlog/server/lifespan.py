"""From start to stop: the sweeps, and draining when the process is told to end."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

from turnlog import Agent
from turnlog.server.service import Service

logger = logging.getLogger("turnlog.server")

Chore = Callable[[Agent[Any, Any]], Coroutine[Any, Any, None]]
"""Work that goes on beside the requests, until it is cancelled."""

FAREWELL_SECONDS = 1.0  # for the streams of turns that were cut off to say so


@asynccontextmanager
async def serving(
    service: Service, recover_every: float | None, drain_seconds: float, chores: Sequence[Chore]
) -> AsyncIterator[None]:
    """Sweep while the block lasts. From a signal or its end, turns have `drain_seconds` to end."""
    loop = asyncio.get_running_loop()
    service.closing, service.closed = asyncio.Event(), asyncio.Event()
    stopped: asyncio.Future[None] = loop.create_future()

    async def attend() -> None:
        sweeps = [loop.create_task(_sweep(service, recover_every))] if recover_every else []
        sweeps += [loop.create_task(chore(service.agent)) for chore in chores]
        await service.closing.wait()
        for sweep in sweeps:
            sweep.cancel()
            await asyncio.wait([sweep])
        await _drain(service, drain_seconds, stopped)

    await service.agent.__aenter__()  # the drain closes it
    attending = loop.create_task(attend())
    try:
        with (
            _told_of_signals(lambda: loop.call_soon_threadsafe(service.closing.set)),
            service.sharing_woken_turns(),
        ):
            yield
    finally:
        service.closing.set()
        await service.indexes.stop()
        stopped.set_result(None)
        await attending


async def _sweep(service: Service, every: float) -> None:
    while True:
        try:
            await service.agent.recover(every=every)
        except Exception:
            logger.exception("The recovery sweep failed")
            await asyncio.sleep(every)


async def _drain(service: Service, seconds: float, stopped: asyncio.Future[None]) -> None:
    """Close the agent once the server has `stopped` serving requests, or the time is up."""
    deadline = time.monotonic() + seconds
    await asyncio.wait([stopped], timeout=seconds)
    if not stopped.done():
        await service.agent.aclose(timeout=0)
        await asyncio.wait([stopped], timeout=FAREWELL_SECONDS)
        service.closed.set()
        await stopped
    await service.agent.aclose(timeout=max(deadline - time.monotonic(), 0))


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
