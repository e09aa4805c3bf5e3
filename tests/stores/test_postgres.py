"""What is particular to Postgres."""

import asyncio
import re

import asyncpg
import pytest

from tests.stores.logs import KEY, entries, until, write
from turnlog.errors import InvalidInput, StoreError
from turnlog.stores import Batch, Key, Query
from turnlog.stores.changes import Acknowledgement, Reader
from turnlog.stores.keys import session_id


@pytest.fixture
def schema(postgres_url):
    """The schema of the store's tables, which is also the name of its role."""
    return re.search(r"//(\w+)", postgres_url)[1]


async def test_a_newer_schema_is_refused(postgres_server, postgres_url, schema, connect):
    await write(connect(postgres_url))
    postgres_server.sql(f"UPDATE {schema}.turnlog_schema SET version = 2")
    with pytest.raises(StoreError, match=r"schema version 2.*Upgrade turnlog"):
        await entries(connect(postgres_url))


async def test_no_row_outlives_its_session(postgres_server, postgres_url, schema, connect):
    store = connect(postgres_url)
    await write(store)
    await store.lease(KEY, "writer", 600)
    await store.delete(KEY)
    await store.lease(Key("ada", "never written"), "writer", 600)
    await store.renew(Key("ada", "never written"), "writer", 0)
    for table in "logs", "entries", "leases", "sessions":
        assert postgres_server.sql(f"SELECT count(*) FROM {schema}.turnlog_{table}") == "0"


@pytest.mark.parametrize("writers", [1, 12])
async def test_writes_are_synced_and_ordered_whatever_the_defaults(
    postgres_server, postgres_url, schema, connect, writers
):
    postgres_server.sql(
        f"ALTER ROLE {schema} SET synchronous_commit = off;"
        f"ALTER ROLE {schema} SET default_transaction_isolation = serializable"
    )
    store = connect(postgres_url)
    await entries(store)
    postgres_server.sql(
        f"ALTER TABLE {schema}.turnlog_entries ADD settings text DEFAULT "
        "current_setting('synchronous_commit') || ', ' || current_setting('transaction_isolation')"
    )
    await asyncio.gather(*(write(store, Key("ada", str(number))) for number in range(writers)))
    settings = postgres_server.sql(f"SELECT DISTINCT settings FROM {schema}.turnlog_entries")
    assert settings == "on, read committed"


@pytest.mark.parametrize(
    "options",
    [
        "connect_timeout=30",
        "connect_timeout=0&ssl=false&client_encoding=utf8&fallback_application_name=shop",
        "pgbouncer=true&connection_limit=1&pool_timeout=20&supa=base-pooler.x",
        "keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=5",
        "sslmode=prefer&channel_binding=prefer&gssencmode=disable&tcp_user_timeout=9000&sslsni=1",
        "options=-c%20statement_timeout%3D9000&target_session_attrs=read-write",
    ],
)
async def test_the_url_may_carry_what_hosted_services_print(postgres_url, connect, options):
    store = connect(f"{postgres_url}?{options}")
    await write(store)
    assert await entries(store) == [b"entry"]


@pytest.mark.parametrize(
    "option", ["channel_binding=require", "gssencmode=require", "require_auth=scram-sha-256"]
)
def test_a_safeguard_that_cannot_be_honoured_is_named(postgres_url, connect, option):
    with pytest.raises(InvalidInput, match=f"{option} .*cannot be honoured.*verify-full"):
        connect(f"{postgres_url}?sslmode=require&{option}")


@pytest.mark.parametrize(
    ("option", "cause"), [("sslrootcert=system", "rejected SSL"), ("pgbounce=1", "pgbounce.*URL")]
)
async def test_an_option_that_the_server_cannot_meet(postgres_url, connect, option, cause):
    with pytest.raises(StoreError, match=cause):
        await entries(connect(f"{postgres_url}?{option}"))


async def test_a_store_waits_for_connections_that_another_has_to_spare(
    postgres_server, postgres_url, schema, connect, monkeypatch
):
    monkeypatch.setattr("turnlog.stores.pool.SPARE_SECONDS", 0)
    postgres_server.sql(f"ALTER ROLE {schema} CONNECTION LIMIT 4")
    first, second = connect(postgres_url), connect(postgres_url + "?timeout=60")
    await asyncio.gather(*(write(first, Key("ada", str(number))) for number in range(30)))
    await write(second)
    assert len(await second.sessions(Query())) == 31


async def test_the_url_can_choose_a_schema(postgres_server, connect):
    postgres_server.sql("CREATE SCHEMA chosen")
    await write(connect(f"{postgres_server.url}/postgres?search_path=chosen&connections=1"))
    assert postgres_server.sql("SELECT count(*) FROM chosen.turnlog_entries") == "1"


async def test_a_watcher_renews_its_request_for_notifications(
    postgres_server, postgres_url, schema, connect
):
    writer, woken = connect(postgres_url), asyncio.Event()
    await write(writer)
    stop = connect(postgres_url + "?timeout=0.3").watch(KEY, woken.set)

    async def asked():
        return postgres_server.sql(f"SELECT count(*) FROM {schema}.turnlog_watched") == "1"

    await until(asked)
    postgres_server.sql(f"DELETE FROM {schema}.turnlog_watched")
    await until(asked)
    await asyncio.sleep(0)
    woken.clear()
    await write(writer)
    await woken.wait()
    stop()


@pytest.mark.parametrize("is_released", [False, True])
async def test_a_renewal_holds_no_lease_while_it_waits_for_another(
    postgres_url, connect, is_released
):
    store = connect(postgres_url)
    first, last = sorted((Key("ada", name) for name in "ab"), key=session_id)
    for key in first, last:
        await store.lease(key, "writer", 600)
    batch = await asyncpg.connect(postgres_url)
    try:
        async with batch.transaction():
            locking = (
                "DELETE FROM turnlog_leases"
                if is_released
                else "UPDATE turnlog_leases SET owner = owner"
            )
            await batch.execute(f"{locking} WHERE session = $1", session_id(last))
            leases = [(first, "writer"), (last, "writer"), (first, "another")]
            renewing = asyncio.create_task(store.renew_many(leases, 7200))
            renewed = "SELECT TRUE FROM turnlog_leases WHERE expires > now() + '1 hour' FOR UPDATE"
            await until(lambda: batch.fetchval(renewed))
        assert await renewing == [True, not is_released, False]
        assert len(await batch.fetch(renewed)) == 2 - is_released
    finally:
        await batch.close()


async def test_only_one_renewal_waits_for_a_locked_lease(postgres_url, connect):
    store = connect(postgres_url)
    await store.lease(KEY, "writer", 600)
    batch = await asyncpg.connect(postgres_url)
    try:
        async with batch.transaction():
            await batch.execute("UPDATE turnlog_leases SET owner = owner")
            rounds = [asyncio.create_task(store.renew_many([(KEY, "writer")], 60)) for _ in "ab"]
            done, waiting = await asyncio.wait(
                rounds, timeout=9, return_when=asyncio.FIRST_COMPLETED
            )
            assert len(done) == len(waiting) == 1
        assert await asyncio.gather(*rounds) == [[True], [True]]
    finally:
        await batch.close()


async def test_two_batches_of_appends_and_a_reader_of_the_feed_do_not_deadlock(
    postgres_server, postgres_url, schema, connect
):
    """A few appends are made one by one, and more as a set. The server breaks no cycle here."""
    postgres_server.sql(f"ALTER ROLE {schema} SET deadlock_timeout = '1h'")
    few, many, feed = connect(postgres_url), connect(postgres_url), connect(postgres_url).changes()
    reader = await feed.register(Reader("reader", 0.0, False))
    a, b, c, d, e = keys = sorted((Key("ada", name) for name in "abcde"), key=session_id)
    for key in keys:
        await write(few, key)
    read = [Acknowledgement(session_id(key), 0, "", True, False) for key in (a, b)]

    def append(store, *keys):
        batches = (Batch("log", 0 if key.part else 1, [b"more"]) for key in keys)
        return asyncio.gather(*map(store.append, keys, batches))

    async def all_wait():
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND usename"
        return postgres_server.sql(f"{waiting} = '{schema}'") == str(len(work))

    other, work = await asyncpg.connect(postgres_url), []
    try:
        async with other.transaction():
            await other.execute(
                "SELECT FROM turnlog_feed WHERE session = $1 FOR UPDATE", read[0].id
            )
            for begin in (
                lambda: asyncio.create_task(feed.acknowledge(reader, read)),
                lambda: append(many, a, c, d, e),
                lambda: append(few, b, c.sibling("inbox")),
            ):
                work.append(begin())
                await until(all_wait)
        await asyncio.gather(*work)
    finally:
        await other.close()
    assert [await entries(few, key) for key in keys] == [[b"entry", b"more"]] * 5
