"""Deleting what has been kept for long enough."""

import logging
from contextlib import suppress

from turnlog.errors import InvalidInput, SessionBusy, StoreError
from turnlog.log import user_logs
from turnlog.session.entries import decode
from turnlog.stores.listing import is_still_listed
from turnlog.stores.protocol import Key, Query, SessionInfo
from turnlog.verbs.privacy import Privacy, Progress

logger = logging.getLogger("turnlog")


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
        async for info in self._logs.scan(query):
            if (waiting or info.due is None) and await self._expire(info, cutoff, notes):
                count += 1
                if progress:
                    progress(count)
        try:
            if count:
                await self._clear_traces()
        except StoreError as error:  # as on a full disk, where pruning is the way to make room
            logger.warning("Scraps of the deleted sessions may remain in the store: %s", error)
        return count

    async def _expire(self, info: SessionInfo, cutoff: float, notes: bool) -> bool:
        key = Key(info.user, info.session)
        with suppress(SessionBusy):
            async with self._holding(key, 0) as page:
                if not (page.version and await self._is_still_old(info, page.version, cutoff)):
                    return False
                # The notes go first: without the session, nothing would lead back to them.
                if notes:
                    await self._forget_with(info)
                await self._remove(key)
                if notes:  # another server may have deleted the others
                    await self._forget_with(info)
                return True
        return False

    async def _forget_with(self, info: SessionInfo) -> None:
        """Delete the notes that no other session of the user's has any use for.

        The user's other logs stay. A budget's account, for one, must outlast their sessions.
        """
        user, is_last = info.user, await self._is_last(info, {})
        logs = await user_logs.listed(self.store, user)
        for log in logs:
            if log.part == "notes" and self._reaches(log):
                is_its_own = log.tenant.items() <= info.labels.items()
                if is_last or (is_its_own and await self._is_last(info, log.tenant)):
                    await self.store.delete(log.key(user))
        if is_last:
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
