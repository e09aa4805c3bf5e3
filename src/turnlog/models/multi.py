"""libcurl's transfers, driven by an event loop.

pycurl has a driver of its own, but that takes three more passes of the loop for each request, and
one more for each token.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

import pycurl

from turnlog.loops import background_loop, run_on


class Multi:
    """The transfers of one loop, which share `most` connections that are kept open.

    Attributes:
        afterwards: For libcurl's callbacks: has a function called as soon as libcurl has returned.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, most: int) -> None:
        self._loop = loop
        self._transfers: dict[pycurl.Curl, asyncio.Future[None]] = {}
        self._watched: dict[int, int] = {}
        self._calls: deque[Callable[[], object]] = deque()
        self.afterwards: Callable[[Callable[[], object]], object] = self._calls.append
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._timer_due = math.inf
        self._is_driven = False
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, most)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_due)

    def start(self, curl: pycurl.Curl) -> asyncio.Future[None]:
        """Begin a transfer, which may fail with a `pycurl.error`. Call `stop` afterwards."""
        self._multi.add_handle(curl)
        self._transfers[curl] = transfer = self._loop.create_future()
        if not self._is_driven:
            self._drive(pycurl.SOCKET_TIMEOUT, 0)
        return transfer

    def stop(self, curl: pycurl.Curl) -> None:
        """Hang up, unless the transfer has ended."""
        if curl in self._transfers:
            self._remove(curl)
            self._set_timer()

    async def aclose(self) -> None:
        """Cancel the transfers, and close the connections."""
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, None)  # it is closed on another thread
        self._multi.setopt(pycurl.M_TIMERFUNCTION, None)
        for fd in list(self._watched):
            self._watch(pycurl.POLL_REMOVE, fd)
        for transfer in [self._remove(curl) for curl in list(self._transfers)]:
            if not self._loop.is_closed():
                transfer.cancel()
        if self._timer:
            self._timer.cancel()
        try:  # it waits for any look-up of a name, which takes long when DNS is down
            await asyncio.to_thread(self._multi.close)
        except RuntimeError:  # the program is exiting, and gets no more threads
            self._multi.close()

    def _drive(self, fd: int, readiness: int) -> None:
        self._is_driven = True
        try:
            _, running = self._multi.socket_action(fd, readiness)
            while self._calls:
                self._calls.popleft()()
            if running < len(self._transfers):
                _, whole, broken = self._multi.info_read()
                for curl in whole:
                    self._end(curl, None)
                for curl, code, problem in broken:
                    self._end(curl, pycurl.error(code, problem))
        except pycurl.error as error:  # it would never say how they ended
            for curl in list(self._transfers):
                self._end(curl, error)
        finally:
            self._is_driven = False
        if self._due < self._timer_due:
            self._set_timer()

    def _end(self, curl: pycurl.Curl, error: pycurl.error | None) -> None:
        if (transfer := self._remove(curl)).done():
            return
        if error:
            transfer.set_exception(error)
        else:
            transfer.set_result(None)

    def _remove(self, curl: pycurl.Curl) -> asyncio.Future[None]:
        transfer = self._transfers.pop(curl)
        self._multi.remove_handle(curl)
        return transfer

    def _watch(self, wanted: int, fd: int, *_: object) -> None:
        changed = self._watched.pop(fd, 0)
        if wanted != pycurl.POLL_REMOVE:
            self._watched[fd] = wanted
            changed ^= wanted
        if changed & pycurl.POLL_IN:
            if wanted & pycurl.POLL_IN:
                self._loop.add_reader(fd, self._drive, fd, pycurl.CSELECT_IN)
            else:
                self._loop.remove_reader(fd)
        if changed & pycurl.POLL_OUT:
            if wanted & pycurl.POLL_OUT:
                self._loop.add_writer(fd, self._drive, fd, pycurl.CSELECT_OUT)
            else:
                self._loop.remove_writer(fd)

    def _set_due(self, milliseconds: int) -> None:
        self._due = math.inf if milliseconds < 0 else time.monotonic() + milliseconds / 1000

    def _set_timer(self) -> None:
        """A timer that has become too early is left to run, since most are never needed."""
        if self._due < self._timer_due and not self._loop.is_closed():
            if self._timer:
                self._timer.cancel()
            self._timer_due = self._due
            self._timer = self._loop.call_later(self._due - time.monotonic(), self._time_out)

    def _time_out(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._due > time.monotonic():
            self._set_timer()
        else:
            self._due = math.inf
            self._drive(pycurl.SOCKET_TIMEOUT, 0)


class MultiOnThread:
    """The same on another thread, for Windows, whose usual loop cannot watch a socket."""

    def __init__(self, loop: asyncio.AbstractEventLoop, most: int) -> None:
        self.afterwards = loop.call_soon
        self._socket_loop = background_loop("http", asyncio.SelectorEventLoop)
        self._multi = Multi(self._socket_loop, most)

    def start(self, curl: pycurl.Curl) -> asyncio.Future[None]:
        """Begin a transfer. Cancelling it hangs up."""
        performing = asyncio.run_coroutine_threadsafe(self._perform(curl), self._socket_loop)
        return asyncio.wrap_future(performing)

    def stop(self, curl: pycurl.Curl) -> None:
        """There is nothing left to do."""

    async def aclose(self) -> None:
        """Cancel the transfers, and close the connections."""
        await run_on(self._socket_loop, self._multi.aclose())

    async def _perform(self, curl: pycurl.Curl) -> None:
        try:
            await self._multi.start(curl)
        finally:
            self._multi.stop(curl)
