"""Reading a log from its end, so that a request costs what it needs and not the whole session."""

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import dropwhile, pairwise

from turnlog import Key, Sessions
from turnlog import events as ev
from turnlog.log.logs import known
from turnlog.session import entries as e
from turnlog.stores.pages import read_range

_FIRST_LOOK = 12  # entries, which is enough for a turn with a call in it
_ENDED = b'{"type":"ended"'  # to know one without decoding it
_OF_CALLS = e.Answered | e.Woken | e.Started | e.Stepped | e.Settled | e.Stored | e.Spent


async def tails(sessions: Sessions, key: Key, head: int) -> AsyncIterator[list[ev.Durable]]:
    """Ever longer ends of a log's events up to `head`. Each begins a turn; the last is all of them.

    It is a turn that nothing earlier reaches into, so that every item in the tail is whole.
    Each reaches four times as far back as the one before, so using them all is still linear.
    """
    events: list[ev.Durable] = []
    end, size = head, _FIRST_LOOK
    while (start := end - size * ev.SEQ_STRIDE) >= ev.SEQ_STRIDE:
        events[:0] = await _between(sessions, key, start, end)
        if tail := list(dropwhile(lambda x: x.type != "turn_started" or x.overlaps, events)):
            yield tail
        end, size = start, size * 4
    yield await _between(sessions, key, 0, end) + events


async def began_at(sessions: Sessions, key: Key, earliest: ev.DurableEvent | None = None) -> float:
    """When a session began, which tells it from a deleted namesake. An event may save a read."""
    if earliest and earliest.seq == ev.SEQ_STRIDE:
        return earliest.at
    async with sessions._logs.reading(key) as log:
        return log.state.created_at


async def _between(sessions: Sessions, key: Key, start: int, end: int) -> list[ev.Durable]:
    after = max(start // ev.SEQ_STRIDE - 1, 0)
    page = known(key, await read_range(sessions.store, key, after, end // ev.SEQ_STRIDE - after))
    return [
        event
        for position, entry in _news(page.entries, after)
        for event in ev.events_of(entry, position, key.user, key.session)
        if start < event.seq <= end
    ]


def _news(stored: Sequence[bytes], after: int) -> Iterator[tuple[int, e.Entry]]:
    """The entries by position, less the suspensions between two answers that begin no new wait.

    Each lists all that still waits, so they are most of a turn whose waits are answered one by one.
    """
    only_answered = False
    for position, (data, following) in enumerate(pairwise([*stored, b""]), after + 1):
        is_between = only_answered and data.startswith(_ENDED) and following
        if is_between and _is_for_answers(e.decode(following)):
            continue
        entry = e.decode(data)
        is_of_own_call = isinstance(entry, _OF_CALLS) and not getattr(entry, "child", False)
        only_answered = _is_for_answers(entry) or (only_answered and is_of_own_call)
        yield position, entry


def _is_for_answers(entry: e.Entry) -> bool:
    return isinstance(entry, e.Resumed) and entry.cause == "answer"
