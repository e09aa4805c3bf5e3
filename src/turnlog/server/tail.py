"""Reading a log from its end, so that a request costs what it needs and not the whole session."""

from collections.abc import AsyncIterator
from itertools import dropwhile

from turnlog import Key, Sessions
from turnlog import events as ev

_FIRST_LOOK = 12  # entries, which is enough for a turn with a call in it


async def tails(sessions: Sessions, key: Key, head: int) -> AsyncIterator[list[ev.Durable]]:
    """Ever longer ends of a log's events up to `head`. Each begins a turn; the last is all of them.

    It is a turn that nothing earlier reaches into, so that every item in the tail is whole.
    Each reaches four times as far back as the one before, so using them all is still linear.
    """
    events: list[ev.Durable] = []
    end, size = head, _FIRST_LOOK
    while (start := end - size * ev.SEQ_STRIDE) >= ev.SEQ_STRIDE:
        events[:0] = await _between(sessions, key, start, end)
        if tail := list(dropwhile(lambda e: e.type != "turn_started" or e.overlaps, events)):
            yield tail
        end, size = start, size * 4
    yield await _between(sessions, key, 0, end) + events


async def _between(sessions: Sessions, key: Key, start: int, end: int) -> list[ev.Durable]:
    found: list[ev.Durable] = []
    while start < end:
        limit = (end - start) // ev.SEQ_STRIDE + 1
        page = await sessions.events(
            key.session, user=key.user, after=start, limit=limit, child=key.part or None
        )
        found += [event for event in page if event.seq <= end]
        start = page[-1].seq if len(page) == limit else end
    return found
