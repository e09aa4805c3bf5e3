"""Which built-in store a URL names. A store's module is imported only when it is needed."""

import importlib
import re

from turnlog.errors import InvalidInput
from turnlog.stores.protocol import Store

BUILT_IN = {
    "MemoryStore": "memory",
    "SQLiteStore": "sqlite",
    "RedisStore": "redis",
    "PostgresStore": "postgres",
}
_CHOICES = 'Use "memory://", "sqlite:///" + path, "redis://…", "rediss://…" or "postgresql://…".'


def store_at(url: str | Store, source: str = "store") -> Store:
    """The store that a URL names, or the store that is given. Errors call the URL `source`."""
    if isinstance(url, Store):
        return url
    if not isinstance(url, str):
        raise InvalidInput(f"{source} is a {type(url).__name__}, not a URL or a Store. {_CHOICES}")
    # No error repeats more than the scheme: the rest of a mistyped URL may hold a password.
    parts = re.fullmatch(r"([\w+.-]+)://(.*)", url.strip(), re.DOTALL)
    if parts is None:
        raise InvalidInput(f"{source} is not a URL. {_CHOICES}")
    match parts[1].lower(), parts[2]:
        case "memory", _:
            return load("MemoryStore")
        case "sqlite", rest if rest.startswith("/"):
            return load("SQLiteStore", rest[1:])
        case "sqlite", _:
            raise InvalidInput(f'{source} needs three slashes before the path: "sqlite:///" + path')
        case "redis" | "rediss" as scheme, rest:
            return load("RedisStore", f"{scheme}://{rest}")
        case "postgresql" | "postgres" | "postgresql+asyncpg", rest:
            return load("PostgresStore", f"postgresql://{rest}")
    raise InvalidInput(f"{source} has the unknown scheme {parts[1]!r}. {_CHOICES}")


def load(name: str, *arguments: str) -> Store:
    """A new store of the built-in class with this name."""
    return store_class(name)(*arguments)


def store_class(name: str) -> type[Store]:
    """The built-in class with this name."""
    if name not in BUILT_IN:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__package__}.{BUILT_IN[name]}")
    found: type[Store] = getattr(module, name)
    return found
