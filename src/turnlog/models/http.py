"""POST requests to one URL over libcurl, with responses that are read as they arrive."""

import asyncio
import os
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import cast
from urllib.parse import quote, urlsplit

import pycurl

from turnlog.loops import background_loop, run_on

CONNECT_SECONDS = 10
IDLE_SECONDS = 15  # an older connection may have been dropped on the way, in silence
MAX_RESPONSE_BYTES = 2**31

_BUNDLE_BYTES = 2**16  # a larger file of certificates has all the public ones
_LASTING = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE, pycurl.E_URL_MALFORMAT)


class TransferError(Exception):
    """The request could not be sent, or its response broke off."""

    def __init__(self, problem: str, *, retryable: bool) -> None:
        super().__init__(problem)
        self.retryable = retryable


class Exchange:
    """One request and its response. Once that is whole, the exchange can serve another.

    Attributes:
        has_ended: Whether `read` has no more to wait for.
    """

    has_ended = False
    _transfer: "asyncio.Future[pycurl.Curl]"
    _waiter: asyncio.Future[None] | None = None
    _sent_headers: dict[str, str] | None = None

    def __init__(self, options: dict[int, object], loop: asyncio.AbstractEventLoop) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self.curl = pycurl.Curl()
        for option, value in options.items():
            self.curl.setopt(option, value)
        receive = self._receive if loop is self._loop else self._receive_from_thread
        self.curl.setopt(pycurl.HEADERFUNCTION, self._lines.append)
        self.curl.setopt(pycurl.WRITEFUNCTION, receive)

    def begin(
        self,
        body: bytes,
        headers: dict[str, str],
        start: Callable[[pycurl.Curl], "asyncio.Future[pycurl.Curl]"],
    ) -> None:
        if headers is not self._sent_headers:
            # With nothing after its colon a header is left out, and with a semicolon it is empty.
            lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
            self.curl.setopt(pycurl.HTTPHEADER, [*lines, "Expect:"])
            self._sent_headers = headers
        self.curl.setopt(pycurl.POSTFIELDS, body)
        self.has_ended, self._transfer = False, start(self.curl)
        self._transfer.add_done_callback(self._ended)

    async def read(self) -> bytes:
        """All of the body that has arrived, waiting for some; or nothing at its end."""
        while not self._chunks:
            if self.has_ended:
                self._check()
                return b""
            self._waiter = self._loop.create_future()
            await self._waiter
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def head(self) -> tuple[int, dict[str, str]]:
        """The status, which is 0 until it is known, and the headers with names in lower case."""
        status, headers = 0, dict[str, str]()
        for line in self._lines:
            name, _, value = line.decode("latin-1").partition(":")
            if name.startswith("HTTP/"):  # a proxy's or an interim response may come first
                status, headers = int(name.split()[1]), {}
            elif value:
                headers[name.lower()] = value.strip()
        return status if status >= 200 else 0, headers

    def end(self) -> bool:
        """Hang up if the response is not whole. Returns whether the exchange can be used again."""
        self._transfer.cancel()
        if not self.has_ended or self._transfer.cancelled() or self._transfer.exception():
            return False
        self._lines.clear()
        self._chunks.clear()
        self.curl.setopt(pycurl.POSTFIELDS, b"")  # or it would hold on to the conversation
        return True

    def _check(self) -> None:
        try:
            self._transfer.result()
        except pycurl.error as error:
            code, problem = cast(tuple[int, str], error.args)
            if (refusal := self.curl.getinfo(pycurl.HTTP_CONNECTCODE)) >= 300:
                self._lines.clear()  # they are the proxy's
                problem = f"the proxy refused to connect: {refusal}"
                raise TransferError(problem, retryable=refusal >= 500) from None
            raise TransferError(problem, retryable=code not in _LASTING) from None

    def _receive(self, chunk: bytes) -> None:
        if not self._chunks:
            self._wake()
        self._chunks.append(chunk)

    def _receive_from_thread(self, chunk: bytes) -> None:
        self._loop.call_soon_threadsafe(self._receive, chunk)

    def _ended(self, _: object) -> None:
        """Only now, a pass after its future was done, has pycurl let go of the handle."""
        self.has_ended = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connections:
    """One event loop's connections to a URL.

    A request on a kept connection that the server has just closed is sent again by libcurl.
    """

    def __init__(self, url: str, proxy: str | None, most: int) -> None:
        self._options = _options(url, proxy)
        self._idle: list[Exchange] = []
        self._multi = pycurl.AsyncCurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, most)
        self._loop, self._start = asyncio.get_running_loop(), self._multi.add_handle
        if sys.platform == "win32":  # its usual loop cannot watch a socket
            self._loop = background_loop("http", asyncio.SelectorEventLoop)
            self._start = self._start_on_thread

    def post(self, body: bytes, headers: dict[str, str]) -> Exchange:
        """Send a request. Call `release` afterwards."""
        exchange = self._idle.pop() if self._idle else Exchange(self._options, self._loop)
        exchange.begin(body, headers, self._start)
        return exchange

    def release(self, exchange: Exchange) -> None:
        if exchange.end():
            self._idle.append(exchange)

    async def aclose(self) -> None:
        await run_on(self._loop, self._multi.aclose())
        while self._idle:
            self._idle.pop().curl.close()

    def _start_on_thread(self, curl: pycurl.Curl) -> "asyncio.Future[pycurl.Curl]":
        performing = asyncio.run_coroutine_threadsafe(self._multi.perform(curl), self._loop)
        return asyncio.wrap_future(performing)


def _options(url: str, proxy: str | None) -> dict[int, object]:
    return {
        pycurl.URL: _in_ascii(url),
        pycurl.PATH_AS_IS: True,  # a signature covers it
        pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
        pycurl.ACCEPT_ENCODING: "gzip, deflate",
        pycurl.BUFFERSIZE: 2**17,
        pycurl.MAXFILESIZE_LARGE: MAX_RESPONSE_BYTES,
        pycurl.CONNECTTIMEOUT: CONNECT_SECONDS,
        pycurl.MAXAGE_CONN: IDLE_SECONDS,
        pycurl.NOSIGNAL: True,
        pycurl.PROXY: proxy or "",  # these two keep it from reading the environment again
        pycurl.NOPROXY: "",
        pycurl.PROXYPORT: 443 if proxy and proxy.startswith("https:") else 80,  # if it names none
        **_trust(),
    }


def _in_ascii(url: str) -> str:
    parts = urlsplit(url)
    with suppress(UnicodeError):  # libcurl then says what is wrong with the name
        parts = parts._replace(netloc=parts.netloc.encode("idna").decode())
    return quote(parts.geturl(), safe="%/:?[]@!$&'()*+,;=")


@cache
def _trust() -> dict[int, object]:
    """The certificates that Python trusts, and those of macOS and Windows."""
    paths = ssl.get_default_verify_paths()
    file, directory = paths.cafile, cast(str | None, paths.capath)
    # Given a directory too, libcurl reads the file for each connection, which a bundle makes slow.
    if file and os.path.getsize(file) > _BUNDLE_BYTES and "SSL_CERT_DIR" not in os.environ:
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
