"""The sessions of a store: reading, controlling and managing them, none of which needs a model."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from turnlog import transfer
from turnlog.errors import InvalidInput, SessionBusy, UnknownSession
from turnlog.log.cache import PAGE
from turnlog.log.follow import event_pages
from turnlog.log.lease import Lease, next_change, watching
from turnlog.log.logs import Logs, known, read_known
from turnlog.runtime.inputs import key_of, message_of, name_of
from turnlog.runtime.values import Values
from turnlog.runtime.writer import post, writing
from turnlog.session import history as past
from turnlog.session.answers import Pending
from turnlog.session.commands import Append, Assign, Cancel, Command, Rewind, Steer
from turnlog.session.entries import Entry, Stored, decode
from turnlog.session.events import SEQ_STRIDE, Durable
from turnlog.session.messages import Media, Message, new_id
from turnlog.session.result import TurnInfo, located
from turnlog.stores import open_store
from turnlog.stores.protocol import Key, Page, Query, SessionInfo, SessionStatus, Store
from turnlog.streaming.observers import Delivery, Observer
from turnlog.sync import Blocking

DEFAULT_USER = "default"


class Sessions:
    """The sessions of a store. An `Agent` is one of these that can also run turns.

    Args:
        store: A URL or a `Store`. By default `TURNLOG_STORE`, or else SQLite in `.turnlog/`.
        observers: Told of every durable event that this object commits.
        lease_seconds: How long a writer that has died keeps others out of its session.
        busy_seconds: How long a caller waits for a session before it gets `SessionBusy`.
        store_retry_seconds: How long a failed append is retried before the run gives up.
    """

    def __init__(
        self,
        store: str | Store | None = None,
        *,
        observers: Sequence[Observer] = (),
        lease_seconds: float = 15.0,
        busy_seconds: float = 60.0,
        store_retry_seconds: float = 3.0,
    ) -> None:
        if not lease_seconds > 0:
            raise InvalidInput(f"lease_seconds must be above 0, not {lease_seconds!r}.")
        for observer in observers:
            if not hasattr(observer, "observe"):
                raise InvalidInput(
                    f"{type(observer).__name__} has no `observe` method. If it is a Middleware, "
                    "as OpenTelemetry is, pass it in middleware=."
                )
        self._deliveries = [Delivery(observer) for observer in observers]
        listeners = [delivery.put for delivery in self._deliveries]
        terms = (lease_seconds, busy_seconds, store_retry_seconds)
        self._logs = Logs(open_store(store), *terms, listeners)

    @property
    def store(self) -> Store:
        """Where the sessions live."""
        return self._logs.store

    @property
    def sync(self) -> Blocking:
        """Every verb as a blocking call, for code without asyncio: `agent.sync.history(...)`."""
        return Blocking(self)

    async def aclose(self) -> None:
        """Flush the observers and close connections. The object may be used again afterwards."""
        for delivery in self._deliveries:
            await delivery.aclose()
        await self.store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    # Reading

    async def history(
        self, session: str, *, user: str = DEFAULT_USER, child: str | None = None
    ) -> list[Message]:
        """The whole conversation; with `child`, that of the sub-agent that ran for that call."""
        return past.history(await read_known(self.store, key_of(user, session, child)))

    async def pending(self, session: str, *, user: str = DEFAULT_USER) -> list[Pending]:
        """The calls that wait for an answer, those of sub-agents included."""
        turn, now = await self.latest_turn(session, user=user), time.time()
        return [wait for wait in turn.pending if not wait.expired(now)]

    async def latest_turn(self, session: str, *, user: str = DEFAULT_USER) -> TurnInfo:
        """Where the latest turn stands. It does not wait for a turn that is running."""
        async with self._logs.reading(key_of(user, session)) as log:
            turn = log.state.turn
            ended = turn.result if turn.status != "running" else None
            result = ended.located(user, session) if ended else None
            waits = located(turn.pending, user, session)
            return TurnInfo(
                turn.number, turn.status, waits, turn.crashes, result, log.state.operator
            )

    async def state(self, session: str, *, user: str = DEFAULT_USER) -> dict[str, Any]:
        """A copy of the session's `ctx.state`."""
        async with self._logs.reading(key_of(user, session)) as log:
            return dict(Values(log.state.values))

    async def events(
        self,
        session: str,
        *,
        user: str = DEFAULT_USER,
        after: int = 0,
        limit: int | None = None,
        child: str | None = None,
    ) -> list[Durable]:
        """The durable events so far whose `seq` is above `after`, up to `limit` of them."""
        found: list[Durable] = []
        async for events in event_pages(
            self.store, key_of(user, session, child), after, min(limit or PAGE, PAGE)
        ):
            found += events or ()
            if events is None or (limit is not None and len(found) >= limit):
                break
        return found[:limit]

    async def head(self, session: str, *, user: str = DEFAULT_USER) -> int:
        """The `after` from which `events` and `follow` give only what is yet to happen."""
        key = key_of(user, session)
        return (known(key, await self.store.read(key, 0, 0)).version + 1) * SEQ_STRIDE - 1

    async def follow(
        self, session: str, *, user: str = DEFAULT_USER, after: int = 0, child: str | None = None
    ) -> AsyncGenerator[Durable, None]:
        """The durable events after `after`, then new ones as any process commits them, for ever.

        Raises `UnknownSession` if the session does not exist or is deleted, and `StoreError` if
        the store is away at the start, or later for `busy_seconds`.
        """
        key = key_of(user, session, child)
        with watching(self.store, key) as changed:
            async for events in event_pages(self.store, key, after, 100, self._logs.busy_seconds):
                if events is None:
                    await next_change(changed)
                for event in events or ():
                    yield event

    async def sessions(
        self,
        *,
        user: str | None = None,
        status: SessionStatus | None = None,
        after: SessionInfo | None = None,
        limit: int = 100,
    ) -> list[SessionInfo]:
        """A page of sessions, latest first; of all users, unless `user` is given.

        For the next page, pass the last session of this one as `after`.
        """
        if status not in (None, "running", "waiting", "idle") or limit < 1:
            raise InvalidInput(
                f"status is running, waiting or idle, and limit above 0; not {status!r}, {limit!r}."
            )
        user = None if user is None else name_of("user", user)
        return await self.store.sessions(Query(user, status, after=after, limit=limit))

    async def waiting(self, *, user: str | None = None, limit: int | None = None) -> list[Pending]:
        """All that waits for an answer, latest session first; of all users, unless one is given."""
        found: list[Pending] = []
        async for info in self._logs.scan(Query(user, "waiting")):
            with suppress(UnknownSession):
                found += await self.pending(info.session, user=info.user)
            if limit is not None and len(found) >= limit:
                break
        return found[:limit]

    # Controlling

    async def cancel(self, session: str, *, user: str = DEFAULT_USER) -> bool:
        """Cancel the turn that runs or waits, in whatever process. Returns whether there was one.

        It returns once the cancel is stored; a running turn ends a moment later.
        """
        key = key_of(user, session)
        async with self._logs.reading(key) as log:
            command = Cancel(log.log_id, log.state.turn.number)
            is_open = log.state.turn.status != "over"
        if is_open:
            await post(self._logs, key, command)
        return is_open

    async def steer(self, text: str | Message, *, session: str, user: str = DEFAULT_USER) -> None:
        """Give the model a message at its next step, in whatever process the turn runs.

        If no turn runs, the message is kept for the next one.
        """
        key = key_of(user, session)
        page = known(key, await self.store.read(key, 0, 0))
        for message in await self._screened(key, [message_of(text)]):
            await post(self._logs, key, Steer(page.log_id, message))

    async def append(
        self,
        *messages: str | Media | Message,
        session: str,
        user: str = DEFAULT_USER,
        state: Mapping[str, Any] | None = None,
        by: str | None = None,
        key: str | None = None,
    ) -> None:
        """Add messages, and update `ctx.state`, without calling the model.

        Plain text is an operator's reply, and so the assistant's; pass `Message.user(...)` for
        the user's words. If messages with this `key` were added before, nothing changes.
        """
        where, key = key_of(user, session), None if key is None else name_of("key", key)
        said = await self._screened(where, [message_of(m, "assistant", by) for m in messages])
        await self._apply(where, Append(said, dict(state or {}), key))

    async def takeover(
        self, session: str, *, user: str = DEFAULT_USER, by: str = "operator", force: bool = False
    ) -> None:
        """Give the session to a person, once no turn runs in it. The agent is then silent.

        Until `handback`, messages are stored and not answered, whoever sends them, and only this
        operator's answers to waiting calls are taken.

        Args:
            by: The operator's name.
            force: Take it even from another operator.

        Raises:
            TakenOver: Another operator has the session.
        """
        await self._apply(key_of(user, session), Assign(name_of("by", by), force))

    async def handback(self, session: str, *, user: str = DEFAULT_USER) -> None:
        """Give the session back to the agent. `run` with no input answers a user who spoke last."""
        await self._apply(key_of(user, session), Assign(None))

    # Managing

    async def fork(
        self,
        session: str,
        *,
        user: str = DEFAULT_USER,
        turn: int | None = None,
        to: str | None = None,
    ) -> str:
        """Copy a session as it was before `turn`, or as it is now. Returns the copy's name.

        A turn that is still open is cancelled in the copy, so no approval is live in both. An
        operator's takeover and "always" grants stay with the original.
        """
        key = key_of(user, session)
        entries = await read_known(self.store, key)
        if turn is not None:  # a log exists by its first entry, so keep one that says nothing
            entries = entries[: past.start_of(entries, turn)] or [Stored()]
        parts = await transfer.with_children(self.store, key, entries)
        copy = key_of(user, new_id("session") if to is None else to)
        await transfer.create(self._logs, copy, parts, fork=True)
        return copy.session

    async def rewind(self, session: str, *, turn: int, user: str = DEFAULT_USER) -> None:
        """Take the conversation back to before `turn`, to edit or regenerate it in place.

        Waiting calls are cancelled. The log keeps everything, `ctx.state` stays as it is, and the
        model is told which tools have already run, since their effects cannot be taken back.
        """
        await self._apply(key_of(user, session), Rewind(turn))

    async def delete(self, session: str, *, user: str = DEFAULT_USER) -> None:
        """Remove a session with its inbox, snapshots and sub-agents, once no turn runs in it."""
        key = key_of(user, session)
        async with self._holding(key, self._logs.busy_seconds) as page:
            known(key, page)
            await self._remove(key)

    async def prune(self, older_than: float, *, user: str | None = None) -> int:
        """Delete the idle sessions not written for `older_than` seconds. Returns how many."""
        if not (isinstance(older_than, int | float) and older_than >= 0):
            raise InvalidInput(f"older_than is a number of seconds, not {older_than!r}.")
        cutoff, count = time.time() - older_than, 0
        async for info in self._logs.scan(Query(user, "idle", updated_before=cutoff)):
            key = Key(info.user, info.session)
            with suppress(SessionBusy):
                async with self._holding(key, 0) as page:  # it may have been written since
                    last = (await self.store.read(key, max(page.version - 1, 0), 1)).entries
                    if last and decode(last[0]).at < cutoff:
                        await self._remove(key)
                        count += 1
        return count

    async def export(self, session: str, *, user: str = DEFAULT_USER) -> bytes:
        """The session as JSON Lines, once no turn runs in it. `restore` reads it into any store."""
        key = key_of(user, session)
        async with writing(self._logs, key):
            parts = await transfer.with_children(self.store, key, await read_known(self.store, key))
        return b"".join(transfer.to_lines(key, parts))

    async def restore(
        self, export: bytes, *, session: str | None = None, user: str | None = None
    ) -> str:
        """Make a session from an export, under its own names unless others are given."""
        if not isinstance(export, bytes | bytearray):
            raise InvalidInput(f"restore takes an export's bytes, not a {type(export).__name__}.")
        header, parts = transfer.from_lines(export.split(b"\n"))
        key = key_of(
            header.user if user is None else user, header.session if session is None else session
        )
        await transfer.create(self._logs, key, parts)
        return key.session

    async def create(self, entries: Iterable[Entry], *, session: str, user: str) -> None:
        """Make a session from entries, whole or not at all. It never overwrites one."""
        await transfer.create(self._logs, key_of(user, session), {"": list(entries)})

    async def _apply(self, key: Key, command: Command) -> None:
        async with writing(self._logs, key) as writer:
            await writer.apply(command)

    async def _screened(self, key: Key, messages: list[Message]) -> list[Message]:
        """Messages from outside, as the guards leave them. Only an `Agent` has any."""
        return messages

    async def _remove(self, key: Key) -> None:
        await self.store.delete(key)
        self._logs.cache.take(key)

    @asynccontextmanager
    async def _holding(self, key: Key, patience: float) -> AsyncIterator[Page]:
        lease = Lease(self.store, key, self._logs.lease_seconds)
        try:
            yield await lease.acquire(patience)
        finally:
            await lease.release()
