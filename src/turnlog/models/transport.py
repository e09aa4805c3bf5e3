"""Streaming POST requests to one endpoint: its pool, its limits and its time-outs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from turnlog.errors import ModelError
from turnlog.loops import PerLoop
from turnlog.models.endpoint import Endpoint, Signer
from turnlog.models.failures import failure, http_failure, request_id
from turnlog.models.http import Connections, Exchange, TransferError
from turnlog.models.reader import Reader
from turnlog.models.sse import MAX_EVENT_BYTES, json_values
from turnlog.session.text import valid_text

LINGER_SECONDS = 0.5
MAX_ERROR_BYTES = 64 * 1024
MAX_MESSAGE_CHARACTERS = 2000

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream",
    "User-Agent": "turnlog",
}


class _Pool:
    """The connections of one event loop."""

    # Held here, the pool of a model that was dropped is closed by its loop, and not collected.
    _open: ClassVar[set["_Pool"]] = set()

    def __init__(self, locate: Callable[[], Awaitable[Endpoint]], max_concurrency: int) -> None:
        self.slots = asyncio.Semaphore(max_concurrency)
        self._locate, self._max_concurrency = locate, max_concurrency

    async def __aenter__(self) -> Self:
        endpoint = await self._locate()
        self.endpoint = endpoint if endpoint.signer else endpoint.having(_HEADERS)
        self.connections = Connections(endpoint.url, endpoint.proxy, self._max_concurrency)
        self._open.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open.discard(self)
        await self.connections.aclose()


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
                error = await self._attempt(pool.connections, endpoint, body, reader)
        finally:
            self._requests.discard(reader)
        if error is None:
            return
        if error.retryable and error.retry_after and error.retry_after <= self._max_hint:
            self._paused_until = max(self._paused_until, time.monotonic() + error.retry_after)
        raise self._public(error, endpoint, reader.headers)

    async def aclose(self) -> None:
        """Close the connections, unless another agent that shares the model is using them."""
        if not self._requests:
            await self._pools.aclose()

    async def _signed(self, endpoint: Endpoint, signer: Signer, body: bytes) -> Endpoint:
        try:
            async with asyncio.timeout(self._timeout):
                return (await endpoint.signed(signer, body)).having(_HEADERS)
        except TimeoutError:
            problem = f"{self._model_id} got no credentials for {self._timeout:g} seconds."
            raise ModelError(problem) from None

    async def _attempt(
        self, connections: Connections, endpoint: Endpoint, body: bytes, reader: Reader[Any]
    ) -> ModelError | None:
        """Errors are returned, not chained, since their words may hold the key."""
        sent_at, exchange = time.monotonic(), connections.post(body, endpoint.headers)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                status, first = await _beginning(exchange, reader)
                if status != 200:
                    text = await _error_body(first, exchange)
                    return http_failure(status, reader.headers, text, self._model_id)
                await self._read(first, exchange, reader, deadline, sent_at)
        except ModelError as error:
            return error
        except TransferError as error:
            return None if reader.done else ModelError(str(error), retryable=error.retryable)
        except TimeoutError:
            silence = ModelError(f"nothing arrived for {self._timeout:g} seconds")
            return None if reader.done else silence
        finally:
            connections.release(exchange)
        return None

    async def _read(
        self,
        chunk: bytes,
        exchange: Exchange,
        reader: Reader[Any],
        deadline: asyncio.Timeout,
        sent_at: float,
    ) -> None:
        """Read to the end, even past the last event: only then can the connection be reused."""
        stream = reader.events()
        now, slack, moved = asyncio.get_running_loop().time, self._timeout / 16, 0.0
        preamble: bytearray | None = bytearray()
        while True:
            if preamble is not None:
                reader.first_chunk = time.monotonic() - sent_at
                if _is_json(chunk) and not preamble.strip():
                    self._read_whole(await _rest(chunk, exchange), reader)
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
            if exchange.has_ended:
                pass
            elif reader.done:
                deadline.reschedule(min(now() + LINGER_SECONDS, deadline.when() or 0))
            elif events and reader.advanced and now() - moved > slack:  # timers are dear
                moved = now()
                deadline.reschedule(moved + slack + self._timeout)
            chunk = await exchange.read()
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

    def _public(
        self, error: ModelError, endpoint: Endpoint, headers: Mapping[str, str]
    ) -> ModelError:
        said = endpoint.redact(error.message)[:MAX_MESSAGE_CHARACTERS]
        if request := request_id(headers) or error.request_id:
            request = valid_text(endpoint.redact(request))[:200]
            said += f" (request {request})"
        said = "".join(c if c.isprintable() else " " for c in valid_text(said))
        status = f", HTTP {error.status}" if error.status else ""
        advice = f" {endpoint.key_advice}" if error.kind == "auth" else ""
        is_refused = error.status in (403, 407) or not (error.status or headers)
        if endpoint.proxy and is_refused and not error.retryable:
            proxy, host = urlsplit(endpoint.proxy).hostname, urlsplit(endpoint.url).hostname
            advice = f" The proxy {proxy} may be the cause: try {host} in NO_PROXY.{advice}"
        return ModelError(
            f"{self._model_id} failed ({error.kind}{status}) at {endpoint.address}: {said}{advice}",
            error.kind,
            status=error.status,
            retryable=error.retryable,
            retry_after=error.retry_after,
            request_id=request,
        )


def _is_json(chunk: bytes) -> bool:
    return chunk.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")


async def _beginning(exchange: Exchange, reader: Reader[Any]) -> tuple[int, bytes]:
    """A response's status and its first bytes. The reader gets its headers, even if none come."""
    first, failed = b"", None
    try:
        first = await exchange.read()
    except TransferError as error:
        failed = error
    finally:
        status, reader.headers = exchange.head()
    if failed and status in (0, 200):  # any other still says what kind of error it is
        raise failed
    return status, first


async def _rest(first: bytes, exchange: Exchange) -> bytes:
    body = bytearray(first)
    while chunk := await exchange.read():
        body += chunk
        if len(body) > MAX_EVENT_BYTES:
            raise ModelError(f"the response is over {MAX_EVENT_BYTES} bytes long", retryable=False)
    return bytes(body)


async def _error_body(body: bytes, exchange: Exchange) -> bytes:
    with suppress(TransferError):
        while len(body) < MAX_ERROR_BYTES and (chunk := await exchange.read()):
            body += chunk
    return body[:MAX_ERROR_BYTES]
