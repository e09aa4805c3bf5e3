"""What the engine asks of a store: named logs of opaque entries, and one lease per session."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from turnlog.errors import InvalidInput
from turnlog.session.labels import tenant_id
from turnlog.session.messages import Record

SessionStatus = Literal["running", "waiting", "idle"]

INBOX = "inbox"


class Key(NamedTuple):
    """Names a log. `user` and `session` are any Unicode text, U+0000 included.

    A session's own log has no `part`. Its inbox, its snapshots and the logs of its sub-agents
    are further parts, with ASCII names. All of them share the session's lease.
    """

    user: str
    session: str
    part: str = ""

    def sibling(self, part: str) -> "Key":
        """Name another log of the same session.

        Args:
            part: That log's part.

        Returns:
            Its key.
        """
        return Key(self.user, self.session, part)

    @staticmethod
    def of_user(user: str, part: str, tenant: Mapping[str, str] | None = None) -> "Key":
        """Name a log that outlasts a user's sessions, as their notes do, and is erased with them.

        Args:
            user: The user's name.
            part: Which of the user's logs it is.
            tenant: The labels of a scope, in which the user has logs of their own. To write one of
                those, get its key from `ctx.user_key`.

        Returns:
            Its key.
        """
        if tenant:
            part += f"_{tenant_id(tenant)}"
        return Key(user, "\0notes", part)  # a session with no log of its own is never listed


class SessionInfo(Record, frozen=True, gc=False):
    """A row in the list of sessions. Times are Unix seconds.

    Attributes:
        user: Whose it is.
        session: Its name.
        status: `"running"`, `"waiting"` or `"idle"`.
        created_at: When it began.
        updated_at: The time of the latest write; within a second of it while a turn runs.
        agent: The name of the agent that ran the latest turn.
        title: The start of the first message.
        turns: How many turns it has.
        reason: How the latest turn ended.
        due: When recovery should look at the session: 0 while a turn runs, or else the earliest
            deadline of its waits.
        operator: Who has taken the session over, if anyone has.
        labels: Its labels.
    """

    user: str
    session: str
    status: SessionStatus
    created_at: float
    updated_at: float
    agent: str = ""
    title: str = ""
    turns: int = 0
    reason: str | None = None
    due: float | None = None
    operator: str | None = None
    labels: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash((self.user, self.session, self.updated_at))


class Query(Record, frozen=True):
    """Which sessions to list. They come by `updated_at`, latest first; ties in any fixed order.

    Attributes:
        due: Only sessions that are due at this time.
        updated_before: Only sessions last written before this time.
        after: The last session of the page before, as it was listed then.
        labels: Only sessions that have all of these.
        since: Only sessions last written at this time or later.
        reason: Only sessions whose latest turn ended for this reason.
        without: Only sessions that lack the label of this name.

    A store may ignore the last four. The engine then reads further pages, and filters them.
    """

    user: str | None = None
    status: SessionStatus | None = None
    due: float | None = None
    updated_before: float | None = None
    after: SessionInfo | None = None
    limit: int = 100
    labels: dict[str, str] = {}
    since: float | None = None
    reason: str | None = None
    without: str | None = None

    def select(self, sessions: Sequence[SessionInfo]) -> list[SessionInfo]:
        """Answer the query from all sessions, for a store that has no index.

        Args:
            sessions: The rows of all sessions.

        Returns:
            The page that the query asks for, latest first.
        """
        later = (s for s in sessions if self.after is None or _rank(s) < _rank(self.after))
        return sorted(filter(self.matches, later), key=_rank, reverse=True)[: self.limit]

    def matches(self, info: SessionInfo) -> bool:
        """Test one session against the filters.

        Args:
            info: The session's row.

        Returns:
            Whether it passes them all.
        """
        return (
            self.user in (None, info.user)
            and self.status in (None, info.status)
            and (self.due is None or (info.due is not None and info.due <= self.due))
            and (self.updated_before is None or info.updated_at < self.updated_before)
            and self.labels.items() <= info.labels.items()
            and (self.since is None or info.updated_at >= self.since)
            and self.reason in (None, info.reason)
            and self.without not in info.labels
        )


def _rank(info: SessionInfo) -> tuple[float, str, str]:
    return info.updated_at, info.user, info.session


class Page(Record, frozen=True, gc=False):
    """Part of a log. A log that does not exist reads as `Page()`.

    Attributes:
        version: The number of entries in the whole log.
        mail: The version of the session's inbox. Optional: it saves the engine a round trip.
        now: The time on the store's clock, in Unix seconds. Deadlines follow it, so that workers
            need not agree on the time. Optional: without it, each worker uses its own clock.
    """

    log_id: str = ""
    version: int = 0
    entries: Sequence[bytes] = ()
    mail: int | None = None
    now: float | None = None


class Batch(Record, frozen=True):
    """One atomic write, of at least one entry.

    Attributes:
        log_id: The log's id. When `expected` is 0, the log is created with it.
        expected: The version that the log must have.
        entries: The entries, as bytes that the store need not read.
        owner: Who must hold the session's lease; one that ran out counts until another takes it.
            `None` for an inbox, which anyone may write to.
        info: The session's new row in the list. With `None`, the row stays as it is.
        release: Give up the lease in the same write.
        mail: The highest version that the session's inbox may have. It is given only to `append`,
            for a session's own log, and only if the store `checks_mail`.
    """

    log_id: str
    expected: int
    entries: Sequence[bytes]
    owner: str | None = None
    info: SessionInfo | None = None
    release: bool = False
    mail: int | None = None


class Store(ABC):
    """Where sessions live. Six methods are required; `turnlog.testing.StoreSuite` checks them.

    Every method fails with `StoreError`, in bounded time. Nothing connects before first use.

    Attributes:
        any_loop: Whether the store works from any thread's event loop. If so, leases are renewed
            from a thread of their own, and code that blocks the caller's loop cannot lose one.
        encrypts: Whether entries are encrypted on their way in; `None` if that is not known. A
            store that may encrypt them is given no text of a message outside an entry, so its
            titles are read from the logs.
        checks_mail: Whether `append` honours `Batch.mail`, which saves each turn a round trip.

    A class that defines `append` inherits neither of the last two, nor `overwrite`, since each
    could bypass what its `append` does.
    """

    any_loop: bool = False
    poll_seconds: float = 0.1
    encrypts: bool | None = None
    checks_mail: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in "encrypts", "checks_mail", "overwrite":
            nearest = next(base for base in cls.__mro__ if {name, "append"} & vars(base).keys())
            if name not in vars(nearest):
                setattr(cls, name, vars(Store)[name])

    @abstractmethod
    async def read(self, key: Key, after: int, limit: int) -> Page:
        """Read some of a log's entries, all as of one moment.

        Args:
            key: The log.
            after: How many entries to skip.
            limit: The most entries to give. It may be 0.

        Returns:
            The entries, with the log's id and length. To keep the page small in bytes it may stop
            early, though not before the first entry.

        Raises:
            StoreError: The store failed. This goes for every method.
        """

    @abstractmethod
    async def append(self, key: Key, batch: Batch) -> int | None:
        """Write a batch whole and durably, or write none of it.

        Args:
            key: The log.
            batch: The entries, with the version and the lease that they depend on.

        Returns:
            `None`, or the version of the session's inbox, which saves the engine a round trip.

        Raises:
            Conflict: The log has changed, the lease is another owner's, or the inbox is past
                `batch.mail`.
        """

    @abstractmethod
    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        """Take the session's lease, if it is free, has run out or is already this owner's.

        Args:
            key: Any log of the session.
            owner: Who takes it.
            seconds: How long it lasts.

        Returns:
            Whether `owner` now holds it.
        """

    @abstractmethod
    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        """Extend the lease, if `owner` is still the last who took it.

        Args:
            key: Any log of the session.
            owner: Who took it.
            seconds: How long it lasts from now. 0 gives it up.

        Returns:
            Whether it was still that owner's.
        """

    @abstractmethod
    async def delete(self, key: Key) -> None:
        """Remove one log, or a whole session.

        Args:
            key: The log. With no part, it names the whole session: its logs, row and lease.
        """

    @abstractmethod
    async def sessions(self, query: Query) -> list[SessionInfo]:
        """List sessions without reading their entries.

        Args:
            query: Which sessions, and how many.

        Returns:
            Their rows, latest first.
        """

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        """`lease`, then `read`. Override it to save a round trip.

        Args:
            key: The log to read.
            owner: As for `lease`.
            seconds: As for `lease`.
            after: As for `read`.
            limit: As for `read`.

        Returns:
            The page, or `None` if another owner holds the lease.
        """
        if await self.lease(key, owner, seconds):
            return await self.read(key, after, limit)
        return None

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        """`renew` several leases. Override it to do so in one round trip.

        Args:
            leases: The key and the owner of each.
            seconds: How long they last from now, which is above 0.

        Returns:
            For each, whether it was renewed.
        """
        renewals = (self.renew(key, owner, seconds) for key, owner in leases)
        return await asyncio.gather(*renewals)

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        """`append`, and in the same write replace earlier entries, for redaction and key rotation.

        Args:
            key: A log that exists.
            batch: As for `append`, though it may have no entries.
            entries: The new bytes, by entry number, counted from 1.

        Raises:
            Conflict: As for `append`.
            InvalidInput: This store does not implement it.
        """
        raise InvalidInput(f"{type(self).__name__} needs an `overwrite` method for this.")

    def logs(self) -> AsyncIterator[Key]:
        """List every log, for key rotation.

        Returns:
            Each key at least once, in any order. A store that keeps no names gives keys that stand
            in for them, and that only it knows.

        Raises:
            InvalidInput: This store does not implement it.
        """
        raise InvalidInput(f"{type(self).__name__} needs a `logs` method for this.")

    async def purge(self, *, force: bool = False) -> None:  # noqa: B027
        """Remove what is left in the store's files of entries that were deleted or overwritten.

        Args:
            force: Do it even if that holds writers up for long.
        """

    async def is_set_up(self) -> bool:
        """Look for the store. Unlike other methods, it creates no file or table.

        Returns:
            Whether the store exists already.
        """
        return True

    def fingerprint(self) -> Hashable:
        """Identify the data behind this object.

        Returns:
            A value that is equal only for store objects that hold the same sessions.
        """
        return id(self)

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        """Be told whenever a log may have changed.

        The release of the lease counts as a change to the session's own log, and so does its
        deletion. A needless call is harmless. No change after `watch` returns may be missed, so a
        store that subscribes calls `wake` once the subscription stands, and again after losing it.

        Args:
            key: The log.
            wake: Called on this event loop.

        Returns:
            A function that stops the watching.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def poll() -> None:
            nonlocal timer
            timer = loop.call_later(self.poll_seconds, poll)
            wake()

        timer = loop.call_later(self.poll_seconds, poll)
        return lambda: timer.cancel()

    async def aclose(self) -> None:  # noqa: B027
        """Close connections. The store may be used again afterwards."""
