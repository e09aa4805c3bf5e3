"""What a user may ask of their data: a copy of it, its erasure, and its encryption."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from turnlog.errors import InvalidInput, UnknownSession, UnreadableLog
from turnlog.log import operator_notes, unfinished, user_logs
from turnlog.log.logs import Logs
from turnlog.runtime.inputs import name_of
from turnlog.runtime.writer import post
from turnlog.session.commands import Cancel
from turnlog.session.labels import Labels, tenant_id
from turnlog.stores import Encrypted
from turnlog.stores.protocol import Key, Query, SessionInfo
from turnlog.verbs.controlling import Controlling
from turnlog.verbs.managing import Managing

Progress = Callable[[int], object]


class Privacy(Controlling, Managing):
    """The verbs that export, erase and encrypt.

    A scope reaches the notes, budgets and folder that a user has within it. Nothing says whose are
    those from outside any scope. It reaches them only by way of a session that uses them, and only
    if all of the user's sessions are within it.
    """

    _erasers: Sequence[Callable[[Key], Awaitable[None]]] = ()  # of what others keep of a session

    async def export_user(self, user: str, *, progress: Progress | None = None) -> bytes:
        """Export all that is stored of a user.

        Args:
            user: The user's name.
            progress: Told how many sessions have been read so far.

        Returns:
            JSON Lines. The first line has `user`, the names of their `sessions`, and their `notes`.
            Notes made within scopes are in `tenants`, each with its `labels` and `notes`. Any
            `operator_notes` are by session. Each session follows as `export` writes it, the oldest
            first.

        Raises:
            SessionBusy: A turn went on running in one of them for `busy_seconds`.
        """
        exports: dict[str, bytes] = {}
        remarks: dict[str, list[operator_notes.Note]] = {}
        reaches = await self._reaches_all_of(user)
        notes = await self._notes_at(Key.of_user(user, "notes")) if reaches else {}
        tenants = [
            {"labels": log.tenant, "notes": kept}
            for log in await user_logs.listed(self.store, user)
            if log.part == "notes" and self._reaches(log)
            if (kept := await self._notes_at(log.key(user)))
        ]
        for info in sorted(await self._sessions_of(user), key=lambda info: info.created_at):
            with suppress(UnknownSession):
                exports[info.session] = await self.export(info.session, user=user)
                if written := await operator_notes.read(self.store, Key(user, info.session)):
                    remarks[info.session] = written
            if progress:
                progress(len(exports))
        header = {"user": user, "sessions": list(exports), "notes": notes}
        header |= {"tenants": tenants} if tenants else {}
        header |= {"operator_notes": remarks} if remarks else {}
        return b"".join([msgspec.json.encode(header), b"\n", *exports.values()])

    async def erase_user(self, user: str, *, progress: Progress | None = None) -> int:
        """Delete a user's sessions and notes, and all that was derived from them.

        An `Agent` also erases what its middleware keeps, such as the user's workspace folders, and
        within `running_worker` the sessions' workflows.

        A turn that is running ends as `cancelled`, and so do the messages queued behind it. After
        an interruption, call it again.

        Args:
            user: The user's name.
            progress: Told how many sessions have been deleted so far.

        Returns:
            How many sessions were deleted.
        """
        await self._subscribe(self._logs.unscoped)
        count, whole = 0, await self._reaches_all_of(user)
        tenants = await self._tenants_of(user, whole)
        await unfinished.clear(self._logs, user, self._logs.busy_seconds)
        await self._erase_elsewhere(user, tenants)  # first, since the sessions lead to all of this
        await self._forget(user, whole)
        while found := await self._sessions_of(user):  # again, for any that began meanwhile
            for info in found:
                await self._erase_session(info)
                count += 1
                if progress:
                    progress(count)
        await self._erase_elsewhere(user, tenants)  # a turn may have written there meanwhile
        await self._forget(user, whole)
        if whole:
            await self.store.delete(Key(user, "\0budget"))
        await self._strike_logs(user)
        await self._clear_traces()
        return count

    async def rotate_keys(self, *, progress: Progress | None = None) -> int:
        """Encrypt all that is stored with the newest key, so that the others can be dropped.

        Turns may go on meanwhile. After an interruption, call it again.

        Args:
            progress: Told how many logs and index rows have been looked at so far.

        Returns:
            How many entries and index rows were rewritten.

        Raises:
            InvalidInput: The store is not `Encrypted`.
            WrongKey: Something was encrypted with a key that is not given.
        """
        if self._logs.scope:
            raise InvalidInput("Keys are rotated for a whole store, not within a scope.")
        if not isinstance(self.store, Encrypted):
            raise InvalidInput("The store has no keys. Set TURNLOG_KEYS, or use Encrypted.")
        return await self.store.rotate(progress)

    async def _sessions_of(self, user: str) -> list[SessionInfo]:
        return await _all_sessions(self._logs, user)

    async def _reaches_all_of(self, user: str) -> bool:
        """Whether what is kept of a user outside any session or scope is within this scope."""
        user, whole, scope = name_of("user", user), self._logs.unscoped, self._logs.scope
        await whole.check_keys()
        if scope is None:
            return True
        sessions = await _all_sessions(whole, user)
        if not all(scope.admits(info.labels, user) for info in sessions):
            return False
        return {} in [await self._tenant_of(info) for info in sessions]

    async def _tenant_of(self, info: SessionInfo) -> dict[str, str] | None:
        """The labels of the scope in which a session began, or `None` if that cannot be read."""
        with suppress(UnknownSession, UnreadableLog):
            async with self._logs.reading(Key(info.user, info.session)) as log:
                return log.state.tenant
        return None

    async def _tenants_of(self, user: str, whole: bool) -> list[Labels] | None:
        """The tenants in which this scope reaches the user, as `Middleware.on_erase` takes them."""
        if not (scope := self._logs.scope):
            return None
        tenants = [scope.labels, *(log.tenant for log in await user_logs.listed(self.store, user))]
        tenants += [await self._tenant_of(info) or {} for info in await self._sessions_of(user)]
        distinct: dict[str, Labels] = {tenant_id(t): t for t in tenants if scope.admits(t)}
        return [*distinct.values(), *([{}] if whole else [])]

    async def _erase_elsewhere(self, user: str, tenants: Sequence[Labels] | None) -> None:
        """Erase what middleware keeps outside the store. Only an `Agent` has any."""

    def _reaches(self, log: user_logs.UserLog) -> bool:
        return not self._logs.scope or self._logs.scope.admits(log.tenant)

    async def _notes_at(self, key: Key) -> Any:
        version = (await self.store.read(key, 0, 0)).version
        latest = (await self.store.read(key, max(version - 1, 0), 1)).entries
        return msgspec.json.decode(latest[0]) if latest else {}

    async def _erase_session(self, info: SessionInfo) -> None:
        key = Key(info.user, info.session)
        for erase in self._erasers:
            await erase(key)
        if info.status == "running":
            with suppress(UnknownSession, UnreadableLog):
                log = await self._logs.private_copy(key)
                await post(
                    self._logs, key, Cancel(log.log_id, log.state.turn.number, silences=True)
                )
        async with self._holding(key, self._logs.busy_seconds):
            await self._remove(key)

    async def _forget(self, user: str, whole: bool) -> None:
        """Delete what is kept of a user outside their sessions, but nothing of another tenant's.

        Args:
            whole: Also what they have outside any scope.
        """
        is_shared = False
        for log in await user_logs.listed(self.store, user) if self._logs.scope else ():
            if self._reaches(log):
                await self.store.delete(log.key(user))
            elif (await self.store.read(log.key(user), 0, 0)).version:
                is_shared = True
        if whole:
            await self.store.delete(Key.of_user(user, "notes" if is_shared else ""))
        elif not (is_shared or await self._logs.unscoped.find(Query(user, limit=1))):
            await user_logs.drop_list(self.store, user)

    async def _strike_logs(self, user: str) -> None:
        """Leave no word of this scope in the list of logs, where another tenant keeps it alive."""
        store = self._logs.unscoped.store
        if logs := [log for log in await user_logs.listed(store, user) if self._reaches(log)]:
            await user_logs.strike(store, user, logs)
            if await self._sessions_of(user):  # one has just begun, and may have found them listed
                for log in logs:
                    await user_logs.enlist(store, user, log)

    async def _clear_traces(self) -> None:
        """Remove what is left elsewhere of entries that were deleted or overwritten."""
        await self._refresh_projections()
        await self._logs.unscoped.store.purge()


async def _all_sessions(logs: Logs, user: str) -> list[SessionInfo]:
    """A session that is written meanwhile moves to a page that has been read, so look again."""
    found: dict[str, SessionInfo] = {}
    while new := [info async for info in logs.scan(Query(user)) if info.session not in found]:
        found |= {info.session: info for info in new}
    return list(found.values())
