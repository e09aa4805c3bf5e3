"""Choosing a store by its URL."""

import subprocess
import sys
import traceback

import pytest

from tests.stores.logs import entries, write
from turnlog import stores
from turnlog.errors import InvalidInput
from turnlog.stores import open_store


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("memory://", "MemoryStore"),
        ("sqlite:///a.db", "SQLiteStore"),
        (" REDIS://:secret@127.0.0.1:1/2\n", "RedisStore"),
        ("rediss://127.0.0.1:1?durable=False&expire=1.5&prefix=a", "RedisStore"),
        ("postgres://me:secret@127.0.0.1:1/db", "PostgresStore"),
        ("postgresql://me:secret@127.0.0.1:1,127.0.0.1:2/db?timeout=3", "PostgresStore"),
        ("postgresql+asyncpg://me:secret@127.0.0.1:1/db", "PostgresStore"),
        ("postgresql://me:secret@[::1]:2/db", "PostgresStore"),
        ("postgresql:///db?host=/nowhere&password=secret", "PostgresStore"),
    ],
)
def test_a_url_names_a_store_and_touches_nothing(url, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store(url)
    assert type(store) is getattr(stores, name)
    assert open_store(store) is store
    assert "secret" not in repr(store)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "not a URL"),
        ("me:secret@127.0.0.1", "not a URL"),
        ("mysql://me:secret@127.0.0.1", "unknown scheme 'mysql'"),
        ("sqlite://a.db", "three slashes"),
        ("sqlite:///", "names no file"),
        ("sqlite:///:memory:", "memory://"),
        ("redis://:secret/x@127.0.0.1", "percent-encode"),
        ("postgres://me:12#secret@127.0.0.1", "percent-encode"),
        ("postgres://me:secret", "port"),
        ("redis://:secret@127.0.0.1?expire=soon", "expire='soon'"),
        ("redis://:secret@127.0.0.1?expire=0", "positive"),
        ("redis://:secret@127.0.0.1?timeout=nan", "positive"),
        ("redis://:secret@127.0.0.1?durable=maybe", "true or false"),
        ("redis://:secret@127.0.0.1?prefix={a}", "braces"),
        ("redis://:secret@127.0.0.1/staging", "must be a number"),
        ("redis://:secret@127.0.0.1?prefx=a", "prefx"),
        (b"redis://:secret@127.0.0.1", "bytes"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        open_store(url)
    assert "secret" not in "".join(traceback.format_exception(raised.value))


async def test_the_default_is_the_environments(monkeypatch):
    monkeypatch.setenv("TURNLOG_STORE", "memory://")
    assert isinstance(open_store(), stores.MemoryStore)
    monkeypatch.setenv("TURNLOG_STORE", "sessions.db")
    with pytest.raises(InvalidInput, match="TURNLOG_STORE"):
        open_store()


async def test_the_last_default_is_private_and_out_of_git(tmp_path, monkeypatch, connect):
    monkeypatch.setenv("TURNLOG_STORE", "")
    monkeypatch.chdir(tmp_path)
    store = connect(None)
    monkeypatch.chdir("/")
    await write(store)
    assert await entries(store) == [b"entry"]
    folder = tmp_path / ".turnlog"
    assert (folder / ".gitignore").read_text() == "*\n"
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.glob("*.db*")]}
    files = dict.fromkeys(["sessions.db", "sessions.db-wal", "sessions.db-shm"], 0o600)
    assert modes == {".turnlog": 0o700, **files}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_importing_loads_no_driver():
    code = "import sys, turnlog.stores; print({'sqlite3', 'redis', 'asyncpg'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


@pytest.mark.parametrize(("driver", "extra"), [("redis", "redis"), ("asyncpg", "postgres")])
def test_a_missing_driver_names_its_extra(driver, extra):
    code = f"import sys, turnlog.stores as s; sys.modules[{driver!r}] = None; "
    assert f"turnlog[{extra}]" in python(code + f"s.open_store('{extra}://127.0.0.1:1')").stderr
