"""Which waits a caller can answer now, and what their new message does to those."""

from collections.abc import Iterable, Sequence

from turnlog import Answer, Deny, Pending, Sessions
from turnlog.server.policy import View
from turnlog.session.answers import MOVED_ON


async def time_for(sessions: Sessions, waits: Sequence[Pending]) -> float:
    """The store's time, if any of these waits has a deadline to hold against it."""
    return await sessions.now() if any(wait.expires_at for wait in waits) else 0


async def live_waits(sessions: Sessions, waits: Sequence[Pending]) -> list[Pending]:
    """Those that have not expired, by the store's clock."""
    now = await time_for(sessions, waits)
    return [wait for wait in waits if not wait.expired(now)]


async def own_waits(sessions: Sessions, view: View, waits: Sequence[Pending]) -> list[Pending]:
    """Those that the caller could answer now."""
    return await live_waits(sessions, [wait for wait in waits if view.is_answerable(wait)])


def passed_over(waits: Iterable[Pending], answers: Iterable[Answer]) -> list[Answer]:
    """A denial for each of these waits that has no answer."""
    answered = {answer.id for answer in answers}
    return [Deny(wait.id, MOVED_ON) for wait in waits if wait.id not in answered]
