"""Which of a page's open streams asks it about a wait: that of its latest message.

A page runs a tool once for each stream that hands it over, and sends an answer by itself only from
its last reply. Its streams may be on different replicas, so they agree through a short-lived log
beside the session's own. A page is known there by its copy of its latest message.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from turnlog import Batch, Conflict, Key, Store, StoreError
from turnlog.session.messages import new_id
from turnlog.session.text import to_json
from turnlog.stores.pages import read_range

PART = "pages"


class Page(NamedTuple):
    """A page's latest message, and whether the page has that from loading the chat."""

    message_id: str
    is_loaded: bool


class _Note(NamedTuple):
    """A page has `sent` the message `id`, perhaps to be `refused`, or was `handed` that wait."""

    kind: Literal["sent", "refused", "handed"]
    page: Page
    id: str


_decode = msgspec.json.Decoder(list[_Note]).decode


class Succession:
    """One stream's place among the others of its chat.

    Attributes:
        pages: What the page that reads this stream may be known by.
    """

    def __init__(self, store: Store, key: Key) -> None:
        self.pages: Collection[Page] = ()
        self._store, self._key = store, key.sibling(PART)
        self._start = "", 0
        self._sent: _Note | None = None
        self._later: tuple[Page, str] | None = None

    async def begin(self) -> None:
        """Take no notice of the messages that were sent before now."""
        log = await self._store.read(self._key, 0, 0)
        self._start = log.log_id, log.version

    async def clear(self) -> None:
        """Forget all streams, since none is open."""
        if (await self._store.read(self._key, 0, 0)).version:
            await self._store.delete(self._key)

    async def take_over(self, page: Page, message_id: str) -> set[str]:
        """Have a page's earlier streams ask no more. Gives the waits that they have handed it."""
        self._sent = sent = _Note("sent", page, message_id)
        notes = await self._add(lambda notes: [sent])
        return {note.id for note in notes if note.kind == "handed" and note.page == page}

    def take_over_later(self, page: Page, message_id: str) -> None:
        """Do so when there is something to ask. Till then, there may be no session to write in."""
        self._later = page, message_id

    async def give_back(self) -> None:
        """Undo taking over, since the message was not taken."""
        if sent := self._sent:
            with suppress(StoreError):
                await self._add(lambda notes: [sent._replace(kind="refused")])

    async def may_ask(self, handing: Collection[str]) -> bool:
        """Whether this is still its page's latest stream. If so, it is `handing` it these waits."""
        later, self._later = self._later, None
        if later and (await self.take_over(*later)).intersection(handing):
            return False

        def is_latest(notes: list[_Note]) -> bool:
            last = {n.id: n.kind for n in notes if n.page in self.pages and n.kind != "handed"}
            return "sent" not in last.values()

        handed = [_Note("handed", page, id) for page in self.pages for id in handing]
        return is_latest(await self._add(lambda notes: handed if is_latest(notes) else []))

    async def _add(self, news: Callable[[list[_Note]], list[_Note]]) -> list[_Note]:
        """Add what follows from the notes so far, with nothing in between. Gives those."""
        while True:
            log = await read_range(self._store, self._key, 0, 2**31)
            start = self._start[1] if log.log_id == self._start[0] else 0
            notes = [note for entry in log.entries[start:] for note in _decode(entry)]
            with suppress(Conflict):
                if added := news(notes):
                    log_id = log.log_id if log.version else new_id("log")
                    await self._store.append(
                        self._key, Batch(log_id, log.version, [to_json(added)])
                    )
                return notes
