"""The list of a user's copies that are being made, by which what a crash leaves of one is found.

A copy's sub-agents are stored before its own log, and until then no list of sessions has it.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from turnlog.errors import Conflict, SessionBusy, StoreError
from turnlog.log.lease import Lease
from turnlog.log.logs import Logs, read_stored
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Batch, Key

_LIST = "unfinished_copies"

_decode = msgspec.json.Decoder(tuple[str, list[str]]).decode


async def note(logs: Logs, key: Key, parts: Sequence[str]) -> None:
    """Say that these logs are about to be written, under the lease of a session that has none."""
    store, entry = logs.unscoped.store, msgspec.json.encode((key.session, parts))
    while True:
        page = await store.read(listed := Key.of_user(key.user, _LIST), 0, 0)
        with suppress(Conflict):
            await store.append(listed, Batch(page.log_id or new_id("log"), page.version, [entry]))
            return


async def clear(logs: Logs, user: str, patience: float) -> None:
    """Delete the logs of the copies that never became sessions. No scope has a use for them.

    Raises:
        SessionBusy: One was still being made after `patience` seconds.
    """
    store, listed = logs.unscoped.store, Key.of_user(user, _LIST)
    entries = await read_stored(store, listed)
    for session, parts in map(_decode, entries):
        if not (await store.read(key := Key(user, session), 0, 0)).version:
            lease = Lease(store, key, logs.lease_seconds)
            try:
                if not (await lease.acquire(patience)).version:
                    for part in parts:
                        await store.delete(key.sibling(part))
            finally:
                await lease.release()
    if entries and (await store.read(listed, 0, 0)).version == len(entries):
        await store.delete(listed)


async def tidy(logs: Logs, user: str) -> None:
    """`clear`, if that can be done now."""
    with suppress(SessionBusy, StoreError):
        await clear(logs, user, 0)
