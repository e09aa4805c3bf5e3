"""Deleting what has been kept for long enough."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from turnlog.errors import InvalidInput, SessionBusy, StoreError
from turnlog.log import user_logs
from turnlog.log.lease import RETRY_SECONDS, is_held_here
from turnlog.session.entries import decode
from turnlog.session.messages import new_id
from turnlog.stores.listing import is_still_listed
from turnlog.stores.protocol import Batch, Key, Query, SessionInfo
from turnlog.verbs.privacy import Privacy, Progress

logger = logging.getLogger("turnlog")

_UNCLEARED = Key("\0store", "\0prune", "uncleared")  # exists while deleted sessions have traces


class Retaining(Privacy):
    """The verb that applies a retention period."""

    async def prune(
        self,
        older_than: float,
        *,
        user: str | None = None,
        waiting: bool = False,
        notes: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Delete the idle sessions that have not been written for some time.

        It waits up to `lease_seconds` in all for those that another process holds, which may have
        died. Each that is in use even then is kept, and named in a warning in the logger.

        Args:
            older_than: That time, in seconds.
            user: Only this user's.
            waiting: Also those that wait for an answer or a timer, or whose worker has died.
            notes: Also a user's notes, when the last of their sessions goes.
            progress: Told how many sessions have been deleted so far.

        Returns:
            How many sessions were deleted.

        Raises:
            InvalidInput: `older_than` is not a number of seconds.
        """
        if not (isinstance(older_than, int | float) and older_than >= 0):
            raise InvalidInput(f"older_than must be a number of seconds, not {older_than!r}.")
        await self._subscribe(self._logs.unscoped)
        cutoff, count = await self._logs.now() - older_than, 0
        query = Query(user, None if waiting else "idle", updated_before=cutoff)
        async with aclosing(self._held_in_turn(query, waiting)) as held:
            async for info, version in held:
                if version and await self._is_still_old(info, version, cutoff):
                    if not count:
                        with suppress(StoreError):  # it is there already, or the disk is full
                            await self.store.append(_UNCLEARED, Batch(new_id("log"), 0, [b"{}"]))
                    await self._expire(info, notes)
                    count += 1
                    if progress:
                        progress(count)
        try:
            if count or (await self.store.read(_UNCLEARED, 0, 0)).version:
                await self._clear_traces()
                await self.store.delete(_UNCLEARED)
        except StoreError as error:  # as on a full disk, where pruning is the way to make room
            logger.warning("Scraps of the deleted sessions may remain in the store: %s", error)
        return count

    async def _held_in_turn(
        self, query: Query, waiting: bool
    ) -> AsyncGenerator[tuple[SessionInfo, int], None]:
        """Each session with its log's version, under its lease. Those that are busy come last.

        Their holder may be dead, as is an earlier `prune` that was killed. Its leases run out.
        """
        busy: list[SessionInfo] = []
        async for info in self._logs.scan(query):
            if waiting or info.due is None:
                try:
                    async with self._holding(Key(info.user, info.session), 0) as page:
                        yield info, page.version
                except SessionBusy:
                    busy.append(info)
        deadline = time.monotonic() + self._logs.lease_seconds + RETRY_SECONDS
        for info in busy:
            key = Key(info.user, info.session)
            patience = 0 if is_held_here(self.store, key) else deadline - time.monotonic()
            try:
                async with self._holding(key, patience) as page:
                    yield info, page.version
            except SessionBusy:
                logger.warning(
                    "The session %r of %r is in use, and is not pruned.", info.session, info.user
                )

    async def _expire(self, info: SessionInfo, notes: bool) -> None:
        whole = notes and (not self._logs.scope or await self._tenant_of(info) == {})
        if notes:  # first: without the session, nothing would lead back to them
            await self._forget_with(info, whole)
        await self._remove(Key(info.user, info.session))
        if notes:  # another server may have deleted the others
            await self._forget_with(info, whole)

    async def _forget_with(self, info: SessionInfo, whole: bool) -> None:
        """Delete the notes that no other session of the user's has any use for.

        The user's other logs stay. A budget's account, for one, must outlast their sessions.

        Args:
            whole: Also those that they have outside any scope.
        """
        user, is_last = info.user, await self._is_last(info, {})
        logs = await user_logs.listed(self.store, user)
        for log in logs:
            if log.part == "notes" and self._reaches(log):
                is_its_own = log.tenant.items() <= info.labels.items()
                if is_last or (is_its_own and await self._is_last(info, log.tenant)):
                    await self.store.delete(log.key(user))
        if is_last:
            if whole:
                await self.store.delete(Key.of_user(user, "notes"))
            if not any([(await self.store.read(log.key(user), 0, 0)).version for log in logs]):
                await user_logs.drop_list(self.store, user)

    async def _is_last(self, info: SessionInfo, labels: dict[str, str]) -> bool:
        """Whether the user has no session with these labels but this one."""
        listed = await self._logs.unscoped.find(Query(info.user, labels=labels, limit=2))
        return all(other.session == info.session for other in listed)

    async def _is_still_old(self, listed: SessionInfo, version: int, cutoff: float) -> bool:
        """Whether a session that was listed as idle since before `cutoff` has stayed so."""
        page = await self.store.read(Key(listed.user, listed.session), version - 1, 1)
        with suppress(StoreError):
            if page.entries and decode(page.entries[0]).at < cutoff:
                return True
        # The entry may be damaged, or come from a worker whose clock is wrong. The list decides.
        return await is_still_listed(self.store, listed)
