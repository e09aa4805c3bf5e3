"""One session's data is damaged behind turnlog's back. It alone may suffer."""

import re
import sqlite3
from contextlib import closing

import pytest

from tests.kit import agent_of
from tests.stores.logs import KEY, entries, write
from turnlog import InvalidInput, Sessions, StoreError, tool
from turnlog.stores import Key, Query
from turnlog.stores.keys import session_id
from turnlog.testing import call


class Vandal:
    """Changes what a store holds, as a bad restore or a careless operator would."""

    def __init__(self, url, request):
        self._url, self._kind = url, url.partition(":")[0].removesuffix("ql")
        if self._kind != "sqlite":
            self._server = request.getfixturevalue(f"{self._kind}_server")

    def garble_row(self, key):
        if self._kind == "redis":
            self._server.cli("HSET", self._hash(key), "info", "not\njson")
        else:
            self._sql(f"UPDATE turnlog_sessions SET info = 'junk' WHERE id = '{session_id(key)}'")

    def garble_entry(self, key, number):
        if self._kind == "redis":
            self._server.cli("HSET", self._hash(key), f"{number}:", "not\njson")
        else:
            self._sql(f"UPDATE turnlog_entries SET body = 'not\njson' {self._where(key, number)}")

    def remove_entry(self, key, number):
        if self._kind == "redis":
            self._server.cli("HDEL", self._hash(key), f"{number}:")
        else:
            self._sql(f"DELETE FROM turnlog_entries {self._where(key, number)}")

    def _hash(self, key):
        return self._server.cli("KEYS", f"{self._url.partition('prefix=')[2]}:*{session_id(key)}")

    def _where(self, key, number):
        log = f"(SELECT number FROM turnlog_logs WHERE session = '{session_id(key)}' AND part = '')"
        if self._kind == "sqlite":
            return f"WHERE place = {log} * {2**32} + {number}"
        return f"WHERE log = {log} AND number = {number}"

    def _sql(self, statement):
        if self._kind == "postgres":
            role = re.search(r"//(\w+)", self._url)[1]
            self._server.sql(f"SET ROLE {role}; {statement}")
            return
        with closing(sqlite3.connect(self._url.removeprefix("sqlite:///"))) as db, db:
            db.execute(statement)


@pytest.fixture
def vandal(shared_store_url, request):
    return Vandal(shared_store_url, request)


async def test_a_damaged_row_is_reported_and_leaves_no_gap_in_a_page(
    shared_store_url, connect, vandal, caplog
):
    store, keys = connect(shared_store_url), [Key("ada", str(number)) for number in range(5)]
    for key in keys:
        await write(store, key, status="waiting", due=1.0)
    for key in keys[3:]:
        vandal.garble_row(key)
    for query in Query(limit=2), Query("ada", "waiting", limit=2), Query(due=2, limit=2):
        caplog.clear()
        assert [info.session for info in await store.sessions(query)] == ["2", "1"]
        assert session_id(keys[4]) in caplog.text
    await write(store, keys[4])
    assert [info.session for info in await store.sessions(Query(limit=2))] == ["4", "2"]


async def test_a_missing_entry_leaves_the_others_in_their_places(shared_store_url, connect, vandal):
    store = connect(shared_store_url)
    for entry in b"a", b"b", b"c":
        await write(store, entry=entry)
    vandal.remove_entry(KEY, 2)
    assert await entries(store) == [b"a", b"", b"c"]


@pytest.mark.parametrize("harm", [None, Vandal.garble_entry, Vandal.remove_entry])
async def test_logs_that_are_read_together_are_as_when_read_alone(
    shared_store_url, connect, vandal, harm
):
    store, keys = connect(shared_store_url), [Key("ada", str(number)) for number in range(4)]
    for key, middle in zip(keys, (b"\0\n\xff", b"b", b"x" * 1_500_000), strict=False):
        for entry in b"a", middle, key.session.encode():
            await write(store, key, entry=entry)
    if harm:
        harm(vandal, keys[1], 2)
    starts = [(key, after) for after in (0, 1, 3, 9) for key in keys]
    for limit in 2, 200:
        alone = [await store.read(*start, limit) for start in starts]
        for page, one in zip(await store.read_many(starts, limit), alone, strict=True):
            assert (page.log_id, page.version) == (one.log_id, one.version)
            assert [*page.entries] == [*one.entries]


@pytest.mark.parametrize("harm", [Vandal.garble_entry, Vandal.remove_entry])
async def test_a_damaged_session_is_reported_and_the_verbs_go_on(
    shared_store_url, connect, vandal, caplog, harm
):
    @tool(approval=True)
    def refund() -> str: ...

    store = connect(shared_store_url)
    agent = agent_of(then=call("refund"), tools=[refund], store=store)
    for name in "before", "damaged", "after":
        await agent.run("Refund me", session=name)
        await agent.append("One", "Two", session=f"idle {name}")
    whole = (await agent.export("damaged")).splitlines()
    for name in "damaged", "idle damaged":
        harm(vandal, Key("default", name), 2)

    cold = Sessions(store)
    assert [wait.session for wait in await cold.waiting()] == ["after", "before"]
    assert "'damaged' cannot be read at entry 2" in caplog.text
    with pytest.raises(StoreError, match="'damaged' cannot be read at entry 2"):
        await cold.pending("damaged")
    assert await cold.prune(0) == 3

    lines = (await cold.export("damaged")).splitlines()
    assert (lines[1], lines[3:]) == (whole[1], whole[3:])
    with pytest.raises(InvalidInput, match="Line 3"):
        await cold.restore(b"\n".join(lines), session="mended")
    await cold.delete("damaged")
    await cold.restore(b"\n".join([*lines[:2], whole[2], *lines[3:]]))
    assert len(await cold.waiting()) == 3
