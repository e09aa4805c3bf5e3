"""Which waits a caller can answer now, and what their new message does to those."""

from collections.abc import Iterable, Sequence

from turnlog import Answer, Deny, Pending, Sessions
from turnlog import events as ev
from turnlog.server.policy import View
from turnlog.server.thread import Thread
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


def ran_last(log: Thread, user: str) -> bool:
    """Whether the latest run was this user's own, and has ended by showing them the turn's waits.

    A message may end only a wait that its sender was shown. This stands for that where a request
    does not tell: a wait that follows a supervisor's answer, or a timer, has reached nobody.
    """
    run: list[ev.Durable] = []
    for event in log.events:
        if isinstance(event, ev.TurnStarted | ev.TurnResumed):
            run.clear()
        run.append(event)
    ends = [place for place, event in enumerate(run) if isinstance(event, ev.Suspended)]
    return bool(ends) and any(_is_input_of(user, event) for event in run[: ends[-1]])


def _is_input_of(user: str, event: ev.Durable) -> bool:
    match event:
        case ev.MessageEvent():
            return event.message.role == "user"
        case ev.AnswerEvent():
            return event.answer.by == user
    return isinstance(event, ev.TurnResumed) and event.cause == "retry"


def passed_over(waits: Iterable[Pending], answers: Iterable[Answer]) -> list[Answer]:
    """A denial for each of these waits that has no answer."""
    answered = {answer.id for answer in answers}
    return [Deny(wait.id, MOVED_ON) for wait in waits if wait.id not in answered]
