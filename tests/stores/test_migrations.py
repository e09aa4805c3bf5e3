"""The SQL stores' tables: how they are brought up to date, and when they are left alone."""

import importlib
import re
import sqlite3
from contextlib import aclosing, closing

import pytest
from click.testing import CliRunner

from tests.stores.logs import entries, write
from tests.stores.processes import together
from turnlog import StoreError
from turnlog.cli import main
from turnlog.stores import open_store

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


def steps_of(url):
    module = "sqlite.file" if url.startswith("sqlite") else "postgres.schema"
    return importlib.import_module(f"turnlog.stores.{module}").STEPS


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
