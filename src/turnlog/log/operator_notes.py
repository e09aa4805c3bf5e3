"""Operators' private notes on a session, which neither its user nor the model sees."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from turnlog.errors import Conflict
from turnlog.session.messages import Record, new_id
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import Batch, Key, Page, Store

NOTES = "operator_notes"  # a part of the session, so it is encrypted and deleted with it


class Note(Record, frozen=True):
    """An operator's note on a session."""

    id: str
    text: str
    by: str
    at: float


class _Stored(Record, frozen=True):
    """`log_id` keeps a note that raced with a deletion out of a later session of that name."""

    log_id: str
    note: Note


async def read(store: Store, key: Key) -> list[Note]:
    """The notes on a session, oldest first."""
    log_id, (_, stored) = (await store.read(key, 0, 0)).log_id, await _read(store, key)
    return [each.note for each in stored if each.log_id == log_id]


async def add(store: Store, key: Key, log_id: str, note: Note) -> None:
    """Add a note to the log `log_id`, unless that has one with the same id."""
    entry = msgspec.json.encode(_Stored(log_id, note))
    while True:
        page, stored = await _read(store, key)
        if any((each.log_id, each.note.id) == (log_id, note.id) for each in stored):
            return
        with suppress(Conflict):
            batch = Batch(page.log_id or new_id("log"), page.version, [entry])
            await store.append(key.sibling(NOTES), batch)
            return


async def rewrite(store: Store, key: Key, text_of: Callable[[Note], str]) -> None:
    """Overwrite the text of each note."""
    while True:
        page, stored = await _read(store, key)
        changed = {
            number: msgspec.json.encode(each.replace(note=each.note.replace(text=text)))
            for number, each in enumerate(stored, 1)
            if (text := text_of(each.note)) != each.note.text
        }
        # A note on no log does nothing but raise the version, which a key rotation checks.
        filler = msgspec.json.encode(_Stored("none", Note("", "", "", 0)))
        with suppress(Conflict):
            if changed:
                batch = Batch(page.log_id, page.version, [filler])
                await store.overwrite(key.sibling(NOTES), batch, changed)
            return


async def _read(store: Store, key: Key) -> tuple[Page, list[_Stored]]:
    page = await read_range(store, key.sibling(NOTES), 0, 2**31)
    return page, [msgspec.json.decode(entry, type=_Stored) for entry in page.entries]
