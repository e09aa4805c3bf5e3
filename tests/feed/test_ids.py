"""A reader that drops repeats by `feed_id` loses nothing, and keeps nothing twice."""

import json
from asyncio import to_thread
from contextlib import aclosing

import pytest
from click.testing import CliRunner

from tests.kit import S, agent_of, collect
from tests.server.live import served
from turnlog import Agent
from turnlog.cli import main
from turnlog.server import create_app
from turnlog.testing import ScriptedModel, call

TURN = ["turn_started", "message", "message", "turn_finished"]


class Warehouse:
    def __init__(self, agent):
        self.agent, self.seen = agent, set()

    async def news(self, *, crash=False):
        """The types of the events that are no repeats. A crash comes before the acknowledgement."""
        kept = []
        async with aclosing(self.agent.feed("warehouse", follow=False)) as feed:
            async for events in feed:
                for event in events:
                    kept += [] if event.feed_id in self.seen else [event.type]
                    self.seen.add(event.feed_id)
                if crash:
                    break
        return kept


async def test_a_name_that_is_used_again_or_restored_has_new_ids(store):
    warehouse = Warehouse(agent := agent_of(then="Hi", store=store))
    await agent.run("Boiler", **S)
    export = await agent.export("s")
    assert await warehouse.news(crash=True) == TURN
    assert await warehouse.news() == []
    for begin in lambda: agent.run("Gas leak", **S), lambda: agent.restore(export):
        await agent.delete("s")
        assert await warehouse.news(crash=True) == ["deleted"]
        assert await warehouse.news() == []
        await begin()
        assert await warehouse.news() == TURN


async def test_each_erasure_of_what_was_never_acknowledged_is_news(store):
    warehouse = Warehouse(agent := agent_of(then="Hi", store=store))
    for _ in range(2):
        await agent.run("Hello", user="mei", **S)
        assert await warehouse.news(crash=True) == TURN
        await agent.erase_user("mei")
        assert await warehouse.news(crash=True) == ["deleted"]
        assert await warehouse.news() == []


async def test_a_session_that_replaced_another_is_deleted_in_its_turn(store):
    warehouse = Warehouse(agent := agent_of(then="Hi", store=store))
    await agent.run("First", **S)
    await warehouse.news()
    await agent.delete("s")
    await agent.run("Second", **S)
    assert await warehouse.news(crash=True) == ["deleted", *TURN]
    await agent.run("More", **S)
    assert await warehouse.news(crash=True) == TURN
    await agent.delete("s")
    assert await warehouse.news() == ["deleted"]


async def test_http_and_the_command_line_give_the_same_ids_and_sub_agents_have_their_own(
    sqlite_url,
):
    clerk = Agent(ScriptedModel(then="Done"), name="clerk")
    script = [call("clerk", task="Go"), call("clerk", task="Go"), "OK"]
    async with agent_of(*script, tools=[clerk], store=sqlite_url) as agent:
        await agent.run("Hi")
        ids = [event.feed_id for event in (await agent.feed_batch("python")).events]
        async with served(create_app(agent)) as client:
            page = await client.post("/api/feed", {"name": "http"})
    printed = await to_thread(CliRunner().invoke, main, ["feed", "cli", "--store", sqlite_url])
    assert len(set(ids)) == len(ids) > 3 * len(TURN)
    assert [event["feed_id"] for event in page["events"]] == ids
    assert [json.loads(line)["feed_id"] for line in printed.output.splitlines()] == ids


@pytest.fixture
async def nested(sqlite_url):
    teller = agent_of("Paid", name="teller")
    clerk = agent_of(call("teller", task="Pay"), "Done", name="clerk", tools=[teller])
    async with agent_of(call("clerk", task="Go"), "OK", tools=[clerk], store=sqlite_url) as agent:
        yield agent


async def test_a_sub_agents_events_say_where_they_belong_as_all_others_do(nested, sqlite_url):
    await nested.run("Hi", user="mei", **S)
    events = (await nested.feed_batch("python")).events
    own = [event.innermost if event.type == "subagent" else event for event in events]
    places = [("mei", "s", event.seq, event.at) for event in own]
    assert own != events
    assert [(event.user, event.session, event.seq, event.at) for event in events] == places
    async with served(create_app(nested)) as client:
        page = await client.post("/api/feed", {"name": "http"})
    printed = await to_thread(CliRunner().invoke, main, ["feed", "cli", "--store", sqlite_url])
    for objects in page["events"], map(json.loads, printed.output.splitlines()):
        assert [(o["user"], o["session"], o["seq"], o["at"]) for o in objects] == places


async def test_in_a_stream_only_the_sessions_own_events_have_a_seq(nested):
    events = await collect(nested.stream("Hi", **S))
    assert [event for event in events if hasattr(event, "seq")] == await nested.events("s")
    assert {e.session for e in events if e.type == "subagent" and hasattr(e, "at")} == {"s"}
