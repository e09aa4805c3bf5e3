"""The list of the logs that a user has within scopes, by which export and erasure find them."""

from collections.abc import Collection
from contextlib import suppress

import msgspec

from turnlog.errors import Conflict, InvalidInput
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


_STRUCK = UserLog("erased", {})  # keeps the place of one that is off the list


async def listed(store: Store, user: str) -> list[UserLog]:
    """The logs that the user has been given within scopes. Some may be empty, or erased."""
    return [log for log in await _places(store, user) if log != _STRUCK]


async def strike(store: Store, user: str, logs: Collection[UserLog]) -> None:
    """Take logs that are gone off the list, which would still say that their tenant had the user.

    A store with no `overwrite` keeps them until the whole list is dropped.
    """
    key, struck = Key.of_user(user, _LIST), msgspec.json.encode(_STRUCK)
    with suppress(InvalidInput):
        while log_id := (await store.read(key, 0, 0)).log_id:
            places = await _places(store, user)
            if not (blanks := {n: struck for n, log in enumerate(places, 1) if log in logs}):
                return
            with suppress(Conflict):
                await store.overwrite(key, Batch(log_id, len(places), []), blanks)


async def drop_list(store: Store, user: str) -> None:
    """Delete the list itself, once its logs are gone."""
    await store.delete(Key.of_user(user, _LIST))


async def enlist(store: Store, user: str, log: UserLog) -> Key:
    """The key of a log that is about to be written, once it is on the user's list."""
    key = Key.of_user(user, _LIST)
    while log.tenant and log not in (logs := await _places(store, user)):
        log_id = (await store.read(key, 0, 0)).log_id or new_id("log")
        with suppress(Conflict):
            await store.append(key, Batch(log_id, len(logs), [msgspec.json.encode(log)]))
    return log.key(user)


async def _places(store: Store, user: str) -> list[UserLog]:
    entries = await read_stored(store, Key.of_user(user, _LIST))
    return [msgspec.json.decode(entry, type=UserLog) for entry in entries]
