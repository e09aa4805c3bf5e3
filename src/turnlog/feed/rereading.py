"""Reading events again after they have waited, so that nothing is sent that was erased since."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from turnlog.session import events as ev
from turnlog.session.entries import decode
from turnlog.stores.changes import read_many
from turnlog.stores.protocol import Key, Store


async def reread(store: Store, events: Sequence[ev.FeedEvent]) -> list[ev.FeedEvent]:
    """The same events as the store holds them now: redacted, or left out if they are deleted."""
    positions = defaultdict[Key, list[int]](list)
    for event in events:
        if not isinstance(event, ev.Deleted):
            positions[_log_of(event)].append(event.seq // ev.SEQ_STRIDE)
    spans = {key: range(min(some), max(some) + 1) for key, some in positions.items()}
    stored, found = await _events_in(store, spans), list[ev.FeedEvent]()
    for event in events:
        if isinstance(event, ev.Deleted):
            found.append(event)
        elif now := stored.get((_log_of(event), event.seq, event.at)):
            found.append(ev.in_place_of(event, now))
    return found


def _log_of(event: ev.Durable | ev.SubagentEvent) -> Key:
    if not isinstance(event, ev.SubagentEvent):
        return Key(event.user, event.session)
    while isinstance(event.event, ev.SubagentEvent):
        event = event.event
    return Key(event.user, event.session, event.id)


async def _events_in(
    store: Store, spans: Mapping[Key, range]
) -> dict[tuple[Key, int, float], ev.Durable]:
    """By log, `seq` and time. A redaction keeps all three, and a new log has other times."""
    found, unread = {}, dict(spans)
    while unread:
        size = max(map(len, unread.values()))  # so that none is read past its span
        starts = [(key, span.start - 1) for key, span in unread.items() if len(span) == size]
        for (key, _), page in zip(starts, await read_many(store, starts, size), strict=True):
            span = unread.pop(key)
            for position, data in zip(span, page.entries, strict=False):
                for event in ev.events_of(decode(data), position, key.user, key.session):
                    found[key, event.seq, event.at] = event
            if 0 < len(page.entries) < size:
                unread[key] = span[len(page.entries) :]
    return found
