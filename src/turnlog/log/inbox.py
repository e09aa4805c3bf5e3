"""The inbox, by which `cancel` and `steer` reach a session's writer from any process."""

import msgspec

from turnlog.errors import Conflict, StoreError
from turnlog.log.cache import PAGE
from turnlog.log.journal import Journal
from turnlog.session.entries import Fetched, Said, Stopped
from turnlog.session.messages import Message, Record, new_id
from turnlog.session.steps import closing
from turnlog.session.text import to_json
from turnlog.stores.protocol import INBOX, Batch, Key, Store

MAX_RACES = 1000


class Cancel(Record, frozen=True, tag="cancel"):
    """Names its log and its turn, so that it never touches a later one."""

    log_id: str
    turn: int


class Steer(Record, frozen=True, tag="steer"):
    """A message for the model's next step."""

    log_id: str
    message: Message


_decode = msgspec.json.Decoder(Cancel | Steer).decode


async def post(store: Store, key: Key, item: Cancel | Steer) -> None:
    """Add an item to a session's inbox."""
    inbox = key.sibling(INBOX)
    for _ in range(MAX_RACES):
        page = await store.read(inbox, 0, 0)
        try:
            await store.append(
                inbox, Batch(page.log_id or new_id("log"), page.version, [to_json(item)])
            )
        except Conflict:
            continue
        return
    raise StoreError(f"Too many callers write to the inbox of session {key.session!r} at once.")


def fetched(journal: Journal) -> int:
    """How much of the inbox this log has dealt with. A fork or an import starts again from 0."""
    log_id, count = journal.state.fetched
    return count if log_id == journal.log.log_id else 0


def may_have_mail(journal: Journal) -> bool:
    """Whether the inbox is worth reading."""
    if journal.key.part or not journal.state.version:
        return False
    return journal.mail is None or journal.mail > fetched(journal)


async def fetch(journal: Journal, *, take: bool = True) -> bool:
    """Whether the inbox cancels the latest turn. With `take`, its messages are staged too."""
    start, log_id = fetched(journal), journal.log.log_id
    page = await journal.store.read(journal.key.sibling(INBOX), start, PAGE)
    journal.mail = page.version
    items = [item for item in map(_decode, page.entries) if item.log_id == log_id]
    if take and page.entries:
        journal.stage_all(Said(item.message) for item in items if isinstance(item, Steer))
        journal.stage(Fetched(log_id, start + len(page.entries)))
    return Cancel(log_id, journal.state.turn.number) in items


async def deliver(journal: Journal) -> None:
    """Act on the inbox of a session in which nothing runs."""
    if await fetch(journal) and journal.state.turn.status != "over":
        journal.stage_all(closing(journal.state.turn, Stopped("cancelled")))
    await journal.commit()
