"""The stores as workers open them: impatient, watched, and for one round with no fencing."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from chaos.ledger import Abandoned, Ledger
from turnlog import Conflict
from turnlog.session.entries import Settled, Started, Waited, decode
from turnlog.stores import Batch, Key, Page, PostgresStore, RedisStore, SQLiteStore, Store


class Unfenced:
    """Lets a writer that lost its lease go on, and puts its entries at the end of the log."""

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        await super().renew(key, owner, seconds)
        return True

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        return [True for _ in await super().renew_many(leases, seconds)]

    async def append(self, key: Key, batch: Batch) -> int | None:
        while True:
            try:
                return await super().append(key, batch)
            except Conflict:
                page = await self.read(key, 0, 0)
                log_id = page.log_id or batch.log_id
                batch = batch.replace(log_id=log_id, expected=page.version, owner=None)


@dataclass
class _Writer:
    session: str
    calls: set[str] = field(default_factory=set)
    refused: bool = False  # its latest append
    replaced: bool = False


class Witness:
    """Notes the calls that a writer leaves open, unless the store told it that it was replaced."""

    ledger: Ledger
    writers: dict[str | None, _Writer]
    checks_mail = True

    async def acquire(self, key: Key, owner: str, *terms: float) -> Page | None:
        if page := await super().acquire(key, owner, *terms):
            for other in [o for o, w in self.writers.items() if w.session == key.session]:
                self._gone(other, "took its own lease")
            self.writers[owner] = _Writer(key.session)
        return page

    async def append(self, key: Key, batch: Batch) -> int | None:
        writer = self.writers.get(batch.owner)
        if writer is None or key.part.endswith("snapshot"):
            return await super().append(key, batch)
        entries = list(map(decode, batch.entries))
        results = [entry.result for entry in entries if isinstance(entry, Settled)]
        writer.calls |= {e.id for e in entries if isinstance(e, Started) and not e.child}
        writer.calls -= {r.id for r in results if r.status == "unknown"}  # a cancel cut them off
        try:
            inbox_version = await super().append(key, batch)
        except Conflict:
            writer.refused = batch.mail is None  # or else it is sent again
            raise
        writer.calls -= {entry.id for entry in entries if isinstance(entry, Settled | Waited)}
        writer.refused = False  # an earlier refusal was of a repeat whose first reply was lost
        if batch.release:
            self._gone(batch.owner, "ended the run")
        return inbox_version

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        if not seconds:
            self._gone(owner, f"gave the lease up after {sys.exception()!r}")
        return self._heard(owner, await super().renew(key, owner, seconds))

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        held = await super().renew_many(leases, seconds)
        return [self._heard(owner, ours) for (_, owner), ours in zip(leases, held, strict=True)]

    def _heard(self, owner: str, held: bool) -> bool:
        if not held and (writer := self.writers.get(owner)):
            writer.replaced = True
        return held

    def _gone(self, owner: str | None, how: str) -> None:
        writer = self.writers.pop(owner, None)
        if writer and writer.calls and not (writer.refused or writer.replaced):
            self.ledger.note(Abandoned(sorted(writer.calls), how))


def connect(
    url: str, *, timeout: float, fenced: bool = True, ledger: Ledger | None = None
) -> Store:
    """The store at `url`. With a ledger, it notes the calls that are abandoned."""
    scheme, _, path = url.partition("://")
    kind = {"sqlite": SQLiteStore, "redis": RedisStore, "postgresql": PostgresStore}[scheme]
    if not fenced:
        kind = type(f"Unfenced{kind.__name__}", (Unfenced, kind), {})
    elif ledger:
        kind = type(kind.__name__, (Witness, kind), {"ledger": ledger, "writers": {}})
    if scheme == "sqlite":
        return kind(path[1:], timeout=timeout)
    return kind(f"{url}{'&' if '?' in url else '?'}timeout={timeout}&connections=2")
