"""What is particular to Postgres."""

import asyncio
import re

import pytest

from tests.stores.logs import KEY, entries, until, write
from turnlog.errors import StoreError
from turnlog.stores import Key, Query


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


async def test_writes_are_synced_and_ordered_whatever_the_defaults(
    postgres_server, postgres_url, schema, connect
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
    await write(store)
    settings = postgres_server.sql(f"SELECT settings FROM {schema}.turnlog_entries")
    assert settings == "on, read committed"


async def test_the_url_may_carry_libpqs_connect_timeout(postgres_url, connect):
    assert await connect(f"{postgres_url}?connect_timeout=30").sessions(Query()) == []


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
