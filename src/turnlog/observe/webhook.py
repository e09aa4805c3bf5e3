"""An observer that posts what happens to a URL, in batches, until they are taken."""

import asyncio
import hmac
import logging
import re
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from turnlog import Event, InvalidInput
from turnlog.backoff import pause
from turnlog.feed.offer import require_current
from turnlog.loops import PerLoop
from turnlog.observe.notices import Json, Notices
from turnlog.session.events import Deleted

if TYPE_CHECKING:
    import aiohttp

logger = logging.getLogger("turnlog.observe")

MAX_BODY_BYTES = 900_000  # many receivers stop at 1 MB
MAX_PAUSE_SECONDS = 60.0
LEAST_PAUSE_SECONDS = 0.5  # whatever Retry-After says

_PREFIX = "whsec_"
_HEADER_LINE = re.compile(r"[\w!#$%&'*+.^`|~-]+: [^\x00-\x08\x0a-\x1f\x7f]*", re.ASCII)


class Webhook:
    """Posts `{"events": [...]}` to `url`. A batch may arrive twice; drop repeats by each `id`.

    It reads the feed, so what the receiver has not taken keeps in the store, and what is
    redacted or deleted meanwhile is not sent.

    Args:
        url: The receiver's address.
        name: Its name as a reader of the feed. By default one that is made from the URL.
        headers: Sent with each request, such as `Authorization`.
        secret: Signs each request by the Standard Webhooks specification: `"whsec_"` and base64.
        content: Whether text, arguments, output and reasons are sent.
        attempts: After this many failures in a row, an error is logged. It goes on trying.
        delay: Seconds before the second attempt. It doubles each time, up to a minute.
        timeout: Seconds that one attempt may take.

    Raises:
        InvalidInput: The URL, a header or an option cannot be used.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        secret: str | bytes | None = None,
        content: bool = True,
        attempts: int = 5,
        delay: float = 0.5,
        timeout: float = 10.0,
    ) -> None:
        self._url, self._host = url, _host_of(url)  # the rest of the URL may hold a token
        _check_headers(headers or {})
        if attempts < 1:
            raise InvalidInput(f"attempts must be at least 1, not {attempts!r}.")
        self.name = (
            f"webhook-{self._host:.100}-{_digest(url.encode()):.8}" if name is None else name
        )
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._keys = [] if secret is None else _keys_of(secret)
        self._notices = Notices(content=content)
        self._attempts, self._delay, self._timeout = attempts, delay, timeout
        self._http = PerLoop(self._connect)

    async def observe(self, events: Sequence[Event | Deleted]) -> None:
        """Post the events, in order, and return once the receiver has taken them all.

        Args:
            events: A batch of the feed.
        """
        with self._notices.telling(events) as notices:
            for number, batch in enumerate(_batches(notices)):
                await self._deliver(batch, has_waited=number > 0)

    async def aclose(self) -> None:
        """Close connections."""
        await self._http.aclose()

    def _connect(self) -> "aiohttp.ClientSession":
        import aiohttp

        limit = aiohttp.ClientTimeout(total=self._timeout)
        return aiohttp.ClientSession(timeout=limit, trust_env=True)

    async def _deliver(self, batch: list[bytes], *, has_waited: bool = True) -> None:
        body = b'{"events":[%b]}' % b",".join(batch)
        for attempt in count(1):
            if has_waited or attempt > 1:
                await require_current()
            problem, hint = await self._post(body)
            if problem is None:
                return
            if problem == "HTTP 413" and (half := len(batch) // 2):
                await self._deliver(batch[:half])
                await self._deliver(batch[half:])
                return
            if attempt % self._attempts == 0:
                logger.error(
                    "The webhook at %s has failed %d times, and goes on trying: %s",
                    *(self._host, attempt, problem),
                )
            usual = pause(attempt, self._delay, MAX_PAUSE_SECONDS)
            least = min(usual, LEAST_PAUSE_SECONDS)
            asked = min(float(hint), MAX_PAUSE_SECONDS) if hint.isdecimal() else usual
            await asyncio.sleep(max(asked, least))

    async def _post(self, body: bytes) -> tuple[str | None, str]:
        """What went wrong, if anything did, and the response's `Retry-After`."""
        import aiohttp

        http, headers = await self._http.get(), self._headers | self._signature(body)
        try:
            async with http.post(self._url, data=body, headers=headers, allow_redirects=False) as r:
                problem = None if r.status < 300 else f"HTTP {r.status}"
                return problem, r.headers.get("Retry-After", "")
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__, ""

    def _signature(self, body: bytes) -> dict[str, str]:
        id, now = f"msg_{_digest(body)}", str(int(time.time()))
        headers = {"webhook-id": id, "webhook-timestamp": now}
        digests = (hmac.digest(k, f"{id}.{now}.".encode() + body, "sha256") for k in self._keys)
        if signatures := " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests):
            headers["webhook-signature"] = signatures
        return headers


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def _keys_of(secret: str | bytes) -> list[bytes]:
    """Verifiers read text without the prefix as base64 or as bytes, so it signs as both."""
    if isinstance(secret, bytes):
        keys = [secret]
    else:
        encoded = secret.strip().removeprefix(_PREFIX)
        keys = [] if secret.strip().startswith(_PREFIX) else [secret.encode()]
        with suppress(ValueError):
            keys.append(b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
    if not (keys and all(keys)):
        raise InvalidInput(
            f"The webhook's secret is empty, or is not base64 after {_PREFIX!r}. "
            "Give one, or leave secret= out."
        )
    return keys


def _host_of(url: str) -> str:
    with suppress(ValueError):  # for a port or an address that is none
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    raise InvalidInput("A webhook's URL is http:// or https://, a host, and perhaps a port number.")


def _check_headers(headers: Mapping[str, object]) -> None:
    """Refuse now what would fail every batch later. A value may be a key, so it is not shown."""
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
