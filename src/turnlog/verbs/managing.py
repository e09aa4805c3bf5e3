"""Copying, rewinding and removing whole sessions."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import chain

from turnlog import transfer
from turnlog.errors import InvalidInput, StoreError
from turnlog.log import static, unfinished
from turnlog.log.lease import Lease
from turnlog.log.logs import known, read_all, read_known, refuse_own_names
from turnlog.runtime.inputs import key_of, labels_of
from turnlog.runtime.writer import writing
from turnlog.session import history as past
from turnlog.session.commands import Rewind
from turnlog.session.entries import Entry, Labeled, Redacted, Stored
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Key, Page
from turnlog.verbs.connected import DEFAULT_USER
from turnlog.verbs.feed import Feeding


class Managing(Feeding):
    """The verbs that treat a session as a whole."""

    async def fork(
        self,
        session: str,
        *,
        user: str = DEFAULT_USER,
        turn: int | None = None,
        to: str | None = None,
        labels: Mapping[str, str | int] | None = None,
    ) -> str:
        """Copy a session, so that the copy can go on separately.

        A turn that is still open is cancelled in the copy, so no approval is live in both. An
        operator's takeover and "always" grants stay with the original. Its labels are copied.

        Args:
            session: The session's name.
            user: Whose session it is.
            turn: Copy only what came before this turn, and what has since become of the background
                calls from then. By default everything.
            to: The copy's name. By default a new one.
            labels: Added to the copy's.

        Returns:
            The copy's name.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: There is no such turn, or a session named `to` exists.
        """
        key = key_of(user, session)
        entries = await read_known(self.store, key)
        version = len(entries)
        labeled = [entry for entry in entries if isinstance(entry, Labeled)]
        if turn is not None:  # a log exists by its first entry, so keep one that says nothing
            entries = past.up_to(entries, turn) or [Stored()]
            entries += labeled[sum(isinstance(entry, Labeled) for entry in entries) :]
        parts = await transfer.with_children(self.store, key, entries)
        copy = key_of(user, new_id("session") if to is None else to)
        await transfer.create(self._logs, copy, parts, fork=True, labels=labels_of(labels))
        if any(type(entry) is Redacted for entry in (await read_all(self.store, key))[version:]):
            await self.delete(copy.session, user=user)  # that redaction may have missed the copy
            return await self.fork(session, user=user, turn=turn, to=copy.session, labels=labels)
        return copy.session

    async def rewind(self, session: str, *, turn: int, user: str = DEFAULT_USER) -> None:
        """Take the conversation back to before `turn`, to edit or regenerate it in place.

        Waiting calls are cancelled. The log keeps everything, `ctx.state` stays as it is, and the
        model is told which tools have already run, since their effects cannot be taken back.

        Args:
            session: The session's name.
            turn: The first turn to take back. Turns count from 1.
            user: Whose session it is.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: There is no such turn.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        await self._apply(key_of(user, session), Rewind(turn))

    async def delete(self, session: str, *, user: str = DEFAULT_USER) -> None:
        """Remove a session with its inbox, snapshots and sub-agents, once no turn runs in it.

        Args:
            session: The session's name.
            user: Whose session it is.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        refuse_own_names(key := key_of(user, session))
        async with self._holding(key, self._logs.busy_seconds) as page:
            known(key, page)
            for subscription in self._subscriptions:
                await subscription.flush(self._logs.unscoped)
            await self._remove(key)

    async def export(self, session: str, *, user: str = DEFAULT_USER) -> bytes:
        """Export a session, once no turn runs in it.

        An entry that cannot be read is exported as it is stored, with a warning in the logger.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            JSON Lines, which `restore` reads into any store.

        Raises:
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        key = key_of(user, session)
        try:
            async with writing(self._logs, key):
                parts = await transfer.salvage(self.store, key)
        except StoreError:  # the log is damaged or the store takes no writes, so no turn runs
            parts = await transfer.salvage(self.store, key)
        named = await static.named_in(self.store, chain.from_iterable(parts.values()))
        return b"".join(transfer.to_lines(key, parts, named.values()))

    async def restore(
        self, export: bytes, *, session: str | None = None, user: str | None = None
    ) -> str:
        """Make a session from an export.

        Args:
            export: The bytes that `export` gave.
            session: The new session's name. By default the one in the export.
            user: Its user. By default the one in the export.

        Returns:
            The session's name.

        Raises:
            InvalidInput: The export cannot be read, or the session exists.
        """
        if not isinstance(export, bytes | bytearray):
            raise InvalidInput(f"restore takes an export's bytes, not a {type(export).__name__}.")
        header, parts = transfer.from_lines(export.split(b"\n"))
        key = key_of(
            header.user if user is None else user, header.session if session is None else session
        )
        for each in header.static:
            await static.save(self.store, each)
        await transfer.create(self._logs, key, parts)
        return key.session

    async def create(self, entries: Iterable[Entry], *, session: str, user: str) -> None:
        """Make a session from entries, whole or not at all. It never overwrites one.

        Args:
            entries: The session's whole log.
            session: The session's name.
            user: Whose session it is.

        Raises:
            InvalidInput: The session exists.
        """
        await transfer.create(self._logs, key_of(user, session), {"": list(entries)})

    async def _remove(self, key: Key) -> None:
        await self.store.delete(key)
        self._logs.cache.take(key)
        await self._unindex(key)
        await unfinished.tidy(self._logs, key.user)

    @asynccontextmanager
    async def _holding(self, key: Key, patience: float) -> AsyncIterator[Page]:
        await self._logs.unscoped.check_keys()
        lease = Lease(self.store, key, self._logs.lease_seconds)
        try:
            yield await lease.acquire(patience)
        finally:
            await lease.release()
