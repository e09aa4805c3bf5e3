"""Copies a sample session to another store, as if it had happened earlier."""

from contextlib import suppress
from typing import Any

import msgspec

from turnlog import Conflict, Key, Store, transfer
from turnlog.log import static
from turnlog.log.logs import read_all
from turnlog.session.entries import encode
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Batch, Query


async def copy_backdated(source: Store, target: Store, key: Key, seconds: float) -> None:
    """Copy the session, unless the target has just been given it."""
    parts = await transfer.with_children(source, key, await read_all(source, key))
    for each in (await static.named_in(source, [e for p in parts.values() for e in p])).values():
        await static.save(target, each)
    [info] = [row for row in await source.sessions(Query(key.user)) if row.session == key.session]
    info = info.replace(created_at=info.created_at - seconds, updated_at=info.updated_at - seconds)
    with suppress(Conflict):
        for part, entries in reversed(parts.items()):  # the session's own log lists it, so is last
            moved = [_earlier(msgspec.json.decode(encode(entry)[1]), seconds) for entry in entries]
            data = [msgspec.json.encode(entry) for entry in moved]
            batch = Batch(new_id("log"), 0, data, info=None if part else info)
            await target.append(key.sibling(part), batch)


def _earlier(value: Any, seconds: float, name: str = "") -> Any:
    """Every time in an entry is named `at`, or ends in `_at`."""
    if isinstance(value, dict):
        return {name: _earlier(each, seconds, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_earlier(each, seconds) for each in value]
    return value - seconds if isinstance(value, float) and f"_{name}".endswith("_at") else value
