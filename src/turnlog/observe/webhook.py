"""An observer that posts what happens to a URL, in batches, until they are taken."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from turnlog import Event, InvalidInput
from turnlog.backoff import pause
from turnlog.loops import PerLoop
from turnlog.observe.notices import Json, Notices

if TYPE_CHECKING:
    import aiohttp

logger = logging.getLogger("turnlog.observe")

MAX_BODY_BYTES = 900_000  # many receivers stop at 1 MB
MAX_PAUSE_SECONDS = 60.0

_HEADER_LINE = re.compile(r"[\w!#$%&'*+.^`|~-]+: [^\x00-\x08\x0a-\x1f\x7f]*", re.ASCII)


class Webhook:
    """Posts `{"events": [...]}` to `url`. A batch may arrive twice; drop repeats by each `id`.

    Args:
        headers: Sent with each request, such as `Authorization`.
        secret: Signs each request, in the header `Turnlog-Signature`.
        content: Whether text, arguments, output and reasons are sent.
        attempts: How often a batch is tried before it is given up.
        delay: Seconds before the second attempt. It doubles each time, up to a minute.
        timeout: Seconds that one attempt may take.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        secret: str | bytes | None = None,
        content: bool = True,
        attempts: int = 10,
        delay: float = 0.5,
        timeout: float = 10.0,
    ) -> None:
        self._url, self._host = url, _host_of(url)  # the rest of the URL may hold a token
        _check_headers(headers or {})
        if attempts < 1:
            raise InvalidInput(f"attempts must be at least 1, not {attempts!r}.")
        if secret is not None and not secret:
            raise InvalidInput("The webhook's secret is empty. Give one, or leave secret= out.")
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._secret = secret.encode() if isinstance(secret, str) else secret
        self._notices = Notices(content=content)
        self._attempts, self._delay, self._timeout = attempts, delay, timeout
        self._http = PerLoop(self._connect)

    async def observe(self, events: Sequence[Event]) -> None:
        """Post the events, in order."""
        notices = (notice for event in events for notice in self._notices.of(event))
        for batch in _batches(notices):
            if problem := await self._deliver(b'{"events":[%b]}' % b",".join(batch)):
                logger.error(
                    "The webhook at %s lost %d events: %s", self._host, len(batch), problem
                )

    async def aclose(self) -> None:
        """Close connections."""
        await self._http.aclose()

    def _connect(self) -> "aiohttp.ClientSession":
        import aiohttp

        limit = aiohttp.ClientTimeout(total=self._timeout)
        return aiohttp.ClientSession(timeout=limit, trust_env=True)

    async def _deliver(self, body: bytes) -> str | None:
        """Returns what went wrong last, if the body was never taken."""
        import aiohttp

        http, problem, hint = await self._http.get(), None, ""
        for attempt in range(self._attempts):
            if attempt:
                asked = min(int(hint), MAX_PAUSE_SECONDS) if hint.isdecimal() else None
                usual = pause(attempt, self._delay, MAX_PAUSE_SECONDS)
                await asyncio.sleep(usual if asked is None else asked)
            headers = self._headers | self._signature(body)
            try:
                post = http.post(self._url, data=body, headers=headers, allow_redirects=False)
                async with post as response:
                    status, hint = response.status, response.headers.get("Retry-After", "")
            except (aiohttp.ClientError, TimeoutError) as error:
                problem, hint = type(error).__name__, ""
                continue
            problem = None if status < 300 else f"HTTP {status}"
            if status < 500 and status not in (408, 429):
                break
        return problem

    def _signature(self, body: bytes) -> dict[str, str]:
        if self._secret is None:
            return {}
        now = int(time.time())
        digest = hmac.digest(self._secret, b"%d.%b" % (now, body), "sha256")
        return {"Turnlog-Signature": f"t={now},sha256={digest.hex()}"}


def _host_of(url: str) -> str:
    with suppress(ValueError):  # for a port or an address that is none
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    raise InvalidInput("A webhook's URL is http:// or https://, a host, and perhaps a port number.")


def _check_headers(headers: Mapping[str, object]) -> None:
    """Refuse now what would lose every batch later. A value may be a key, so it is not shown."""
    for name, value in headers.items():
        if not (isinstance(value, str) and _HEADER_LINE.fullmatch(f"{name}: {value}")):
            raise InvalidInput(
                f"The webhook's header {name!r} cannot be sent. "
                "Give it a name without spaces, and a value that is text without line breaks."
            )


def _batches(notices: Iterable[Json]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for data in map(msgspec.json.encode, notices):
        if batch and size + len(data) > MAX_BODY_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(data)
        size += len(data)
    if batch:
        yield batch
