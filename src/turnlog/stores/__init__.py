"""Where sessions live: the protocol, the four built-in stores, and `open_store` for their URLs."""

import os
from typing import TYPE_CHECKING

from turnlog.stores import urls
from turnlog.stores.encrypted import Encrypted
from turnlog.stores.keyring import Keyring
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store

if TYPE_CHECKING:
    from turnlog.stores.memory import MemoryStore
    from turnlog.stores.postgres import PostgresStore
    from turnlog.stores.redis import RedisStore
    from turnlog.stores.sqlite import SQLiteStore

__all__ = [
    "Batch",
    "Encrypted",
    "Key",
    "MemoryStore",
    "Page",
    "PostgresStore",
    "Query",
    "RedisStore",
    "SQLiteStore",
    "SessionInfo",
    "Store",
    "open_store",
]


def open_store(store: str | Store | None = None) -> Store:
    """Open a store by its URL. Nothing is created or connected until it is used.

    If `TURNLOG_KEYS` is set, a built-in store is `Encrypted` with the keys that it lists.

    Args:
        store: A URL or a store. The default is the URL in `TURNLOG_STORE`, or else SQLite in
            `.turnlog/`.

    Returns:
        The store.

    Raises:
        InvalidInput: The URL names no kind of store.
        MissingExtra: The store's driver is not installed.
    """
    if store is not None:
        opened = urls.store_at(store)
    elif url := os.environ.get("TURNLOG_STORE", "").strip():
        opened = urls.store_at(url, "TURNLOG_STORE")
    else:
        opened = urls.load("SQLiteStore")
    keys = os.environ.get("TURNLOG_KEYS")
    if keys is None or opened.encrypts is not False:
        return opened
    return Encrypted(opened, Keyring(keys.replace(",", " ").split(), "TURNLOG_KEYS"))


if not TYPE_CHECKING:
    __getattr__ = urls.store_class
