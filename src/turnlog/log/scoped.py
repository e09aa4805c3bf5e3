"""A store's logs, less those of the sessions outside a scope. Every verb passes through here."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Sequence
from contextlib import aclosing, asynccontextmanager

from turnlog.errors import TurnlogError, UnknownSession
from turnlog.log.cache import Folded
from turnlog.log.journal import Journal
from turnlog.log.logs import Logs, unknown
from turnlog.session.labels import LabelScope
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store


class ScopedLogs(Logs):
    """To these, a session outside the scope is unknown, and its name cannot be used."""

    scope: LabelScope

    def __init__(self, whole: Logs, scope: LabelScope) -> None:
        vars(self).update(vars(whole))
        self._whole, self.scope, self.store = whole, scope, _ScopedStore(whole.store, self)

    @property
    def unscoped(self) -> Logs:
        return self._whole

    async def open(self, key: Key, *, wait: bool = True) -> Journal:
        await self.check(key)  # first, so that nobody waits for a session that is not theirs
        journal = await self._whole.open(key, wait=wait)
        try:
            if journal.state.version and not self.scope.admits(journal.state.labels, key.user):
                raise unknown(key)
            # Fixed in the log, since a worker with no scope may go on with what is written here.
            journal.label(self.scope.labels, fixed=self.scope.labels)
        except TurnlogError:
            await journal.close()
            raise
        return journal

    @asynccontextmanager
    async def reading(self, key: Key) -> AsyncIterator[Folded]:
        async with self._whole.reading(key) as log:
            if key.part:
                await self.check(key)
            elif not self.scope.admits(log.state.labels, key.user):
                raise unknown(key)
            yield log

    async def private_copy(self, key: Key) -> Folded:
        log = await super().private_copy(key)  # and then as a write within the scope will leave it
        log.state.labels = self.scope.labels | log.state.labels
        if not log.state.version:
            log.state.tenant = self.scope.labels
        return log

    async def scan(self, query: Query) -> AsyncGenerator[SessionInfo, None]:
        if not self.scope.admits(self.scope.labels | query.labels):
            return
        async with aclosing(self._whole.scan(self.narrowed(query))) as matches:
            async for info in matches:
                if self.scope.admits(info.labels, info.user):
                    yield info

    def narrowed(self, query: Query) -> Query:
        if query.user is not None and query.user == self.scope.owner:
            return query
        return query.replace(labels=query.labels | self.scope.labels)

    async def check(self, key: Key) -> str | None:
        """Raise if the key's session is outside the scope. Returns its log's id, if it has one."""
        try:
            async with self._whole.reading(key.sibling("")) as log:
                if self.scope.admits(log.state.labels, key.user):
                    return log.log_id
        except UnknownSession:
            return None
        raise unknown(key)


class _ScopedStore(Store):
    """The store as verbs use it outside a turn."""

    def __init__(self, store: Store, logs: ScopedLogs) -> None:
        self._store, self._logs, self.encrypts = store, logs, store.encrypts

    async def read(self, key: Key, after: int, limit: int) -> Page:
        page = await self._store.read(key, after, limit)
        if page.version:
            checked = await self._logs.check(key)
            if not key.part and checked != page.log_id:
                raise unknown(key)
        return page

    async def append(self, key: Key, batch: Batch) -> int | None:
        await self._logs.check(key)
        return await self._store.append(key, batch)

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        await self._logs.check(key)
        return await self._store.lease(key, owner, seconds)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        return await self._store.renew(key, owner, seconds)

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        return await self._store.renew_many(leases, seconds)

    async def delete(self, key: Key) -> None:
        await self._logs.check(key)
        await self._store.delete(key)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._logs.find(query)

    async def is_set_up(self) -> bool:
        return await self._store.is_set_up()

    def fingerprint(self) -> Hashable:
        return self._store.fingerprint()

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._store.watch(key, wake)

    async def aclose(self) -> None:
        await self._store.aclose()
