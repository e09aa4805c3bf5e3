"""Streaming POST requests to one endpoint: its pool, its limits and its time-outs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from turnlog.errors import ModelError
from turnlog.loops import PerLoop, after_fork, never_finalize
from turnlog.models.endpoint import Endpoint, Signer
from turnlog.models.failures import request_id
from turnlog.models.http import Connections, TransferError
from turnlog.models.reader import Reader
from turnlog.models.response import Response
from turnlog.session.text import valid_text

MAX_MESSAGE_CHARACTERS = 2000

_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "text/event-stream",
    "Accept-Encoding": "gzip",
    "User-Agent": "turnlog",
}


class _Pool:
    """The connections of one event loop."""

    # Held here, the pool of a model that was dropped is closed by its loop, and not collected.
    _open: ClassVar[set["_Pool"]] = set()

    def __init__(
        self, locate: Callable[[], Awaitable[Endpoint]], most: int, timeout: float
    ) -> None:
        self.slots = asyncio.Semaphore(most)
        self._locate, self._most, self._timeout = locate, most, timeout

    async def __aenter__(self) -> Self:
        endpoint = await self._locate()
        self.endpoint = endpoint if endpoint.signer else endpoint.having(_HEADERS)
        self.connections = Connections(endpoint.url, endpoint.proxy, self._most, self._timeout / 16)
        for other in self._open.copy():
            if other.connections.are_stranded:
                await other.__aexit__()
        self._open.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(KeyError):  # another thread has found it stranded too
            self._open.remove(self)
            await self.connections.aclose()

    @classmethod
    def leave_to_parent(cls) -> None:
        """If a forked child closed one, it would hang up its parent's TLS connections.

        It would also wait for ever for libcurl's threads, which only the parent has.
        """
        while cls._open:
            never_finalize(cls._open.pop())


after_fork(_Pool.leave_to_parent)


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
        self._pools = PerLoop(lambda: _Pool(locate, max_concurrency, timeout))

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
        await self._pools.aclose(unless=lambda: self._requests)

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
        exchange, broken = connections.exchange(), None
        response = Response(exchange, reader, self._model_id, self._timeout)
        try:
            try:
                await exchange.post(body, endpoint.headers, response.take)
            except (TransferError, TimeoutError) as error:
                broken = error
            response.end(broken)
        except ModelError as error:
            return error
        finally:
            connections.release(exchange)
        return None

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
