"""How much a caller may ask of the server, and the account of what each end user has used."""

import asyncio
import math
import time
from dataclasses import dataclass

from turnlog import InvalidInput
from turnlog.server.access import Person
from turnlog.server.errors import HTTPError

BURST_SECONDS = 10  # a user may make this many seconds' worth of requests at once
WHOLE_READS = 2  # how many of a user's requests may be reading a whole log at once


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of one server process. Those for a user bind end users, and not operators.

    Attributes:
        body_bytes: The size of a request's body. Past it: 413.
        body_values: How many values its JSON may hold. Past it: 413.
        nesting: How deep its JSON may nest. Past it: 400.
        inputs: The new messages, answers and client's tools of one request. Past it: 413.
        runs: Turns that run at once. Past it: 429.
        runs_per_user: How many of those one user may hold. Past it: 429.
        queued_per_session: The requests that may wait behind one session's running turn. They
            count as that one turn. Past it: 429.
        requests_per_second: A user's requests, in bursts of ten seconds' worth. Past it: 429.
        streams_per_user: A user's open streams. Past it: 429.
        buffered_bytes_per_user: The large bodies and unread responses that a user's requests may
            keep in memory together. Past it: 429.
        stored_bytes_per_hour: What a user's messages, answers and forks may add to the store.
            Past it: 429.
        keep_alive_seconds: The silence after which a stream sends a comment.
        stall_seconds: How long a response waits for a client that does not read.
        reauthenticate_seconds: How often the caller of an open stream is checked again.
    """

    body_bytes: int = 32 * 2**20
    body_values: int = 250_000
    nesting: int = 64
    inputs: int = 1000
    runs: int = 2000
    runs_per_user: int = 32
    queued_per_session: int = 200
    requests_per_second: float = 30.0
    streams_per_user: int = 16
    buffered_bytes_per_user: int = 64 * 2**20
    stored_bytes_per_hour: int = 128 * 2**20
    keep_alive_seconds: float = 15.0
    stall_seconds: float = 60.0
    reauthenticate_seconds: float = 20.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and value > 0):
                raise InvalidInput(f"The limit {name} must be a number above 0, not {value!r}.")


class TokenBucket:
    """Holds up to `size` tokens, and fills from empty in `seconds`."""

    def __init__(self, size: float, seconds: float, code: str, limit: str) -> None:
        self._size, self._rate, self._code, self._limit = size, size / seconds, code, limit
        self._tokens, self._at = size, time.monotonic()

    @property
    def is_full(self) -> bool:
        return self._refilled() >= self._size

    def take(self, tokens: float) -> None:
        """Take tokens, or raise an `HTTPError` that says when there will be enough."""
        if tokens > self._size:
            raise HTTPError(413, "too_large", f"This alone is over your limit of {self._limit}.")
        if (missing := tokens - self._refilled()) > 0:
            seconds = math.ceil(missing / self._rate)
            message = f"You have reached the limit of {self._limit}. Try again in {seconds} s."
            raise HTTPError(429, self._code, message, {"retry-after": str(seconds)})
        self._tokens -= tokens

    def _refilled(self) -> float:
        now, before = time.monotonic(), self._at
        self._tokens, self._at = min(self._tokens + (now - before) * self._rate, self._size), now
        return self._tokens


class Account:
    """What one end user is using, and has lately used.

    Attributes:
        open: Their requests in progress. `streams` of those are streams.
        buffered: The bytes that those keep in memory.
    """

    def __init__(self, limits: Limits) -> None:
        rate, stored = limits.requests_per_second, limits.stored_bytes_per_hour
        burst = max(rate * BURST_SECONDS, 1)
        self.requests = TokenBucket(
            burst, burst / rate, "too_many_requests", f"{rate:g} requests a second"
        )
        self.stored = TokenBucket(stored, 3600, "storage_limit", f"{stored:,} bytes stored an hour")
        self.reading = asyncio.Semaphore(WHOLE_READS)
        self.open = self.streams = self.buffered = 0


class Accounts:
    """The accounts of the end users who have called lately."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._room = limits, 1024
        self._accounts: dict[Person, Account] = {}

    def of(self, user: Person) -> Account:
        """The user's account."""
        if user not in self._accounts:
            if len(self._accounts) >= self._room:
                self._forget_idle()
            self._accounts[user] = Account(self._limits)
        return self._accounts[user]

    def _forget_idle(self) -> None:
        self._accounts = {
            user: account
            for user, account in self._accounts.items()
            if account.open or not (account.requests.is_full and account.stored.is_full)
        }
        self._room = max(2 * len(self._accounts), 1024)
