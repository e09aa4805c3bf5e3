"""While an operator has a session, its user's messages are stored and no model is called."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from turnlog import Context, Key, Sessions, Tool, Toolset, UnknownSession
from turnlog.server.refusals import Refusal

_OPERATOR = "turnlog.operator"  # in the session's state


class TakenOver(Refusal):
    """A run was refused, with nothing stored, because an operator has the session."""

    def __init__(self) -> None:
        super().__init__(409, "taken_over", "An operator has this session. Hand it back first.")


class Barrier(Toolset):
    """Refuses a run on a session that is taken over.

    A toolset is asked once the lease is held and before any input is stored, so a message that
    was already waiting for the lease cannot slip past an operator who got it first.
    """

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        if ctx.state.get(_OPERATOR) is not None:
            raise TakenOver
        return ()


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
