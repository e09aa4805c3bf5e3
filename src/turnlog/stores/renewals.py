"""The connection that renews leases, which is opened before the first lease is taken."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from turnlog.loops import background_loop


class RenewalConnection:
    """Sees that the loop which renews leases has a connection, before turns use up the server's.

    Args:
        use: Any operation of the store. A pool keeps its last connection open.
    """

    def __init__(self, use: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._use = use
        self._opening: dict[int, Future[object]] = {}  # by process: a fork inherits no connection

    async def open(self) -> None:
        """Return once the connection has been opened, or raise `StoreError`."""
        opening = self._opening.get(os.getpid())
        if opening and opening.done() and not opening.exception():
            return
        if not opening or opening.done():
            opening = asyncio.run_coroutine_threadsafe(self._use(), background_loop("leases"))
            self._opening[os.getpid()] = opening
        waiting = asyncio.wrap_future(opening)
        waiting.add_done_callback(asyncio.Future.exception)  # its caller may have been cancelled
        await asyncio.shield(waiting)

    def closed(self) -> None:
        """Note that the store has closed its connections."""
        self._opening.clear()
