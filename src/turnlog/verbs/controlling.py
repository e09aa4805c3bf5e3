"""Reaching into a conversation from outside its turns."""

from collections.abc import Collection, Mapping
from typing import Any

from turnlog.errors import InvalidInput, UnknownSession
from turnlog.log.lease import cancel_opening, is_held_here
from turnlog.log.logs import known, unknown
from turnlog.runtime.inputs import key_of, labels_of, message_of, name_of
from turnlog.runtime.writer import deliver, hand_in, post, writing
from turnlog.session.commands import Append, Assign, Cancel, Steer
from turnlog.session.messages import Media, Message
from turnlog.verbs.connected import DEFAULT_USER, Connected


class Controlling(Connected):
    """The verbs by which an application or an operator steps in."""

    async def cancel(
        self, session: str, *, user: str = DEFAULT_USER, background: bool | Collection[str] = False
    ) -> bool:
        """Cancel the turn that runs or waits, in whatever process.

        It returns once the cancel is stored; a running turn ends a moment later. A run
        whose input is still with the guards stores it, and ends before its first step.

        Args:
            session: The session's name.
            user: Whose session it is.
            background: `True` to cancel the background calls too. The ids of some of them cancel
                those alone, and leave the turn.

        Returns:
            Whether there was anything to cancel.

        Raises:
            UnknownSession: There is no such session. Within a scope, that includes one whose
                first input is still with another process's guards. Its run is cancelled all the
                same, if it is of this scope.
        """
        key = key_of(user, session)
        logs, is_some = self._logs, not isinstance(background, bool)
        is_opening = not is_some and cancel_opening(logs.store, key, logs.scope)
        try:
            async with logs.reading(key) as log:
                state = log.state
                named = [background] if isinstance(background, str) else background
                ids = [id for id in state.background if named is True or (named and id in named)]
                status, number, log_id = state.turn.status, state.turn.number, log.log_id
        except UnknownSession:
            if is_opening:
                return True
            if is_some or is_held_here(logs.store, key) or await deliver(logs, key):
                raise
            await post(logs, key, Cancel("", 1, scope=logs.scope))  # another process begins it
            if logs.scope:  # it may be another tenant's, and the answer must not tell of that
                raise
            return True
        if not (is_some or status == "running" or is_held_here(logs.store, key)):
            # A writer in another process may be about to begin the next turn.
            is_opening |= bool(await hand_in(logs, key, Cancel(log_id, number + 1)))
        is_open = status != "over" and not is_some
        if is_open or ids:
            await post(logs, key, Cancel(log_id, number if is_open else -1, tuple(ids)))
        return bool(is_opening or is_open or ids)

    async def steer(self, text: str | Message, *, session: str, user: str = DEFAULT_USER) -> None:
        """Give the model a message at its next step, in whatever process the turn runs.

        If no turn runs, the message is kept for the next one.

        Args:
            text: The message, which counts as the user's.
            session: The session's name.
            user: Whose session it is.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: A guard blocked the message.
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

        Args:
            *messages: Plain text is an operator's reply, which the model reads as its own. For the
                user's words, pass `Message.user(...)`.
            session: The session's name. It is made if it does not exist.
            user: Whose session it is.
            state: Values to set in `ctx.state`.
            by: The operator who wrote the reply, for the record.
            key: Makes it safe to send twice: with a key that was used before, nothing changes.

        Raises:
            InvalidInput: A guard blocked a message, or a value cannot be stored.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        where, key = key_of(user, session), None if key is None else name_of("key", key)
        said = await self._screened(where, [message_of(m, "assistant", by) for m in messages])
        await self._apply(where, Append(said, dict(state or {}), key))

    async def label(
        self, labels: Mapping[str, str | int], *, session: str, user: str = DEFAULT_USER
    ) -> None:
        """Add labels to a session, or change them, once no turn runs in it.

        Args:
            labels: The names and values.
            session: The session's name.
            user: Whose session it is.

        Raises:
            InvalidInput: It would change a label that came from a scope, or is part of this one.
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        key, values, scope = key_of(user, session), labels_of(labels), self._logs.scope
        if scope and not scope.admits(scope.labels | values):
            raise InvalidInput("These labels would put the session outside this scope.")
        async with writing(self._logs, key) as writer:
            if not writer.state.version:
                raise unknown(key)
            writer.journal.label(values)
            writer.journal.stage_labels()

    async def takeover(
        self, session: str, *, user: str = DEFAULT_USER, by: str = "operator", force: bool = False
    ) -> None:
        """Give the session to a person, once no turn runs in it. The agent is then silent.

        Until `handback`, messages are stored and not answered, whoever sends them, and only this
        operator's answers to waiting calls are taken.

        Args:
            session: The session's name.
            user: Whose session it is.
            by: The operator's name.
            force: Take it even from another operator.

        Raises:
            TakenOver: Another operator has the session.
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.

        Examples:
            ```python
            agent = Agent(ScriptedModel("One moment."))
            await agent.run("I want a person", session="s1")
            await agent.takeover("s1", by="ana")
            await agent.append("This is Ana. How can I help?", session="s1", by="ana")
            await agent.handback("s1")
            ```
        """
        await self._apply(key_of(user, session), Assign(name_of("by", by), force))

    async def handback(self, session: str, *, user: str = DEFAULT_USER) -> None:
        """Give the session back to the agent.

        `run` with no input then answers a user who spoke last. Notices, timers and background
        results that came meanwhile are answered by that run, or by the next sweep. So are the
        results of calls that were waiting, unless the operator has replied.

        Args:
            session: The session's name.
            user: Whose session it is.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        await self._apply(key_of(user, session), Assign(None))
