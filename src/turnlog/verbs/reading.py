"""Reading sessions, without their leases."""

import logging
from collections.abc import AsyncGenerator
from typing import Any, Unpack

from turnlog.errors import UnknownSession, UnreadableLog
from turnlog.log.cache import PAGE
from turnlog.log.follow import event_pages
from turnlog.log.lease import next_change, watching
from turnlog.log.logs import known, read_known
from turnlog.log.requests import LoggedRequest, rebuild
from turnlog.log.static import named_in
from turnlog.log.titles import with_titles
from turnlog.runtime.inputs import key_of
from turnlog.runtime.values import Values
from turnlog.session import history as past
from turnlog.session.answers import Pending
from turnlog.session.events import SEQ_STRIDE, Durable
from turnlog.session.messages import Message
from turnlog.session.result import TurnInfo, located
from turnlog.stores.protocol import Query, SessionInfo
from turnlog.verbs.connected import DEFAULT_USER, Connected
from turnlog.verbs.filters import Filters, query_of

logger = logging.getLogger("turnlog")


class Reading(Connected):
    """The verbs that change nothing."""

    async def history(
        self, session: str, *, user: str = DEFAULT_USER, child: str | None = None
    ) -> list[Message]:
        """The whole conversation; with `child`, that of the sub-agent that ran for that call."""
        return past.history(await read_known(self.store, key_of(user, session, child)))

    async def requests(
        self,
        session: str,
        *,
        user: str = DEFAULT_USER,
        turn: int | None = None,
        child: str | None = None,
    ) -> list[LoggedRequest]:
        """What the model saw: each request in order, rebuilt from the log.

        Turns that were imported, or that turnlog 0.1 ran, have none.

        Args:
            turn: Only the requests of this turn.
            child: Those of the sub-agent that ran for this call.
        """
        entries = await read_known(self.store, key_of(user, session, child))
        return list(rebuild(entries, await named_in(self.store, entries), turn))

    async def pending(self, session: str, *, user: str = DEFAULT_USER) -> list[Pending]:
        """The calls that wait for an answer, those of sub-agents and in the background too."""
        async with self._logs.reading(key_of(user, session)) as log:
            waits, now = located(log.state.pending, user, session), log.now()
        return [wait for wait in waits if not wait.expired(now)]

    async def now(self) -> float:
        """The time on the store's clock, in Unix seconds. Deadlines are set and checked by it."""
        return await self._logs.now()

    async def latest_turn(self, session: str, *, user: str = DEFAULT_USER) -> TurnInfo:
        """Where the latest turn stands. It does not wait for a turn that is running."""
        async with self._logs.reading(key_of(user, session)) as log:
            turn = log.state.turn
            ended = turn.result if turn.status != "running" else None
            result = ended.located(user, session) if ended else None
            waits = located(turn.pending, user, session)
            state = log.state
            return TurnInfo(
                turn.number, turn.status, waits, turn.crashes, result, state.operator,
                {id: call.request.name for id, call in state.background.items()},
                located(state.background_pending, user, session), state.due,
            )  # fmt: skip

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

    async def sessions(self, **filters: Unpack[Filters]) -> list[SessionInfo]:
        """A page of the sessions that pass the `Filters`, latest first.

        For the next page, pass the last session of this one as `after`.
        """
        return await with_titles(self._logs, await self._logs.find(query_of(filters)))

    async def waiting(self, *, user: str | None = None, limit: int | None = None) -> list[Pending]:
        """All that waits for an answer, latest session first; of all users, unless one is given.

        A session whose log cannot be read is left out, with a warning in the `turnlog` logger.
        """
        found: list[Pending] = []
        async for info in self._logs.scan(Query(user, "waiting")):
            try:
                found += await self.pending(info.session, user=info.user)
            except UnknownSession:
                continue
            except UnreadableLog as error:
                logger.warning("The waits of one session of %r are left out. %s", info.user, error)
            if limit is not None and len(found) >= limit:
                break
        return found[:limit]
