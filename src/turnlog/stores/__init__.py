"""Where sessions live: the protocol, the four built-in stores, and `open_store` for their URLs."""

import importlib
import os
import re
from typing import TYPE_CHECKING

from turnlog.errors import InvalidInput
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store

if TYPE_CHECKING:
    from turnlog.stores.memory import MemoryStore
    from turnlog.stores.postgres import PostgresStore
    from turnlog.stores.redis import RedisStore
    from turnlog.stores.sqlite import SQLiteStore

__all__ = [
    "Batch",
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

_MODULES = {
    "MemoryStore": "memory",
    "SQLiteStore": "sqlite",
    "RedisStore": "redis",
    "PostgresStore": "postgres",
}
_CHOICES = 'Use "memory://", "sqlite:///" + path, "redis://…", "rediss://…" or "postgresql://…".'


def open_store(store: str | Store | None = None) -> Store:
    """The store that a URL names. Nothing is created or connected until it is used.

    Args:
        store: A URL, or a store, which is returned as it is. The default is the URL in
            `TURNLOG_STORE`, or else SQLite in `.turnlog/`.
    """
    if isinstance(store, Store):
        return store
    if store is None:
        if url := os.environ.get("TURNLOG_STORE", "").strip():
            return _open_url(url, "TURNLOG_STORE")
        return _load("SQLiteStore")
    if not isinstance(store, str):
        raise InvalidInput(f"store is a {type(store).__name__}, not a URL or a Store. {_CHOICES}")
    return _open_url(store.strip(), "store")


def _open_url(url: str, source: str) -> Store:
    # No error repeats more than the scheme: the rest of a mistyped URL may hold a password.
    parts = re.fullmatch(r"([\w+.-]+)://(.*)", url, re.DOTALL)
    if parts is None:
        raise InvalidInput(f"{source} is not a URL. {_CHOICES}")
    match parts[1].lower(), parts[2]:
        case "memory", _:
            return _load("MemoryStore")
        case "sqlite", rest if rest.startswith("/"):
            return _load("SQLiteStore", rest[1:])
        case "sqlite", _:
            raise InvalidInput(f'{source} needs three slashes before the path: "sqlite:///" + path')
        case "redis" | "rediss" as scheme, rest:
            return _load("RedisStore", f"{scheme}://{rest}")
        case "postgresql" | "postgres" | "postgresql+asyncpg", rest:
            return _load("PostgresStore", f"postgresql://{rest}")
    raise InvalidInput(f"{source} has the unknown scheme {parts[1]!r}. {_CHOICES}")


def _load(name: str, *arguments: str) -> Store:
    return _store_class(name)(*arguments)


def _store_class(name: str) -> type[Store]:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found: type[Store] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found


if not TYPE_CHECKING:
    __getattr__ = _store_class
