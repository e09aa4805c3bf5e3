"""POST requests to one URL over libcurl, with responses that are read as they arrive."""

import asyncio
import math
import os
import re
import ssl
import sys
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import cache
from typing import cast
from urllib.parse import unquote, urlsplit

import pycurl

from turnlog.models.multi import Multi, MultiOnThread

CONNECT_SECONDS = 10
IDLE_SECONDS = 15  # an older connection may have been dropped on the way, in silence
LOOK_SECONDS = 0.25
PIECE_BYTES = 2**15  # a burst is read in pieces that stay in the processor's cache

_BUNDLE_BYTES = 2**16  # a larger file of certificates has all the public ones
_HEADER = re.compile(r"\n([^:\n]+):(.*)")
_LASTING = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE, pycurl.E_URL_MALFORMAT)


class TransferError(Exception):
    """The request could not be sent, or its response broke off."""

    def __init__(self, problem: str, *, retryable: bool) -> None:
        super().__init__(problem)
        self.retryable = retryable


class Exchange:
    """One request and its response. Once that is whole, the exchange can serve another.

    Attributes:
        deadline: The `time.monotonic()` past which `post` raises `TimeoutError`. It may be moved.
        is_whole: Whether the latest response has come to its end.
    """

    deadline = math.inf
    is_whole = False
    _transfer: asyncio.Future[None] | None = None
    _context: Context
    _take: Callable[[bytes], object] | None = None
    _failure: Exception | None = None
    _sends = 0
    _sent_headers: dict[str, str] | None = None

    def __init__(self, options: dict[int, object], multi: Multi | MultiOnThread) -> None:
        self._loop, self._multi = asyncio.get_running_loop(), multi
        self._head, self._body = bytearray(), bytearray()
        self.curl = pycurl.Curl()
        for option, value in options.items():
            self.curl.setopt(option, value)
        receive = self._receive if isinstance(multi, Multi) else self._hand_over
        self.curl.setopt(pycurl.HEADERFUNCTION, self._head.extend)
        self.curl.setopt(pycurl.WRITEFUNCTION, receive)
        self.curl.setopt(pycurl.PREREQFUNCTION, self._about_to_send)

    async def post(
        self, body: bytes, headers: dict[str, str], take: Callable[[bytes], object]
    ) -> None:
        """Send a request, and give `take` the response's body as it arrives.

        A server may close a kept connection just as it is used, as llama.cpp always does. The
        request is then sent once more, on a new one.

        Raises:
            TransferError: It broke off. Whatever `take` raises ends it too, and is raised here.
        """
        if headers is not self._sent_headers:
            # With nothing after its colon a header is left out, and with a semicolon it is empty.
            lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
            self.curl.setopt(pycurl.HTTPHEADER, [*lines, "Expect:"])
            self._sent_headers = headers
        self.curl.setopt(pycurl.POSTFIELDS, body)
        self._head.clear()
        self.is_whole, self._take, self._context = False, take, copy_context()
        try:
            try:
                await self._send(fresh=False)
            except pycurl.error:
                if self._sends < 2 or self._failure:
                    raise
                await self._send(fresh=True)
        except pycurl.error as error:
            raise self._failure or self._broken(*cast(tuple[int, str], error.args)) from None
        except asyncio.CancelledError:
            if not self._failure or cast(asyncio.Task[object], asyncio.current_task()).cancelling():
                raise
        finally:
            self._take = None
            self._multi.stop(self.curl)
        if self._failure:
            raise self._failure
        self.is_whole = True
        self.curl.setopt(pycurl.POSTFIELDS, b"")  # or it would hold on to the conversation

    def _send(self, *, fresh: bool) -> asyncio.Future[None]:
        self.curl.setopt(pycurl.FRESH_CONNECT, fresh)
        self._sends, self._transfer = 0, None  # first, since the transfer begins at once
        self._transfer = self._multi.start(self.curl)
        if self._failure:
            self._transfer.cancel()
        return self._transfer

    def _about_to_send(self, *_: object) -> int:
        """Stop libcurl from sending again by itself, which it would do up to five times."""
        self._sends += 1
        return pycurl.PREREQFUNC_OK if self._sends == 1 else pycurl.PREREQFUNC_ABORT

    def fail(self, error: Exception) -> None:
        """Hang up, and have `post` raise this."""
        self._failure, self._take = self._failure or error, None
        if self._transfer:
            self._transfer.cancel()

    def head(self) -> tuple[int, dict[str, str]]:
        """The status, which is 0 until it is known, and the headers with names in lower case."""
        # A proxy's or an interim response may come first.
        last = self._head.decode("latin-1").rpartition("\nHTTP/")[2]
        status = int(last.split(None, 2)[1]) if last else 0
        headers = {name.lower(): value.strip() for name, value in _HEADER.findall(last)}
        return status if status >= 200 else 0, headers

    def _broken(self, code: int, problem: str) -> TransferError:
        if (refusal := self.curl.getinfo(pycurl.HTTP_CONNECTCODE)) >= 300:
            self._head.clear()  # they are the proxy's
            problem = f"the proxy refused to connect: {refusal}"
            return TransferError(problem, retryable=refusal >= 500)
        if code == pycurl.E_COULDNT_CONNECT and (cause := self.curl.getinfo(pycurl.OS_ERRNO)):
            problem += f" ({os.strerror(cause)})"  # such as too many open files
        return TransferError(problem or f"libcurl's error {code}", retryable=code not in _LASTING)

    def _receive(self, chunk: bytes) -> None:
        """All of one read's chunks come before `_deliver` runs, and that before `post` goes on."""
        if not self._body:
            self._multi.afterwards(self._deliver)
        self._body += chunk

    def _hand_over(self, chunk: bytes) -> None:
        self._loop.call_soon_threadsafe(self._receive, chunk)

    def _deliver(self) -> None:
        body, self._body = self._body, bytearray()
        try:
            while body and self._take:
                self._context.run(self._take, bytes(body[:PIECE_BYTES]))
                del body[:PIECE_BYTES]
        except Exception as error:
            self.fail(error)


class Connections:
    """One event loop's connections to a URL, of which it keeps at `most` so many.

    One timer serves all deadlines, each to within `precision` seconds. Time for which the loop was
    blocked does not count, since nothing could be sent or read in it.
    """

    _timer: asyncio.TimerHandle | None = None

    def __init__(self, url: str, proxy: str | None, most: int, precision: float) -> None:
        self._options, self._precision = _options(url, proxy), min(precision, LOOK_SECONDS)
        self._idle: list[Exchange] = []
        self._busy: set[Exchange] = set()
        self._loop = asyncio.get_running_loop()
        self._multi = (MultiOnThread if sys.platform == "win32" else Multi)(self._loop, most)

    def exchange(self) -> Exchange:
        """An exchange for one request, which is to be posted at once. Call `release` afterwards."""
        exchange = self._idle.pop() if self._idle else Exchange(self._options, self._multi)
        self._busy.add(exchange)
        if self._timer is None:
            self._look_later()
        return exchange

    @property
    def are_stranded(self) -> bool:
        """Whether their loop was closed, and not shut down in the way that closes them."""
        return self._loop.is_closed()

    def release(self, exchange: Exchange) -> None:
        self._busy.discard(exchange)
        if exchange.is_whole:
            self._idle.append(exchange)

    async def aclose(self) -> None:
        await self._multi.aclose()
        while self._idle:
            self._idle.pop().curl.close()

    def _look_later(self) -> None:
        due = time.monotonic() + self._precision
        self._timer = self._loop.call_later(self._precision, self._end_the_overdue, due)

    def _end_the_overdue(self, due: float) -> None:
        now, self._timer = time.monotonic(), None
        for exchange in self._busy:
            exchange.deadline += now - due
            if exchange.deadline <= now:
                exchange.fail(TimeoutError())
        if self._busy:
            self._look_later()


def _options(url: str, proxy: str | None) -> dict[int, object]:
    return {
        pycurl.URL: url,
        pycurl.PATH_AS_IS: True,  # a signature covers it
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.BUFFERSIZE: 2**17,
        pycurl.UPLOAD_BUFFERSIZE: 2**18,  # a long conversation then goes in one write
        pycurl.CONNECTTIMEOUT: CONNECT_SECONDS,
        pycurl.MAXAGE_CONN: IDLE_SECONDS,
        pycurl.NOSIGNAL: True,
        pycurl.NOPROXY: "",  # this and an empty proxy keep it from reading the environment again
        **(_through(proxy) if proxy else {pycurl.PROXY: ""}),
        **_trust(),
    }


def _through(proxy: str) -> dict[int, object]:
    parts = urlsplit(proxy)
    options: dict[int, object] = {
        pycurl.PROXY: f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        pycurl.PROXYPORT: 443 if parts.scheme == "https" else 80,  # if it names none
    }
    if parts.username is not None:
        options[pycurl.PROXYUSERNAME] = unquote(parts.username).encode()
        options[pycurl.PROXYPASSWORD] = unquote(parts.password or "").encode()
    return options


@cache
def _trust() -> dict[int, object]:
    """The certificates that Python trusts, and those of macOS and Windows."""
    paths = ssl.get_default_verify_paths()
    named = os.environ.get("SSL_CERT_DIR")  # which may be a list
    file, directory = paths.cafile, named or cast(str | None, paths.capath)
    # Given a directory too, libcurl reads the file for each connection, which a bundle makes slow.
    if file and os.path.getsize(file) > _BUNDLE_BYTES and not named:
        directory = None
    options: dict[int, object] = {}
    if file:
        options |= {pycurl.CAINFO: file, pycurl.PROXY_CAINFO: file}
    if file or directory:
        options |= {pycurl.CAPATH: directory, pycurl.PROXY_CAPATH: directory}
    if sys.platform != "linux":
        native = pycurl.SSLOPT_NATIVE_CA | pycurl.SSLOPT_REVOKE_BEST_EFFORT
        options |= {pycurl.SSL_OPTIONS: native, pycurl.PROXY_SSL_OPTIONS: native}
    return options
