"""An observer with a name reads the feed, from when that name was first used."""

import asyncio

import pytest

from tests.feed.reading import drained, said
from tests.kit import S, agent_of
from turnlog import InvalidInput, Key, Sessions
from turnlog.stores import Batch, MemoryStore, open_store
from turnlog.testing import call


class Audit:
    name = "audit"

    def __init__(self, failures=0):
        self.events, self.failures, self.heard = [], failures, asyncio.Event()

    async def observe(self, events):
        self.failures -= 1
        if self.failures >= 0:
            raise RuntimeError("down")
        self.events += events
        self.heard.set()


async def test_it_gets_what_any_process_writes_after_its_first_use(store, shop):
    clerk = agent_of(call("refund", cents=5), name="clerk", tools=shop.tools)
    other = agent_of("Hi", call("clerk", task="Old task"), then="Hi", tools=[clerk], store=store)
    await other.run("Old", session="untouched")
    await other.run("Old", **S)
    audit = Audit()
    agent = agent_of(then="Hi", store=store, observers=[audit])
    await agent.run("Ours", session="ours")
    await agent.aclose()
    assert said(audit.events) == ["Ours", "Hi"]

    await other.run("Theirs", if_pending="cancel", **S)
    await other.fork("s")
    await other.delete("untouched")
    audit.events.clear()
    async with Sessions(store, observers=[audit]):
        pass
    assert said(audit.events) == ["Theirs", "Hi"]
    assert [e.event.type for e in audit.events if e.type == "subagent"] == [
        "tool_result",
        "turn_finished",
    ]
    assert [event.session for event in audit.events if event.type == "deleted"] == ["untouched"]


async def test_it_does_not_get_what_another_name_has_yet_to_read(store):
    other, audit = agent_of(store=store), Audit()
    await drained(other, "earlier")
    await other.append("Old", **S)
    async with agent_of(store=store, observers=[audit]) as agent:
        await agent.append("New", **S)
    assert said(audit.events) == ["New"]
    assert said(await drained(other, "earlier")) == ["Old", "New"]


async def test_it_gets_a_new_session_whole_though_its_writers_clock_is_behind(sqlite_url):
    store, audit = open_store(sqlite_url), Audit()
    other = agent_of(store=store)
    await other.append("One", "Two", session="gone")
    old = await store.read(Key("default", "gone"), 0, 2)
    [row] = await other.sessions()
    async with Sessions(store, observers=[audit]):
        pass
    await other.append("Three", session="gone")
    await other.delete("gone")  # so that the next log takes its number
    batch = Batch("log_late", 0, old.entries, info=row.replace(session="late"))
    await store.append(Key("default", "late"), batch)
    async with Sessions(store, observers=[audit]):
        pass
    await store.aclose()
    assert said(audit.events) == ["One", "Two"]


async def test_a_batch_that_it_fails_comes_again():
    audit = Audit(failures=2)
    async with agent_of("Hi", observers=[audit]) as agent:
        await agent.run("Hello", **S)
    assert audit.events == await agent.events("s")


async def test_another_replica_takes_over_when_the_reader_closes():
    store, first, second = MemoryStore(), Audit(), Audit()
    one, two = (agent_of(store=store, observers=[audit]) for audit in (first, second))
    await one.append("One", **S)
    await first.heard.wait()
    await two.append("Two", **S)
    await one.aclose()
    await two.append("Three", **S)
    await second.heard.wait()
    await two.aclose()
    assert (said(first.events), said(second.events)) == (["One", "Two"], ["Three"])


def test_what_a_script_leaves_undelivered_comes_at_its_next_run(sqlite_url):
    asyncio.run(agent_of(store=sqlite_url, observers=[Audit(failures=99)]).append("One", **S))
    agent = agent_of(store=sqlite_url, observers=[audit := Audit()])
    agent.sync.append("Two", **S)
    agent.sync.aclose()
    assert said(audit.events) == ["One", "Two"]


def test_two_observers_cannot_share_a_name():
    with pytest.raises(InvalidInput, match="same name"):
        agent_of(observers=[Audit(), Audit()])
