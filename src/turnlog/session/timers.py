"""Timers: what sets, drops and fires one. Each of those is an entry, and so an event."""

import time
from collections.abc import Iterable, Iterator

from turnlog.session import entries as e
from turnlog.session.messages import Message, Text, new_id
from turnlog.session.state import State


def fired(state: State, now: float) -> Iterator[e.Entry]:
    """Fire the timers whose time has come."""
    for timer in sorted(state.timers.values(), key=lambda timer: timer.due):
        if timer.due <= now:
            yield e.Unscheduled(timer.key, fired=True)
            yield e.Said(Message("system", (Text(timer.text),), new_id("msg")), wakes=True)


def heard(state: State, messages: Iterable[e.Said | e.Queued]) -> Iterator[e.Entry]:
    """The messages, each with the timers that it drops. Apply each entry before taking the next."""
    for entry in messages:
        drops = state.timers and is_a_reply(state, entry)
        yield entry
        if drops:
            yield from [e.Unscheduled(t.key) for t in state.timers.values() if t.unless_reply]


def is_a_reply(state: State, entry: e.Said | e.Queued) -> bool:
    """Whether the user writes now. A message that was queued counted when it came."""
    message = entry.message
    return message.role == "user" and all(q.message.id != message.id for q in state.backlog)


def planned_by(state: State, call_id: str) -> list[e.TimerChange]:
    """What a call had done to timers before it was cut off, which counts if the call happened."""
    plans = (plan for plan in state.planned.values() if plan.call == call_id)
    return [plan.change.replace(at=time.time()) for plan in plans]
