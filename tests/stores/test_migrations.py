"""The SQL stores' tables: how they are brought up to date, and when they are left alone."""

import asyncio
import importlib
import math
import re
import sqlite3
from contextlib import aclosing, closing, contextmanager
from unittest.mock import AsyncMock

import pytest
from click.testing import CliRunner
from msgspec.structs import astuple

from tests.feed.reading import drained, found, said
from tests.kit import agent_of
from tests.stores.logs import entries, write
from tests.stores.processes import together
from turnlog import Approve, StoreError
from turnlog.cli import main
from turnlog.stores import PostgresStore, Store, open_store
from turnlog.stores.changes import FeedStore
from turnlog.stores.postgres import requests
from turnlog.stores.sql_changes import PostgresTracker, SQLiteTracker
from turnlog.testing import call

STEP = "CREATE TABLE turnlog_runs (one integer); INSERT INTO turnlog_runs VALUES (1);"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """The URL of an empty database, and a way to get one value from it."""
    url = request.getfixturevalue(f"{request.param}_url")

    def sql(statement):
        if request.param == "postgres":
            role = re.search(r"//(\w+)", url)[1]
            server = request.getfixturevalue("postgres_server")
            return server.sql(f"SET ROLE {role}; {statement}").splitlines()[-1]
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
            return "".join(str(value) for (value,) in db.execute(statement))

    return url, sql


def migrator_of(url):
    module = "sqlite.file" if url.startswith("sqlite") else "postgres.schema"
    return importlib.import_module(f"turnlog.stores.{module}")


def steps_of(url):
    return migrator_of(url).STEPS


async def start_with_a_new_step(barrier, _number, url):
    steps_of(url)[9999] = STEP
    async with aclosing(open_store(url)) as store:
        barrier.wait()
        return await entries(store)


async def test_a_new_step_runs_once_and_older_workers_go_on(database, connect):
    url, sql = database
    older = connect(url)
    await write(older)
    assert await together(6, start_with_a_new_step, url) == [[b"entry"]] * 6
    assert sql("SELECT count(*) FROM turnlog_runs") == "1"
    await write(older)
    assert await entries(connect(url)) == [b"entry"] * 2


async def test_a_step_that_fails_leaves_nothing_behind(database, connect, monkeypatch):
    url, sql = database
    await write(connect(url))
    monkeypatch.setitem(steps_of(url), 9999, STEP + "INSERT INTO nowhere VALUES (1);")
    with pytest.raises(StoreError, match="nowhere"):
        await entries(connect(url))
    monkeypatch.setitem(steps_of(url), 9999, STEP)
    assert await entries(connect(url)) == [b"entry"]
    assert sql("SELECT count(*) FROM turnlog_runs") == "1"


@contextmanager
def as_of_step_20(url):
    """Within the block, turnlog has no later step, and uses nothing that one adds."""

    async def acknowledge(tracker, reader, read):
        columns = [[*map(str, column)] for column in zip(*map(astuple, read), strict=True)]
        sql = "SELECT turnlog_acknowledge($1, $2, $3, $4, $5, $6)"
        await tracker._db.fetch(sql, reader.name, *columns)

    with pytest.MonkeyPatch.context() as patch:
        steps = {number: sql for number, sql in steps_of(url).items() if number <= 20}
        patch.setattr(migrator_of(url), "STEPS", steps)
        patch.setattr(PostgresStore, "checks_mail", False)
        patch.setattr(PostgresStore, "read_many", FeedStore.read_many)
        patch.setattr(PostgresStore, "renew_many", Store.renew_many)
        patch.setattr(requests, "SMALLEST_SET", math.inf)
        patch.setattr(PostgresTracker, "acknowledge", acknowledge)
        patch.setattr(SQLiteTracker, "_mark_written", AsyncMock())
        yield


async def test_a_database_of_step_20_keeps_its_sessions_marks_and_indexes(database, shop):
    url, sql = database
    with as_of_step_20(url):
        async with agent_of(call("refund", cents=5), then="Hi", tools=shop.tools, store=url) as old:
            [wait] = (await old.run("Refund me", session="waits", labels={"team": "red"})).pending
            await old.run("Read", session="known")
            await old.run("Read", session="gone")
            assert await drained(old) and await found(old, "refund") == ["waits"]
            await old.run("Unread", session="known")
            await old.delete("gone")
    assert int(sql("SELECT max(number) FROM turnlog_migrations")) <= 20

    async with agent_of(then="Done", tools=shop.tools, store=url) as new:
        events = await drained(new)
        assert said(events) == ["Unread", "Hi"]
        assert [event.session for event in events if event.type == "deleted"] == ["gone"]
        assert (await found(new, "unread"), await found(new, "read")) == (["known"], ["known"])
        assert [info.session for info in await new.sessions(labels={"team": "red"})] == ["waits"]
        crowd = [new.run("Again", session=session) for session in ("known", *"abcd")]
        await asyncio.gather(new.run(Approve(wait.id), session="waits"), *crowd)
        assert sorted(said(await drained(new))) == ["Again"] * 5 + ["Done"] * 6
        assert shop.ran == ["refund 5"]


async def test_a_worker_of_step_20_reads_all_that_is_written_after_the_later_steps(database):
    url, _ = database
    async with agent_of(store=url) as agent:
        await agent.append("Read", session="a")
        assert (said(await drained(agent)), await found(agent, "read")) == (["Read"], ["a"])
        for text in "First", "Second":
            for session in "abc":
                await agent.append(text, session=session)
            with as_of_step_20(url):
                assert sorted(await found(agent, text)) == [*"abc"]
                await agent.append("More", session="d")
                assert sorted(said(await drained(agent))) == sorted([*[text] * 3, "More"])


@pytest.mark.parametrize("command", ["sessions", "pending", "show s1", "export s1"])
def test_a_reading_command_leaves_a_database_with_no_tables_alone(database, command):
    url, sql = database
    sql("CREATE TABLE orders (id integer)")
    result = CliRunner().invoke(main, [*command.split(), "--store", url])
    assert (result.exit_code, "There is no store" in result.output) == (1, True)
    if url.startswith("sqlite"):
        assert (sql("SELECT name FROM sqlite_master"), sql("PRAGMA journal_mode")) == (
            "orders",
            "delete",
        )
    else:
        assert sql("SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()") == "1"
