"""Removing one message from a session, and from every copy that turnlog made of it."""

from collections.abc import Sequence
from functools import partial

from turnlog import transfer
from turnlog.errors import InvalidInput, UnknownSession
from turnlog.log import inbox, operator_notes, unfinished
from turnlog.log.cache import snapshot_key
from turnlog.log.journal import Journal
from turnlog.log.logs import read_known
from turnlog.runtime.inputs import key_of, name_of
from turnlog.runtime.writer import Writer, writing
from turnlog.session.entries import Entry, Redacted
from turnlog.session.redaction import (
    MARK,
    Target,
    origin_of,
    redacted,
    scrubbed,
    target_of,
    texts_of,
    unquoted,
)
from turnlog.stores.protocol import Key
from turnlog.verbs.connected import DEFAULT_USER
from turnlog.verbs.privacy import Privacy


class Redacting(Privacy):
    """The verb that overwrites a message."""

    async def redact(self, session: str, message_id: str, *, user: str = DEFAULT_USER) -> None:
        """Remove what one message said from the store, once no turn runs in its session.

        It then reads `[redacted]`, to the model too. The copies that turnlog made go as well: in
        the title, summaries, rewinds, snapshots, the inbox, sub-agents, and the sessions that share
        it through a fork. Operators' notes lose what they quote of it. Replies that quote it and
        `ctx.state` stay as they are. After an interruption, call it again.

        Args:
            session: The session's name.
            message_id: That of any message, a rewound one or a sub-agent's too. A reply loses the
                arguments of its calls, and a `tool` message its results. A call's id names both.
                The id of an operator's note removes that note's text.
            user: Whose session it is.

        Raises:
            InvalidInput: There is no such message, one of its calls is still open or unresolved, or
                the store has no `overwrite` method.
            UnknownSession: There is no such session.
            SessionBusy: Another caller held the session for `busy_seconds`.
        """
        key, message_id = key_of(user, session), name_of("message_id", message_id)
        if any(note.id == message_id for note in await operator_notes.read(self.store, key)):
            await operator_notes.rewrite(
                self.store, key, lambda note: MARK if note.id == message_id else note.text
            )
        else:
            await self._redact_with_copies(key, message_id)
        await self._clear_traces()

    async def _redact_with_copies(self, key: Key, message_id: str) -> None:
        async with writing(self._logs, key) as writer:
            logs = await self._logs_of(key)
            await self._redact_in(writer, logs, target := target_of(logs, message_id), message_id)
        await unfinished.clear(self._logs, key.user, self._logs.busy_seconds)
        origin, timers = origin_of(logs, message_id), Target(timers=target.timers)
        for info in await self._sessions_of(key.user):
            if info.session == key.session or info.created_at != writer.state.created_at:
                continue  # a copy begins with the same entry
            try:
                async with writing(self._logs, copy := Key(key.user, info.session)) as other:
                    logs = await self._logs_of(copy)
                    if origin & origin_of(logs, message_id):
                        await self._redact_in(other, logs, target_of(logs, message_id), message_id)
                    elif target.timers:  # it was copied before the timer became the message
                        await self._redact_in(other, logs, timers, message_id)
            except UnknownSession:
                pass
            except InvalidInput as error:
                raise InvalidInput(f"The copy {info.session!r} still has it. {error}") from error

    async def _logs_of(self, key: Key) -> transfer.Parts:
        return await transfer.with_children(self.store, key, await read_known(self.store, key))

    async def _redact_in(
        self, writer: Writer, logs: transfer.Parts, target: Target, message_id: str
    ) -> None:
        key = writer.key
        await operator_notes.rewrite(
            self.store, key, lambda note: unquoted(note.text, texts_of(logs, target))
        )
        await inbox.rewrite(writer.journal.store, key, partial(scrubbed, target=target))
        await self.store.delete(key.sibling("drafts"))  # text that a crash left half streamed
        told = {part for part, entries in logs.items() if _tells_of(entries, message_id)}
        is_owed = bool(told) and "" not in told  # an earlier try was cut off
        for part in filter(None, logs):
            child = await writer.child(part)
            if await self._stage_overwrites(child.journal, logs[part], target):
                child.journal.stage(Redacted(message_id))
                await child.commit()
                is_owed = True
        # Readers follow the session's own log, so that tells of a change in any, and does so last.
        if await self._stage_overwrites(writer.journal, logs[""], target) or is_owed:
            writer.journal.stage(Redacted(message_id))

    async def _stage_overwrites(
        self, journal: Journal, entries: Sequence[Entry], target: Target
    ) -> bool:
        """Have a log's next commit take the target out. Returns whether the log has any of it."""
        new = redacted(entries, target)
        if changed := [n for n, entry in enumerate(entries, 1) if entry != new[n - 1]]:
            await self.store.delete(snapshot_key(journal.key))
            self._logs.cache.take(journal.key)
            journal.rewrite(new, changed)
        return bool(changed)


def _tells_of(entries: Sequence[Entry], message_id: str) -> bool:
    return any(type(entry) is Redacted and entry.message_id == message_id for entry in entries)
