"""Streaming POST requests to one endpoint: its pool, its limits and its time-outs."""

import asyncio
import io
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, Self

import aiohttp
from yarl import URL

from turnlog.errors import ModelError
from turnlog.loops import PerLoop
from turnlog.models.endpoint import Endpoint, Signer
from turnlog.models.failures import failure, http_failure, request_id
from turnlog.models.reader import Reader
from turnlog.models.sse import MAX_EVENT_BYTES, json_values
from turnlog.session.text import valid_text

CONNECT_SECONDS = 10.0
LINGER_SECONDS = 0.5
MAX_ERROR_BYTES = 64 * 1024
MAX_MESSAGE_CHARACTERS = 2000

_LARGE_BODY_BYTES = 1024 * 1024
_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream",
    "User-Agent": "turnlog",
}


class _Pool:
    """The connections of one event loop. `kept` counts those that were left open for reuse."""

    # Held here, the pool of a model that was dropped is closed by its loop, and not collected.
    _open: ClassVar[set["_Pool"]] = set()

    def __init__(self, locate: Callable[[], Awaitable[Endpoint]], max_concurrency: int) -> None:
        self.kept = 0
        self.slots = asyncio.Semaphore(max_concurrency)
        self._locate = locate

    async def post(self, body: bytes, endpoint: Endpoint) -> aiohttp.ClientResponse:
        """A server may close a kept connection just as it is used, as llama.cpp always does."""
        if self.kept:
            self.kept -= 1
            try:
                return await self._post(body, endpoint)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
                if isinstance(error, aiohttp.ClientConnectorError):
                    raise
        return await self._post(body, endpoint)

    def _post(self, body: bytes, endpoint: Endpoint) -> Awaitable[aiohttp.ClientResponse]:
        return self.session.post(
            self.url,
            data=body if len(body) < _LARGE_BODY_BYTES else io.BytesIO(body),
            headers=endpoint.headers,
            proxy=endpoint.proxy,
            allow_redirects=False,
        )

    async def __aenter__(self) -> Self:
        self.endpoint = await self._locate()
        # A signature covers the path, so that must go out just as it is written.
        self.url = URL(self.endpoint.url, encoded="%" in self.endpoint.address)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_system_trust()),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )
        self._open.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open.discard(self)
        await self.session.close()


class Transport:
    """Sends a model's requests. Every failure leaves it as a `ModelError` with no secret in it."""

    def __init__(
        self,
        model_id: str,
        locate: Callable[[], Awaitable[Endpoint]],
        *,
        timeout: float,
        max_concurrency: int,
        max_hint: float,
    ) -> None:
        self._model_id = model_id
        self._timeout = timeout
        self._max_hint = max_hint
        self._paused_until = 0.0
        self._requests: set[Reader[Any]] = set()
        self._pools = PerLoop(lambda: _Pool(locate, max_concurrency))

    async def stream(self, body: bytes, reader: Reader[Any]) -> None:
        """Send `body`, and give `reader` the events of a whole reply."""
        pool = await self._pools.get()
        self._requests.add(reader)
        try:
            async with pool.slots:
                while (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                endpoint = pool.endpoint
                if endpoint.signer:
                    endpoint = await self._signed(endpoint, endpoint.signer, body)
                error = await self._attempt(pool, endpoint, body, reader)
        finally:
            self._requests.discard(reader)
        if error is None:
            return
        if error.retryable and error.retry_after and error.retry_after <= self._max_hint:
            self._paused_until = max(self._paused_until, time.monotonic() + error.retry_after)
        raise self._public(error, endpoint, request_id(reader.headers))

    async def aclose(self) -> None:
        """Close the connections, unless another agent that shares the model is using them."""
        if not self._requests:
            await self._pools.aclose()

    async def _signed(self, endpoint: Endpoint, signer: Signer, body: bytes) -> Endpoint:
        try:
            async with asyncio.timeout(self._timeout):
                return await endpoint.signed(signer, body)
        except TimeoutError:
            problem = f"{self._model_id} got no credentials for {self._timeout:g} seconds."
            raise ModelError(problem) from None

    async def _attempt(
        self, pool: _Pool, endpoint: Endpoint, body: bytes, reader: Reader[Any]
    ) -> ModelError | None:
        """Errors are returned, not chained: aiohttp's own hold the headers, and so the key."""
        sent_at = time.monotonic()
        try:
            async with (
                asyncio.timeout(self._timeout) as deadline,
                await pool.post(body, endpoint) as response,
            ):
                reader.headers = response.headers
                if response.status != 200:
                    text = await _error_body(response)
                    return http_failure(response.status, response.headers, text, self._model_id)
                await self._read(response, reader, deadline, sent_at)
                pool.kept += 1
        except ModelError as error:
            return error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            if reader.done:
                return None
            if deadline.expired():
                return ModelError(f"nothing arrived for {self._timeout:g} seconds")
            if isinstance(error, aiohttp.ClientHttpProxyError):
                problem = f"the proxy refused to connect: {error.status} {error.message}"
                return ModelError(problem, retryable=error.status >= 500)
            lasting = isinstance(error, aiohttp.ClientConnectorCertificateError)
            return ModelError(f"{type(error).__name__}: {error}", retryable=not lasting)
        return None

    async def _read(
        self,
        response: aiohttp.ClientResponse,
        reader: Reader[Any],
        deadline: asyncio.Timeout,
        sent_at: float,
    ) -> None:
        """Read to the end, even past the last event: only then can the connection be reused."""
        stream, content = reader.events(), response.content
        # aiohttp tries to resume its socket after each HTTP chunk that leaves fewer bytes than this
        # in its buffer: a third of a token's cost. `readany` empties the buffer, so once is enough.
        with suppress(AttributeError):
            content._low_water = 1
        now, slack, moved = asyncio.get_running_loop().time, self._timeout / 16, 0.0
        preamble: bytearray | None = bytearray()
        while True:
            chunk = await content.readany()
            if preamble is not None:
                reader.first_chunk = time.monotonic() - sent_at
                if _is_json(chunk) and not preamble.strip():
                    self._read_whole(await _rest(chunk, content), reader)
                    return
            if events := stream.feed(chunk) if chunk else stream.close():
                preamble = None
                reader.feed(events)
            elif preamble is not None and len(preamble) < MAX_ERROR_BYTES:
                preamble += chunk
            if stream.error is not None:
                raise failure(stream.error, provider=self._model_id)
            if stream.done and preamble is None:
                reader.done = True
            if not chunk:
                break
            if content.is_eof():
                continue
            if reader.done:
                deadline.reschedule(min(now() + LINGER_SECONDS, deadline.when() or 0))
            elif events and reader.advanced and now() - moved > slack:  # timers are dear
                moved = now()
                deadline.reschedule(moved + slack + self._timeout)
        if preamble is not None:
            error = failure(bytes(preamble), provider=self._model_id)
            error.message = f"the response holds no events: {error.message}"
            raise error
        if not (reader.done or reader.finish):
            raise ModelError("the stream ended before the reply did")

    def _read_whole(self, body: bytes, reader: Reader[Any]) -> None:
        """Some gateways ignore `stream`, and answer with the whole reply as plain JSON."""
        try:
            for value in json_values(body.decode("utf-8-sig", "replace")):
                reader.feed_whole(value)
        except (ValueError, RecursionError):
            reader.finish, reader.done = None, False
        if not reader.finish:
            error = failure(body[:MAX_ERROR_BYTES], provider=self._model_id)
            error.message = f"the response holds no reply: {error.message}"
            raise error

    def _public(self, error: ModelError, endpoint: Endpoint, request: str | None) -> ModelError:
        said = endpoint.redact(error.message)[:MAX_MESSAGE_CHARACTERS]
        if request := request or error.request_id:
            request = valid_text(endpoint.redact(request))[:200]
            said += f" (request {request})"
        said = "".join(c if c.isprintable() else " " for c in valid_text(said))
        status = f", HTTP {error.status}" if error.status else ""
        advice = f" {endpoint.key_advice}" if error.kind == "auth" else ""
        if endpoint.proxy and not error.retryable and error.status in (None, 403, 407):
            proxy, host = URL(endpoint.proxy).host, URL(endpoint.url).host
            advice = f" The proxy {proxy} may be the cause: try {host} in NO_PROXY.{advice}"
        return ModelError(
            f"{self._model_id} failed ({error.kind}{status}) at {endpoint.address}: {said}{advice}",
            error.kind,
            status=error.status,
            retryable=error.retryable,
            retry_after=error.retry_after,
            request_id=request,
        )


@cache
def _system_trust() -> ssl.SSLContext | bool:
    """On Linux, the certificates that aiohttp loads are already the system's."""
    if sys.platform == "linux":
        return True
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()  # for `SSL_CERT_FILE`
    return context


def _is_json(chunk: bytes) -> bool:
    return chunk.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")


async def _rest(first: bytes, content: aiohttp.StreamReader) -> bytes:
    body = bytearray(first)
    while chunk := await content.readany():
        body += chunk
        if len(body) > MAX_EVENT_BYTES:
            raise ModelError(f"the response is over {MAX_EVENT_BYTES} bytes long", retryable=False)
    return bytes(body)


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial
    except aiohttp.ClientError:  # the status still says what kind of error it is
        return b""
