"""The list of the logs that a user has within scopes, by which export and erasure find them."""

from contextlib import suppress

import msgspec

from turnlog.errors import Conflict
from turnlog.log.logs import read_stored
from turnlog.session.messages import Record, new_id
from turnlog.stores.protocol import Batch, Key, Store

_LIST = "scoped_logs"


class UserLog(Record, frozen=True):
    """A log that outlasts a user's sessions, such as their notes, in one tenant."""

    part: str
    tenant: dict[str, str]

    def key(self, user: str) -> Key:
        """Where this user has it."""
        return Key.of_user(user, self.part, self.tenant)


async def listed(store: Store, user: str) -> list[UserLog]:
    """The logs that the user has been given within scopes. Some may be empty, or erased."""
    entries = await read_stored(store, Key.of_user(user, _LIST))
    return [msgspec.json.decode(entry, type=UserLog) for entry in entries]


async def drop_list(store: Store, user: str) -> None:
    """Delete the list itself, once its logs are gone."""
    await store.delete(Key.of_user(user, _LIST))


async def enlist(store: Store, user: str, log: UserLog) -> Key:
    """The key of a log that is about to be written, once it is on the user's list."""
    key = Key.of_user(user, _LIST)
    while log.tenant and log not in (logs := await listed(store, user)):
        log_id = (await store.read(key, 0, 0)).log_id or new_id("log")
        with suppress(Conflict):
            await store.append(key, Batch(log_id, len(logs), [msgspec.json.encode(log)]))
    return log.key(user)
