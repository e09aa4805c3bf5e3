"""An agent's static instructions and tools. A store holds them once, and logs name their digest."""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.errors import Conflict
from turnlog.session.entries import Entry, Replied, Spent
from turnlog.session.messages import Record, new_id
from turnlog.stores.protocol import Batch, Key, Store


class Static(Record, frozen=True):
    """What an agent's code says to the model, whoever the user is."""

    instructions: str = ""
    tools: tuple[dict[str, Any], ...] = ()


def digest_of(static: Static) -> str:
    """The name under which it is stored."""
    return blake2b(msgspec.json.encode(static), digest_size=12).hexdigest()


async def save(store: Store, static: Static) -> None:
    """Store it, unless the store has it already."""
    batch = Batch(new_id("log"), 0, [msgspec.json.encode(static)])
    with suppress(Conflict):
        await store.append(_key(digest_of(static)), batch)


async def named_in(store: Store, entries: Iterable[Entry | bytes]) -> dict[str, Static]:
    """Those that these entries name, by digest, as far as the store has them."""
    requests = (entry.sent for entry in entries if isinstance(entry, Replied | Spent))
    found = {}
    for digest in dict.fromkeys(sent.static for sent in requests if sent and sent.static):
        for data in (await store.read(_key(digest), 0, 1)).entries:
            with suppress(msgspec.DecodeError):
                found[digest] = msgspec.json.decode(data, type=Static)
    return found


def _key(digest: str) -> Key:
    return Key("\0static", digest, "static")  # a session with no log of its own is never listed
