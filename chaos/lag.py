"""What a replica lacks of its primary's writes."""

import asyncio
from contextlib import aclosing

from chaos.ledger import Lagged, Ledger, Wrong
from chaos.stores import connect
from turnlog.session.entries import Started, decode
from turnlog.stores import Key, Query, Store
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import INBOX

RECENT_SESSIONS = 100  # many more than are in use at one time


async def note_lag(primary_url: str, replica_url: str, ledger: Ledger) -> None:
    """Compare the recent logs of two servers, to which nobody is writing."""
    async with (
        aclosing(connect(primary_url, timeout=60)) as primary,
        aclosing(connect(replica_url, timeout=60)) as replica,
    ):

        async def compare(key: Key) -> None:
            written, kept = await _entries(primary, key), await _entries(replica, key)
            if written[: len(kept)] != kept:
                ledger.note(Wrong("replica differs", repr(key)))
            if lost := written[len(kept) :]:
                ledger.note(Lagged(key.session, key.part, [data.decode() for data in lost]))
            if not key.part:
                children = {
                    e.id for e in map(decode, written) if isinstance(e, Started) and e.child
                }
                for part in INBOX, *children:
                    await compare(key.sibling(part))

        recent = await primary.sessions(Query(limit=RECENT_SESSIONS))
        await asyncio.gather(*(compare(Key(info.user, info.session)) for info in recent))


async def _entries(store: Store, key: Key) -> list[bytes]:
    return list((await read_range(store, key, 0, 10**6)).entries)
