"""What is particular to a file."""

import asyncio
import fcntl
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.stores.logs import KEY, entries, grown, write
from turnlog.errors import Conflict, StoreError
from turnlog.stores import Batch, Key, SQLiteStore


@pytest.fixture
async def store(tmp_path, connect):
    store = connect(SQLiteStore(tmp_path / "new" / "sessions.db"))
    await write(store)
    return store


@pytest.fixture
def outsider(store):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        yield db


async def test_no_commit_runs_beside_another_processs_checkpoint(store, connect):
    with store.path.with_name("sessions.db-wal").open("rb") as wal:
        fcntl.flock(wal, fcntl.LOCK_EX)
        patient = asyncio.create_task(store.append(KEY, Batch("log", 1, [b"patient"])))
        with pytest.raises(StoreError, match="Another process has held"):
            await write(connect(SQLiteStore(store.path, timeout=0.1)))
        assert await entries(store) == [b"entry"]
    await patient
    assert await entries(store) == [b"entry", b"patient"]


async def test_a_held_file_fails_writes_in_time_and_still_serves_reads(store, outsider, connect):
    outsider.execute("BEGIN IMMEDIATE")
    patient = asyncio.create_task(store.append(KEY, Batch("log", 1, [b"patient"])))
    with pytest.raises(StoreError, match=r"Another process has held .*sessions.db for 0.1 s"):
        await write(connect(SQLiteStore(store.path, timeout=0.1)))
    assert await entries(store) == [b"entry"]
    assert not patient.done()
    outsider.execute("COMMIT")
    await patient
    assert await entries(store) == [b"entry", b"patient"]


async def test_a_write_is_tried_again_though_its_pause_is_over_before_it_begins(
    store, outsider, connect, monkeypatch
):
    monkeypatch.setattr("turnlog.stores.sqlite.worker._RETRY_SECONDS", 1e-9)  # as if preempted
    outsider.execute("BEGIN IMMEDIATE")
    for _ in range(5):
        with pytest.raises(StoreError, match="Another process has held"):
            await write(connect(SQLiteStore(store.path, timeout=0.05)))


async def test_a_failure_in_a_shared_commit_stays_with_its_own_append(store, outsider):
    outsider.execute(
        "CREATE TRIGGER fault BEFORE INSERT ON turnlog_entries WHEN new.body = x'00' "
        "BEGIN SELECT raise(ABORT, 'a fault'); END"
    )
    batches = [(0, [b"a"]), (0, [b"half", b"\0"]), (7, [b"stale"]), (0, [b"b"])]
    keys = [Key("bob", str(number)) for number in range(4)]
    outsider.execute("BEGIN IMMEDIATE")
    appends = [store.append(key, Batch("log", *b)) for key, b in zip(keys, batches, strict=True)]
    outcomes = asyncio.gather(*appends, return_exceptions=True)
    await asyncio.sleep(0)
    outsider.execute("COMMIT")
    assert [type(outcome) for outcome in await outcomes] == [int, StoreError, Conflict, int]
    assert [await entries(store, key) for key in keys] == [[b"a"], [], [], [b"b"]]


async def test_a_watcher_wakes_even_if_the_record_of_its_change_is_gone(store, outsider):
    woken = asyncio.Event()
    stop = store.watch(KEY, woken.set)
    await woken.wait()
    woken.clear()
    outsider.execute("INSERT INTO turnlog_changes VALUES (100000, 'another log')")
    await woken.wait()
    stop()


async def test_the_record_of_changes_is_bounded(store, outsider):
    keys = [Key("bob", str(number)) for number in range(6000)]
    appends = (store.append(key, Batch("log", 0, [b"a"])) for key in keys)
    await asyncio.gather(grown(store, keys[0], 1), *appends)
    [(kept, leases)] = outsider.execute(
        "SELECT count(*), (SELECT count(*) FROM turnlog_leases) FROM turnlog_changes"
    )
    assert (kept < 5000, leases) == (True, 0)


async def test_a_deleted_session_is_gone_from_the_file(store):
    await write(store, entry=b"confidential" * 2000)
    await store.aclose()  # Now it is in the file itself, and the next entry in the WAL.
    await write(store, entry=b"confidential")
    await store.delete(KEY)
    search = ["grep", "-rl", "confidential", store.path.parent]  # Opening it here would unlock it.
    assert subprocess.run(search, capture_output=True).stdout == b""


@pytest.mark.parametrize(("size", "appends"), [(10, 100), (100_000, 30), (2_000_000, 3)])
async def test_the_headroom_keeps_up_with_the_database(store, outsider, size, appends):
    headroom = store.path.with_name("sessions-turnlog.headroom")
    for _ in range(appends):
        await write(store, entry=bytes(size))
        [(pages, page)] = outsider.execute("SELECT * FROM pragma_page_count, pragma_page_size")
        assert headroom.stat().st_size >= pages * page * 3 // 4


async def test_the_wal_grows_in_steps_and_holds_every_commit_after_a_crash(
    store, tmp_path, connect
):
    written, sizes = [b"%d" % number * 2000 for number in range(30)], set()
    for entry in written:
        await write(store, entry=entry)
        sizes.add(store.path.with_name("sessions.db-wal").stat().st_size)
    assert len(sizes) < 10
    subprocess.run(["cp", store.path, f"{store.path}-wal", tmp_path], check=True)
    assert await entries(connect(SQLiteStore(tmp_path / "sessions.db"))) == [b"entry", *written]


async def test_a_newer_schema_is_refused(store, outsider):
    outsider.execute("UPDATE turnlog_schema SET version = 2")
    await store.aclose()
    with pytest.raises(StoreError, match=r"schema version 2.*Upgrade turnlog"):
        await entries(store)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("notes.txt", "not a database"), ("notes.txt/a.db", "exists"), (".", "open")],
)
async def test_a_path_that_cannot_be_used_is_named(tmp_path, connect, name, cause):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    with pytest.raises(StoreError, match=f"{tmp_path.name}.*{cause}"):
        await write(connect(SQLiteStore(tmp_path / name)))
    assert (tmp_path / "notes.txt").read_text() == "Not a database. " * 20
