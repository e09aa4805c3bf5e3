"""The titles of listed sessions, where the index may not hold them."""

import asyncio
from contextlib import suppress

from turnlog.errors import IllegalEntry, StoreError, UnknownSession, WrongKey
from turnlog.log.logs import Logs
from turnlog.session.entries import decode
from turnlog.session.fold import fold
from turnlog.stores.encrypted import is_sealed
from turnlog.stores.protocol import Key, SessionInfo

_OPENING = 4  # the user's first message is nearly always among this many entries


async def with_titles(logs: Logs, rows: list[SessionInfo]) -> list[SessionInfo]:
    """The rows with their titles. A store that may encrypt its entries was given none.

    Raises:
        WrongKey: The rows are encrypted, and the store was opened with no keys.
    """
    if any(map(is_sealed, rows)):
        raise WrongKey()
    if logs.store.encrypts is not None:
        return rows
    return await asyncio.gather(*(_with_title(logs, row) for row in rows))


async def _with_title(logs: Logs, row: SessionInfo) -> SessionInfo:
    key = Key(row.user, row.session)
    if row.title:
        return row
    page = await logs.store.read(key, 0, _OPENING)
    with suppress(StoreError, IllegalEntry, UnknownSession):  # a bad log must not hide the others
        title = fold(map(decode, page.entries)).title
        if not title and page.version > len(page.entries):
            async with logs.reading(key) as log:
                title = log.state.title
        return row.replace(title=title)
    return row
