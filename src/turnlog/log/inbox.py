"""The inbox, by which commands reach a session's writer from any process."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from turnlog.errors import Conflict, StoreError, UnreadableLog
from turnlog.log.cache import PAGE, Folded
from turnlog.log.journal import Journal
from turnlog.session.commands import Cancel, Posted
from turnlog.session.entries import Fetched
from turnlog.session.messages import new_id
from turnlog.session.text import to_json
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import INBOX, Batch, Key, Page, Store

MAX_RACES = 1000


_decode = msgspec.json.Decoder(Posted).decode


async def post(store: Store, key: Key, *items: Posted) -> int:
    """Add items to a session's inbox. Returns the place of the last, counted from 1."""
    inbox, entries = key.sibling(INBOX), [*map(to_json, items)]
    for _ in range(MAX_RACES):
        page = await store.read(inbox, 0, 0)
        try:
            await store.append(inbox, Batch(page.log_id or new_id("log"), page.version, entries))
        except Conflict:
            continue
        return page.version + len(items)
    raise _crowded(key)


async def rewrite(store: Store, key: Key, change: Callable[[Posted], Posted]) -> None:
    """Overwrite each item in a session's inbox with what `change` makes of it."""
    inbox = key.sibling(INBOX)
    for _ in range(MAX_RACES):
        page = await read_range(store, inbox, 0, 2**31)
        items = enumerate(map(_decode, page.entries), 1)
        changed = {n: to_json(new) for n, item in items if (new := change(item)) != item}
        # An item for no log does nothing but raise the version, which a key rotation checks.
        batch = Batch(page.log_id, page.version, [to_json(Cancel("", 0))])
        with suppress(Conflict):
            if changed:
                await store.overwrite(inbox, batch, changed)
            return
    raise _crowded(key)


def _crowded(key: Key) -> StoreError:
    return StoreError(f"Too many callers write to the inbox of session {key.session!r} at once.")


def fetched(log: Folded) -> int:
    """How much of the inbox this log has dealt with. A fork or an import starts again from 0."""
    log_id, count = log.state.fetched
    return count if log_id == log.log_id else 0


def seen(log: Folded) -> int:
    """How much of the inbox this log knows of. A sweep finds that much, whoever dies."""
    log_id, count = log.state.fetched
    return count + log.state.put_off if log_id == log.log_id else 0


def may_have_news(journal: Journal) -> bool:
    """Whether the inbox is worth reading."""
    version = journal.inbox_version
    if version == 0 or journal.key.part:
        return False
    return version is None or version > fetched(journal.log)


async def read(journal: Journal) -> list[Posted]:
    """The commands that the log has yet to deal with."""
    start = fetched(journal.log)
    page = await read_range(journal.store, journal.key.sibling(INBOX), start, PAGE)
    journal.inbox_version = page.version
    return [_addressed(command, journal) for command in _commands(page, journal.key.session)]


async def posted(store: Store, key: Key, after: int) -> list[Posted]:
    """All commands past this place in a session's inbox, for one who is not its writer."""
    return _commands(await read_range(store, key.sibling(INBOX), after, 2**31), key.session)


def _commands(page: Page, session: str) -> list[Posted]:
    try:
        return list(map(_decode, page.entries))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableLog(f"The inbox of session {session!r} cannot be read: {error}") from error


def _addressed(command: Posted, journal: Journal) -> Posted:
    """Fill in the log and the turn of a cancel whose sender could not know them."""
    match command:
        case Cancel(run=str(run)) if run == journal.lease.run:
            return command.replace(log_id=journal.log.log_id, turn=journal.state.turn.number)
        case Cancel("", 1, scope=scope):
            if scope is None or scope.admits(journal.labels, journal.key.user):
                return command.replace(log_id=journal.log.log_id)
    return command


def acknowledge(journal: Journal, taken: int, left: int = 0) -> bool:
    """Stage that so many commands are dealt with, and so many put off, if that is news."""
    log = journal.log
    if is_news := bool(taken) or fetched(log) + left > seen(log):
        journal.stage(Fetched(log.log_id, fetched(log) + taken, left))
    return is_news
