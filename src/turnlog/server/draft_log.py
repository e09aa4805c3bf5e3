"""Drafts between replicas, through a short-lived log beside the session's own.

A follower whose turn runs elsewhere creates that log, which is its request. The replica with the
turn notices, and writes its drafts there until the run ends. So it works on every store, and a turn
that nobody follows from elsewhere writes nothing. Drafts are provisional, so a store's error only
delays them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from turnlog import Batch, Key, Store, StoreError
from turnlog.backoff import pauses
from turnlog.log.lease import next_change, watching
from turnlog.server.drafts import Draft, Kind, RunDrafts
from turnlog.session.messages import new_id
from turnlog.session.text import to_json

PART = "drafts"
WRITE_SECONDS = 0.05  # between writes, and before the first look for a request
LOOK_SECONDS = 1.0  # between looks, at the most


class Piece(NamedTuple):
    """Text of a draft, from its character `start` on. With no text, the draft is retracted."""

    kind: Kind
    attempt: str
    after: int
    start: int
    text: str | None


_decode = msgspec.json.Decoder(list[Piece]).decode


class DraftWriter:
    """Writes one run's drafts for as long as another replica asks for them."""

    def __init__(self, store: Store, key: Key, run: RunDrafts) -> None:
        self._store, self._key, self._run = store, key.sibling(PART), run
        self._written: dict[Draft, tuple[int, int]] = {}  # in pieces, and in characters

    async def run(self) -> None:
        """Go on until cancelled."""
        for pause in pauses(WRITE_SECONDS, LOOK_SECONDS):
            with suppress(StoreError):
                if self._run.open and (page := await self._store.read(self._key, 0, 0)).version:
                    await self._write(page.log_id, page.version)
            await asyncio.sleep(pause)

    async def _write(self, log_id: str, version: int) -> None:
        self._written = dict.fromkeys(self._written, (0, 0))  # the log may be a new one
        try:
            while True:
                if pieces := list(self._news()):
                    await self._store.append(self._key, Batch(log_id, version, [to_json(pieces)]))
                    version += 1
                await asyncio.sleep(WRITE_SECONDS)
        except asyncio.CancelledError:
            with suppress(StoreError):
                await self._store.delete(self._key)
            raise

    def _news(self) -> Iterator[Piece]:
        before, self._written = self._written, {}
        for draft in before:
            if draft.retracted:
                yield Piece(draft.kind, draft.attempt, draft.after, 0, None)
        for draft in self._run.open.values():
            count, start = before.get(draft, (0, 0))
            if text := "".join(draft.pieces[count:]):
                yield Piece(draft.kind, draft.attempt, draft.after, start, text)
            self._written[draft] = len(draft.pieces), start + len(text)


class DraftReader:
    """Asks for the drafts of one run in another process, and keeps a copy of them.

    Attributes:
        run_ended: Set it before cancelling, so that what a writer who died left behind is removed.
    """

    def __init__(self, store: Store, key: Key, wake: Callable[[], object]) -> None:
        self._store, self._key, self._wake = store, key.sibling(PART), wake
        self.drafts: dict[tuple[Kind, str], Draft] = {}
        self.run_ended = False
        self._lengths: dict[Draft, int] = {}
        self._log_id, self._position = "", 0

    async def run(self) -> None:
        """Go on until cancelled."""
        try:
            with watching(self._store, self._key) as changed:
                while True:
                    with suppress(StoreError):
                        await self._catch_up()
                    await next_change(changed, LOOK_SECONDS)
        finally:
            if self.run_ended or self._position <= 1:  # or else other followers may be reading
                with suppress(StoreError):
                    await self._store.delete(self._key)

    async def _catch_up(self) -> None:
        while True:
            page = await self._store.read(self._key, self._position, 100)
            if not page.version:
                await self._store.append(self._key, Batch(new_id("log"), 0, [b"[]"]))
            elif page.log_id != self._log_id:
                self._log_id, self._position = page.log_id, 0
            else:
                for piece in (piece for entry in page.entries for piece in _decode(entry)):
                    self._add(piece)
                self._position += len(page.entries)
                self._wake()
                if self._position >= page.version:
                    return

    def _add(self, piece: Piece) -> None:
        draft = Draft(piece.kind, piece.attempt, piece.after)
        draft = self.drafts.setdefault((piece.kind, piece.attempt), draft)
        length = self._lengths.get(draft, 0)
        if piece.text is None:
            draft.retracted = True
        elif piece.start <= length < piece.start + len(piece.text):  # a writer may repeat itself
            draft.pieces.append(piece.text[length - piece.start :])
            self._lengths[draft] = piece.start + len(piece.text)
