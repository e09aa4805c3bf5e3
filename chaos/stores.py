"""The stores as workers open them: impatient, and for one round with their fencing removed."""

from turnlog import Conflict
from turnlog.stores import Batch, Key, PostgresStore, RedisStore, SQLiteStore, Store


class Unfenced:
    """Lets a writer that lost its lease go on, and puts its entries at the end of the log."""

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        await super().renew(key, owner, seconds)
        return True

    async def append(self, key: Key, batch: Batch) -> int | None:
        while True:
            try:
                return await super().append(key, batch)
            except Conflict:
                page = await self.read(key, 0, 0)
                log_id = page.log_id or batch.log_id
                batch = batch.replace(log_id=log_id, expected=page.version, owner=None)


def connect(url: str, *, timeout: float, fenced: bool = True) -> Store:
    """The store at `url`."""
    scheme, _, path = url.partition("://")
    kind = {"sqlite": SQLiteStore, "redis": RedisStore, "postgresql": PostgresStore}[scheme]
    if not fenced:
        kind = type(f"Unfenced{kind.__name__}", (Unfenced, kind), {})
    if scheme == "sqlite":
        return kind(path[1:], timeout=timeout)
    return kind(f"{url}{'&' if '?' in url else '?'}timeout={timeout}&connections=2")
