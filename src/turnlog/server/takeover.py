"""While an operator has a session, its user's messages are stored and no model is called."""

from contextlib import suppress
from typing import Any

from turnlog import Context, Key, Sessions, UnknownSession
from turnlog.server.refusals import Refusal

_OPERATOR = "turnlog.operator"  # in the session's state


class TakenOver(Refusal):
    """A run was refused, with nothing stored, because an operator has the session."""

    def __init__(self) -> None:
        super().__init__(409, "taken_over", "An operator has this session. Hand it back first.")


def refuse_if_taken(ctx: Context[Any]) -> None:
    """Raise `TakenOver` if an operator has the run's session."""
    if ctx.state.get(_OPERATOR) is not None:
        raise TakenOver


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
