"""While an operator has a session, its user's messages are stored and no model is called."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from turnlog import Answer, Context, Key, Media, Message, Sessions, UnknownSession
from turnlog.server.errors import HTTPError

_OPERATOR = "turnlog.operator"  # in the session's state


class TakenOver(HTTPError):
    """A run was refused, with nothing stored, because an operator has the session.

    Attributes:
        inputs: The run's inputs, as `on_agent` left them.
    """

    def __init__(self, inputs: Sequence[str | Message | Answer] = ()) -> None:
        super().__init__(409, "taken_over", "An operator has this session. Hand it back first.")
        self.inputs = inputs


def refuse_if_taken(ctx: Context[Any]) -> None:
    """Raise `TakenOver` if an operator has the run's session."""
    if ctx.state.get(_OPERATOR) is not None:
        raise TakenOver(ctx.inputs)


async def keep(sessions: Sessions, key: Key, refusal: TakenOver, once: str | None) -> None:
    """Store the messages of a refused run, for the operator to read. Answers stay refused."""
    given = [Message.user(i) if isinstance(i, str | Media) else i for i in refusal.inputs]
    messages = [each for each in given if isinstance(each, Message)]
    if len(messages) < len(given):
        raise refusal
    await sessions.append(*messages, session=key.session, user=key.user, key=once)


async def operator_of(sessions: Sessions, key: Key) -> str | None:
    """The operator who has the session, if one has."""
    with suppress(UnknownSession):
        operator: str | None = (await sessions.state(key.session, user=key.user)).get(_OPERATOR)
        return operator
    return None


async def hand_to(sessions: Sessions, key: Key, operator: str | None) -> None:
    """Give the session to an operator, or back to the agent, once no turn runs in it."""
    await sessions.head(key.session, user=key.user)  # an append would make an unknown one
    await sessions.append(session=key.session, user=key.user, state={_OPERATOR: operator})
