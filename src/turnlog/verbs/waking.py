"""Waking a session's agent from outside: now with a notice, or later with a timer."""

from datetime import timedelta
from typing import Any

from turnlog.log.clock import clock_of
from turnlog.log.logs import known
from turnlog.runtime.inputs import key_of, name_of, notice_of, timer_of
from turnlog.runtime.writer import send
from turnlog.session.commands import Queue, SetTimer
from turnlog.session.entries import Unscheduled
from turnlog.session.result import Result, Timer
from turnlog.verbs.connected import DEFAULT_USER, Connected


class Waking(Connected):
    """The verbs that give the agent something to answer that no user wrote."""

    async def notify(
        self, text: str, *, session: str, user: str = DEFAULT_USER, key: str | None = None
    ) -> Result[Any] | None:
        """Store the application's own words for the agent, which answers at a worker's next sweep.

        Args:
            text: What the agent is told. The user does not see it.
            session: The session's name.
            user: Whose session it is.
            key: Makes it safe to send twice.

        Returns:
            `None`, since `Sessions` runs no turn. `Agent.notify` gives the turn's result.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: The session's writer lives, and has not taken it for `busy_seconds`.
        """
        where, key = key_of(user, session), None if key is None else name_of("key", key)
        page = known(where, await self.store.read(where, 0, 0))
        notices = await self._screened(where, [notice_of(text)])
        await send(self._logs, where, Queue(page.log_id, notices, key))
        return None

    async def schedule(
        self,
        text: str,
        *,
        after: float | timedelta,
        session: str,
        user: str = DEFAULT_USER,
        key: str | None = None,
        unless_reply: bool = False,
    ) -> str:
        """Set a timer. It fires once, as a `notify`, from any worker's `recover`.

        Args:
            text: What the agent is told then. The user does not see it.
            after: Seconds from now.
            session: The session's name.
            user: Whose session it is.
            key: Names the timer. One with the same key is replaced.
            unless_reply: Drop it when the user next writes.

        Returns:
            The timer's key.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: The session's writer lives, and has not taken it for `busy_seconds`.
            InvalidInput: A guard blocked the text.

        Examples:
            ```python
            agent = Agent(ScriptedModel("It is on its way."))
            await agent.run("Send it", session="s1")
            await agent.schedule("Ask whether it came.", after=3 * 86400, session="s1")
            ```
        """
        where = key_of(user, session)
        page = known(where, await self.store.read(where, 0, 0))
        now = clock_of(page)()
        [notice] = await self._screened(where, [notice_of(text)])
        timer = timer_of(notice, after, key, unless_reply, now)
        await send(self._logs, where, SetTimer(page.log_id, timer))
        return timer.key

    async def unschedule(self, key: str, *, session: str, user: str = DEFAULT_USER) -> bool:
        """Drop a timer.

        Args:
            key: The timer's key.
            session: The session's name.
            user: Whose session it is.

        Returns:
            Whether there was such a timer.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: The session's writer lives, and has not taken it for `busy_seconds`.
        """
        where, dropped = key_of(user, session), Unscheduled(name_of("key", key))
        async with self._logs.reading(where) as log:
            command, was_set = SetTimer(log.log_id, dropped), key in log.state.timers
        await send(self._logs, where, command)
        return was_set

    async def timers(self, session: str, *, user: str = DEFAULT_USER) -> list[Timer]:
        """List the timers that are set in a session.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The timers, earliest first.

        Raises:
            UnknownSession: There is no such session.
        """
        async with self._logs.reading(key_of(user, session)) as log:
            found = [Timer(t.key, t.text, t.due, t.unless_reply) for t in log.state.timers.values()]
        return sorted(found, key=lambda timer: timer.due)
