"""A session's writer: it holds the lease, turns commands into entries, and alone commits."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import assert_never

from turnlog.errors import SessionBusy, StoreError, TakenOver
from turnlog.log import inbox
from turnlog.log.journal import Journal
from turnlog.log.logs import Logs, read_known, unknown
from turnlog.runtime.values import Values
from turnlog.session import commands as c
from turnlog.session import entries as e
from turnlog.session.history import rewind, standing, start_of
from turnlog.session.labels import Labels
from turnlog.session.steps import closing
from turnlog.session.subagents import with_account
from turnlog.session.usage import Usage
from turnlog.stores.protocol import INBOX, Key

logger = logging.getLogger("turnlog")


class Writer:
    """The one way to change a session. `state` includes what is staged and not yet committed."""

    def __init__(self, logs: Logs, journal: Journal) -> None:
        self.journal, self.key, self.state = journal, journal.key, journal.state
        self._logs = logs
        self._children: list[Writer] = []  # whose turns it has ended, in its next commit

    @staticmethod
    async def open(logs: Logs, key: Key, *, wait: bool = True) -> "Writer":
        """Take the session's lease and read its log. Call `close` afterwards."""
        return Writer(logs, await logs.open(key, wait=wait))

    async def child(self, call_id: str) -> "Writer":
        """The writer of the sub-agent that runs for this call, under the same lease."""
        return Writer(self._logs, await self.journal.child(call_id))

    async def apply(self, command: c.Command) -> None:
        """Stage what a command does to a session in which nothing runs, or raise."""
        state = self.state
        match command:
            case c.Steer():
                self.journal.stage(e.Said(command.message))
            case c.Annotate():
                self.journal.stage(command.entry)
            case c.Cancel():
                if command.turn == state.turn.number:
                    await self.end_turn(e.Stopped("cancelled"))
            case c.Append():
                if command.key not in state.keys:
                    self._append(command)
            case c.Rewind():
                await self._rewind(command.turn)
            case c.Assign():
                self._assign(command)
            case _:
                assert_never(command)

    async def write(self, entries: Iterable[e.Entry]) -> None:
        """Stage each entry before the next is taken.

        A call that is settled without its sub-agent ends that one's turn, and says what it did.
        """
        for entry in entries:
            if type(entry) is e.Settled and self.state.turn.calls[entry.result.id].child:
                child = await self.child(entry.result.id)
                await child.end_turn(e.Stopped("cancelled"))
                self._children.append(child)
                entry = with_account(entry, child.state.turn)
            self.journal.stage(entry)

    async def end_turn(self, stop: e.Stopped, *, refused: bool = False) -> None:
        """Stage the end of the latest turn, if it is open, with a true result for each call."""
        if self.state.turn.status != "over":
            await self.write(closing(self.state.turn, stop, refused=refused))

    async def commit(self, *, last: bool = False) -> None:
        """Store what is staged, atomically. The `last` commit also frees the lease, if it can."""
        while self._children:
            try:
                await self._children.pop().commit()
            except StoreError as error:
                self.journal.lease.fail(error)
        await self.journal.commit(last=last)

    async def apply_inbox(self) -> None:
        """Carry out the commands in the inbox of a session in which nothing runs."""
        commands, fetched = await inbox.read(self.journal)
        if fetched:
            for command in sorted(commands, key=lambda each: isinstance(each, c.Cancel)):
                await self.apply(command)
            self.journal.stage(fetched)
            await self.commit()

    async def close(self) -> None:
        """Give up the lease, then see to commands whose sender found the lease still taken."""
        journal = self.journal
        await journal.close()
        if inbox.may_have_news(journal) and not journal.lease.failure:
            try:
                page = await journal.store.read(self.key.sibling(INBOX), 0, 0)
                if page.version > inbox.fetched(journal):
                    await deliver(self._logs, self.key)
            except StoreError as error:  # the commands keep, and the next writer reads them
                logger.warning("Could not read the inbox of %r: %s", self.key.session, error)

    def _append(self, command: c.Append) -> None:
        self.journal.stage_all(e.Said(message, command.key) for message in command.messages)
        values = Values(self.state.values)
        for name, value in command.values.items():
            values[name] = value
        self.journal.stage_all(values.changes())

    async def _rewind(self, turn: int) -> None:
        entries = await read_known(self.journal.store, self.key)
        start_of(standing(entries), turn)
        await self.end_turn(e.Stopped("cancelled"))
        self.journal.stage(rewind([*entries, *self.journal.staged], self.state, turn))

    def _assign(self, command: c.Assign) -> None:
        holder = self.state.operator
        if not self.state.version:
            raise unknown(self.key)
        if command.operator == holder:
            return
        if holder is not None and command.operator is not None and not command.force:
            raise TakenOver(holder)
        self.journal.stage(e.Assigned(command.operator))


@asynccontextmanager
async def writing(logs: Logs, key: Key, *, wait: bool = True) -> AsyncIterator[Writer]:
    """A session's writer, for a change that runs no turn. It commits on the way out."""
    writer = await Writer.open(logs, key, wait=wait)
    try:
        if inbox.may_have_news(writer.journal):
            await writer.apply_inbox()
        yield writer
        await writer.commit(last=True)
    except BaseException:
        await writer.journal.close()
        raise
    await writer.close()


async def post(logs: Logs, key: Key, command: c.Posted) -> None:
    """Have a command carried out by the session's writer, in whatever process that is."""
    await logs.unscoped.check_keys()
    await inbox.post(logs.store, key, command)
    await deliver(logs, key)


async def annotate(logs: Logs, key: Key, entry: e.Rated | e.Spent, log_id: str) -> None:
    """Add an entry to the log `log_id`; if that has a writer, by way of its inbox."""
    try:
        async with writing(logs, key, wait=False) as writer:
            if log_id != writer.journal.log.log_id:
                raise unknown(key)
            writer.journal.stage(entry)
    except SessionBusy:
        await post(logs, key, c.Annotate(log_id, entry))


async def book(logs: Logs, key: Key, usage: Usage, labels: Labels) -> None:
    """Count what guards spent on a message that began no turn.

    If that was to be the session's first, the session is made for this, with these labels.
    """
    entry = e.Spent(usage, outside=True)
    if log_id := (await logs.store.read(key, 0, 0)).log_id:
        await annotate(logs, key, entry, log_id)
        return
    async with writing(logs, key) as writer:
        writer.journal.label(labels)
        writer.journal.stage(entry)


async def deliver(logs: Logs, key: Key) -> None:
    """Carry out the commands in the inbox, unless the session has a writer: that one will."""
    with suppress(SessionBusy):
        async with writing(logs, key, wait=False):
            pass
