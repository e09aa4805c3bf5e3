"""A session's writer: it holds the lease, turns commands into entries, and alone commits."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import assert_never

from turnlog.errors import Conflict, SessionBusy, StoreError, TakenOver
from turnlog.log import inbox
from turnlog.log.journal import Journal
from turnlog.log.lease import RETRY_SECONDS, is_held_by_caller, next_change, watching
from turnlog.log.logs import Logs, read_back_to, unknown
from turnlog.runtime.values import Values
from turnlog.session import commands as c
from turnlog.session import entries as e
from turnlog.session.background import cancelled_entries, handed_down, reported_entries
from turnlog.session.sent import NO_PROMPT
from turnlog.session.state import Call
from turnlog.session.steps import closing, stop_below
from turnlog.session.subagents import with_account
from turnlog.session.timers import heard
from turnlog.session.usage import UNKNOWN, Usage, cut_off_request
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import INBOX, Key

logger = logging.getLogger("turnlog")

OWN_RUN_SECONDS = 1.0  # a middleware that sends to its own session may be what the writer waits for


class Writer:
    """The one way to change a session. `state` includes what is staged and not yet committed."""

    def __init__(self, logs: Logs, journal: Journal) -> None:
        self.journal, self.key, self.state = journal, journal.key, journal.state
        self.logs = logs
        self._children: list[Writer] = []  # whose turns it has ended, in its next commit
        self._receipts: tuple[Callable[[bool], object], ...] = ()

    @staticmethod
    async def open(logs: Logs, key: Key, *, wait: bool = True) -> "Writer":
        """Take the session's lease and read its log. Call `close` afterwards."""
        return Writer(logs, await logs.open(key, wait=wait))

    @staticmethod
    async def open_when_free(logs: Logs, key: Key) -> "Writer":
        """`open`, however long the turn takes that holds the lease now."""
        while True:
            try:
                return await Writer.open(logs, key)
            except SessionBusy:
                await asyncio.sleep(RETRY_SECONDS)

    async def child(self, call_id: str) -> "Writer":
        """The writer of the sub-agent that runs for this call, under the same lease."""
        return Writer(self.logs, await self.journal.child(call_id))

    async def apply(self, command: c.Command) -> None:
        """Stage what a command does, or raise. A running turn must be halted, not cancelled so."""
        state = self.state
        match command:
            case c.Steer():
                self._hear(e.Said(command.message))
            case c.Annotate():
                self.journal.stage(command.entry)
            case c.Book():
                await self._book(command)
            case c.Cancel():
                if command.turn == state.turn.number:
                    await self._cancel_turn()
                await self.write(cancelled_entries(state, command.background))
                if command.silences:
                    self.journal.stage(e.Assigned(e.ERASURE))
            case c.Queue():
                self._queue(command)
            case c.Withdraw():
                self._withdraw(command)
            case c.SetTimer(entry=entry):
                if isinstance(entry, e.Scheduled) or entry.key in state.timers | state.planned:
                    self.journal.stage(entry)
            case c.Report():
                self.journal.stage_all(reported_entries(state, command))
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
            if type(entry) is e.Settled and (call := self.state.call(entry.id)) and call.child:
                entry = await self.end_child(call, entry)
            self.journal.stage(entry)

    async def end_child(self, call: Call, outcome: e.Settled) -> e.Settled:
        """End the turn of a call's sub-agent, and add its account to the call's outcome.

        It ends in the next commit, or at once if a worker may be writing it.
        """
        child, stop = await self.child(call.id), stop_below(outcome)
        while call.origin and call.phase in ("started", "orphaned"):
            version = child.state.version
            child.journal.lease = lease = copy(self.journal.lease)
            lease.on_failure = None  # to lose this race must not fail the session's own turn
            if not version:  # so that its worker finds it over, and does not begin it
                child.journal.stage(e.Began(1, call.request.name))
            child.journal.stage_all(handed_down(call, child.state))
            await child.end_turn(stop)
            try:
                await child.commit()
                return with_account(outcome, child.state)
            except Conflict:
                if (child := await self.child(call.id)).state.version == version:
                    raise
        child.journal.stage_all(handed_down(call, child.state))
        await child.end_turn(stop)
        self._children.append(child)
        return with_account(outcome, child.state)

    async def end_turn(self, stop: e.Stopped, *, refused: bool = False) -> None:
        """Stage the end of the latest turn, if it is open, with a true result for each call."""
        if self.state.turn.status != "over":
            await self.write(closing(self.state.turn, stop, refused=refused))

    async def commit(self, *, last: bool = False, mail: int | None = None) -> None:
        """Store what is staged, atomically. The `last` commit also frees the lease, if it can."""
        while self._children:
            try:
                await self._children.pop().commit()
            except StoreError as error:
                self.journal.lease.fail(error)
        receipts, self._receipts = self._receipts, ()
        try:
            await self.journal.commit(last=last, mail=mail)
        except BaseException:
            self._receipts += receipts
            raise
        for receipt in receipts:
            receipt(True)

    def when_committed(self, receipt: Callable[[bool], object]) -> None:
        """Tell `receipt` whether what is staged now has reached the store, once that is known."""
        self._receipts += (receipt,)

    async def apply_inbox(self) -> None:
        """Carry out the commands in the inbox of a session in which nothing runs."""
        posted = await inbox.read(self.journal)
        if posted and not self.state.version:  # they were for a run that stored nothing
            await self.journal.store.delete(self.key.sibling(INBOX))
        elif posted:
            log_id = self.journal.log.log_id
            commands = [command for command in posted if command.log_id == log_id]
            for command in sorted(commands, key=lambda each: isinstance(each, c.Cancel)):
                await self.apply(command)
            inbox.acknowledge(self.journal, len(posted))
            await self.commit()

    async def close(self) -> None:
        """Give up the lease, then see to commands whose sender found the lease still taken."""
        journal = self.journal
        for receipt in self._receipts:
            receipt(False)
        await journal.close()
        if inbox.may_have_news(journal) and not journal.lease.failure:
            try:
                page = await journal.store.read(self.key.sibling(INBOX), 0, 0)
                if page.version > inbox.fetched(journal.log):
                    await deliver(self.logs, self.key)
            except StoreError as error:  # the commands keep, and the next writer reads them
                logger.warning("Could not read the inbox of %r: %s", self.key.session, error)

    def _hear(self, *messages: e.Said | e.Queued) -> None:
        self.journal.stage_all(heard(self.state, messages))

    def _queue(self, command: c.Queue) -> None:
        state, key = self.state, command.key
        if key in state.keys or state.is_queued(key):
            return
        for message in command.messages:
            if message.role == "system" and state.turn.status != "running" and not state.backlog:
                self.journal.stage(e.Said(message, key, wakes=True))
            else:
                self._hear(e.Queued(message, key, command.setup))
            key = None

    def _withdraw(self, command: c.Withdraw) -> None:
        turn, unread = self.state.turn, self.state.unread
        being_read = dict(turn.held) if turn.awaits_model and not command.with_cancel else {}
        if ids := tuple(id for id in command.ids if id in unread and id not in being_read):
            self.journal.stage(e.Withheld(withdrawn=ids))

    def _append(self, command: c.Append) -> None:
        self._hear(*(e.Said(message, command.key) for message in command.messages))
        values = Values(self.state.values)
        for name, value in command.values.items():
            values[name] = value
        self.journal.stage_all(values.changes())

    async def _cancel_turn(self) -> None:
        """End a turn that waits, or whose worker has died."""
        if self.state.turn.awaits_model:
            model = self.state.prompts.get("step", NO_PROMPT).model or UNKNOWN
            self.journal.stage(e.Spent(cut_off_request(model, "step", time.time())))
        await self.end_turn(e.Stopped("cancelled"))

    async def _book(self, command: c.Book) -> None:
        """A write that failed may have landed all the same. Under a later lease, none still can."""
        page = await read_range(self.journal.store, self.key, command.after, 2**31)
        since = [*map(e.decode, page.entries), *self.journal.staged]
        counted = Counter(charge for entry in since for charge in e.charges_of(entry))
        if missing := Counter(command.usage.itemized()) - counted:
            self.journal.stage(e.Spent(Usage.of(missing.elements()), outside=True))

    async def _rewind(self, turn: int) -> None:
        journal = self.journal
        past, undone = await read_back_to(journal.store, self.key, journal.log.memo, turn)
        await self._cancel_turn()
        waiting = (call for call in self.state.background.values() if call.phase != "started")
        ids = [call.id for call in waiting if call.origin and call.origin.turn >= turn]
        await self.write(cancelled_entries(self.state, ids))
        journal.stage(past.rewind([*undone, *journal.staged], self.state, turn))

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


async def annotate(logs: Logs, key: Key, entry: e.Rated, log_id: str) -> None:
    """Add an entry to the log `log_id`; if that has a writer, by way of its inbox."""
    try:
        async with writing(logs, key, wait=False) as writer:
            if log_id != writer.journal.log.log_id:
                raise unknown(key)
            writer.journal.stage(entry)
    except SessionBusy:
        await post(logs, key, c.Annotate(log_id, entry))


async def hand_in(logs: Logs, key: Key, *commands: c.Posted) -> int:
    """Carry out commands and return 0; or post them to a writer, and return the last's place."""
    with suppress(SessionBusy):
        async with writing(logs, key, wait=False) as writer:
            for command in commands:
                if writer.journal.log.log_id == command.log_id:
                    await writer.apply(command)
        return 0
    return await inbox.post(logs.store, key, *commands)


async def send(logs: Logs, key: Key, command: c.Posted) -> None:
    """`post`, but return only once the log has the command, or knows that it is in the inbox.

    Until then its writer may come to rest and die, and no sweep looks into a session at rest.
    """
    began = time.monotonic()
    if not (place := await hand_in(logs, key, command)):
        return
    with watching(logs.store, key) as changed:
        while True:
            await deliver(logs, key)
            async with logs.reading(key) as log:
                if log.log_id != command.log_id or inbox.seen(log) >= place:
                    return
            waited = time.monotonic() - began
            if waited > OWN_RUN_SECONDS and is_held_by_caller(logs.store, key):
                return
            if waited > logs.lease_seconds + logs.busy_seconds:
                raise SessionBusy(
                    f"The writer of session {key.session!r} has not read its inbox for "
                    f"{waited:.0f} s. It may yet do so; send again with the same key to be sure."
                )
            await next_change(changed, RETRY_SECONDS)


async def deliver(logs: Logs, key: Key) -> bool:
    """Carry out the commands in the inbox. Returns `False` if the session has a writer to do it."""
    with suppress(SessionBusy):
        async with writing(logs, key, wait=False):
            return True
    return False
