"""Reading sessions, without their leases."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Unpack

from turnlog.log.cache import PAGE
from turnlog.log.follow import event_pages, follow
from turnlog.log.logs import known, read_known
from turnlog.log.requests import rebuild
from turnlog.log.static import named_in
from turnlog.log.titles import with_titles
from turnlog.models.logged import LoggedRequest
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


class Reading(Connected):
    """The verbs that change nothing."""

    async def history(
        self, session: str, *, user: str = DEFAULT_USER, child: str | None = None
    ) -> list[Message]:
        """Read the whole conversation.

        Args:
            session: The session's name.
            user: Whose session it is.
            child: The id of a sub-agent's call, to read that sub-agent's log instead.

        Returns:
            The messages in order, including those that a summary has replaced for the model.

        Raises:
            UnknownSession: There is no such session.

        Examples:
            ```python
            agent = Agent(ScriptedModel("Hello!"))
            await agent.run("Hi", session="s1")
            assert [message.text for message in await agent.history("s1")] == ["Hi", "Hello!"]
            ```
        """
        return past.history(await read_known(self.store, key_of(user, session, child)))

    async def requests(
        self,
        session: str,
        *,
        user: str = DEFAULT_USER,
        turn: int | None = None,
        child: str | None = None,
    ) -> list[LoggedRequest]:
        """Read what the model saw, rebuilt from the log.

        Args:
            session: The session's name.
            user: Whose session it is.
            turn: Only the requests of this turn.
            child: Those of the sub-agent that ran for this call.

        Returns:
            Each request in order. Turns that were imported, or that turnlog 0.1 ran, have none.

        Raises:
            UnknownSession: There is no such session.
        """
        entries = await read_known(self.store, key_of(user, session, child))
        return list(rebuild(entries, await named_in(self.store, entries), turn))

    async def pending(self, session: str, *, user: str = DEFAULT_USER) -> list[Pending]:
        """List a session's calls that wait for an answer.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The waits that have not expired, including those of sub-agents and background calls.

        Raises:
            UnknownSession: There is no such session.
        """
        async with self._logs.reading(key_of(user, session)) as log:
            waits, now = located(log.state.pending, user, session), log.now()
        return [wait for wait in waits if not wait.expired(now)]

    async def now(self) -> float:
        """Read the store's clock, by which deadlines are set and checked.

        Returns:
            The time in Unix seconds.
        """
        return await self._logs.now()

    async def latest_turn(self, session: str, *, user: str = DEFAULT_USER) -> TurnInfo:
        """Say where the latest turn stands. It does not wait for a turn that is running.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The turn's number, status, waits and result, and the operator who has the session.

        Raises:
            UnknownSession: There is no such session.
        """
        async with self._logs.reading(key_of(user, session)) as log:
            turn = log.state.turn
            ended = turn.result if turn.status != "running" else None
            result = ended.located(user, session) if ended else None
            waits = located(turn.pending, user, session)
            state = log.state
            return TurnInfo(
                turn.number, turn.status, waits, turn.crashes, result, state.operator,
                {id: call.request.name for id, call in state.background.items()},
                located(state.background_pending, user, session), state.due, state.deadline,
                state.owes_turn, turn.unattended, state.guarded,
                state.woken and state.operator is not None,
            )  # fmt: skip

    async def state(self, session: str, *, user: str = DEFAULT_USER) -> dict[str, Any]:
        """Read the session's `ctx.state`.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            A copy of it.

        Raises:
            UnknownSession: There is no such session.
        """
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
        """Read the session's durable events so far.

        Args:
            session: The session's name.
            user: Whose session it is.
            after: Only those whose `seq` is above this.
            limit: The most events to give. By default all.
            child: The id of a sub-agent's call, to read that sub-agent's log instead.

        Returns:
            The events in order.

        Raises:
            UnknownSession: There is no such session.
        """
        found: list[Durable] = []
        async for events in event_pages(
            self.store, key_of(user, session, child), after, min(limit or PAGE, PAGE)
        ):
            found += events or ()
            if events is None or (limit is not None and len(found) >= limit):
                break
        return found[:limit]

    async def head(self, session: str, *, user: str = DEFAULT_USER) -> int:
        """Find the end of the session's events.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The `after` from which `events` and `follow` give only what is yet to happen.

        Raises:
            UnknownSession: There is no such session.
        """
        key = key_of(user, session)
        return (known(key, await self.store.read(key, 0, 0)).version + 1) * SEQ_STRIDE - 1

    async def follow(
        self, session: str, *, user: str = DEFAULT_USER, after: int = 0, child: str | None = None
    ) -> AsyncGenerator[Durable, None]:
        """Read the session's durable events, and then new ones as any process commits them.

        Args:
            session: The session's name.
            user: Whose session it is.
            after: Begin with the first event whose `seq` is above this.
            child: The id of a sub-agent's call, to read that sub-agent's log instead.

        Yields:
            Each event once and in order, until you close the iterator.

        Raises:
            UnknownSession: The session does not exist, or is deleted meanwhile.
            StoreError: The store is down at the start, or later for `busy_seconds`.
        """
        key = key_of(user, session, child)
        async with aclosing(follow(self.store, key, after, self._logs.busy_seconds)) as events:
            async for event in events:
                yield event

    async def sessions(self, **filters: Unpack[Filters]) -> list[SessionInfo]:
        """List sessions, latest first.

        Args:
            **filters: `user`, `labels` and the other keywords that `Filters` describes.

        Returns:
            One page. For the next, pass its last session as `after`.

        Raises:
            InvalidInput: A filter cannot be used.

        Examples:
            ```python
            agent = Agent(ScriptedModel("Hello!"))
            await agent.run("Hi", session="s1", labels={"tenant": "acme"})
            [info] = await agent.sessions(labels={"tenant": "acme"})
            ```
        """
        return await with_titles(self._logs, await self._logs.find(query_of(filters)))

    async def waiting(self, *, user: str | None = None, limit: int | None = None) -> list[Pending]:
        """List the calls that wait for an answer, across sessions.

        A session whose log cannot be read is left out, with a warning in the `turnlog` logger.

        Args:
            user: Only this user's. By default everyone's.
            limit: The most waits to give. By default all.

        Returns:
            The waits, latest session first.
        """
        return await self._logs.gather(
            Query(user, "waiting"), lambda key: self.pending(key.session, user=key.user), limit
        )
