"""`requests` gives back what the model was really sent, at next to no cost in the log."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.kit import Gate, Process, S, Shop, agent_of
from turnlog import (
    Agent,
    Message,
    Middleware,
    ModelError,
    Request,
    Sessions,
    Settings,
    StoreError,
    Tool,
)
from turnlog.harness import Compaction
from turnlog.log.logs import read_stored
from turnlog.models import Fallback
from turnlog.stores import MemoryStore
from turnlog.stores.protocol import Key
from turnlog.testing import ScriptedModel, call

POLICY = "Follow the policy. " * 1000


def seen(request):
    tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
    return request.purpose, request.system, tools, request.settings, request.messages


async def assert_rebuilt(agent, sessions=None):
    rebuilt = await (sessions or agent).requests("s")
    assert list(map(seen, rebuilt)) == list(map(seen, agent.model.requests))
    return rebuilt


async def stored(agent, session="s"):
    return await read_stored(agent.store, Key("default", session))


async def test_each_step_is_rebuilt_as_it_was_sent():
    agent = agent_of(call("lookup"), then="Hi", instructions=POLICY, tools=Shop().tools)
    await agent.run("one", **S)
    pick = Tool.from_schema({"type": "object"}, name="pick")
    await agent.run("two", settings=Settings(temperature=0.5), tools=[pick], **S)
    await agent.rewind("s", turn=2)
    await agent.run("three", **S)
    requests = await assert_rebuilt(agent)
    assert [r.turn for r in requests] == [1, 1, 2, 3]
    assert {(r.model, r.outcome, r.usage.requests) for r in requests} == {
        ("scripted:model", "answered", 1)
    }
    assert requests[-1].reply_id == (await agent.history("s"))[-1].id
    assert list(map(seen, await agent.requests("s", turn=2))) == [seen(requests[2])]


async def test_static_instructions_and_tools_add_under_200_bytes_to_a_session():
    store = Process()
    for _ in range(20):  # as if each turn had a process of its own
        agent = agent_of(call("lookup"), "Hi", instructions=POLICY, tools=Shop().tools, store=store)
        await agent.run("hello", **S)
    entries = [json.loads(data) for data in await stored(agent)]
    assert sum(len(json.dumps(entry["sent"])) for entry in entries if "sent" in entry) < 200
    assert {entry["v"] for entry in entries} == {1}
    assert sum(b"Follow the policy" in b"".join(batch.entries) for batch in store.appends) == 1
    assert {request.system for request in await agent.requests("s")} == {POLICY}


async def test_later_sessions_make_no_round_trip_for_them():
    class Counting(MemoryStore):
        async def append(self, key, batch):
            written.append(key.session)
            return await super().append(key, batch)

    written, agent = [], agent_of(then="Hi", instructions=POLICY, store=Counting())
    await agent.run("hello", session="first")
    written.clear()
    await agent.run("hello", **S)
    assert written == ["s", "s"]


async def test_a_users_instructions_are_in_their_session_and_only_changes_are_stored():
    def instructions(ctx):
        return f"It is step {len(ctx.messages)}. {POLICY} Ann lives in Oslo."

    store = Process()
    agent = agent_of(then="Hi", instructions=instructions, tools=Shop().tools, store=store)
    for _ in range(12):
        await agent.run("hello", **S)
    await assert_rebuilt(agent)
    assert b"".join(await stored(agent)).count(b"Oslo") == 1
    assert sum(b"Oslo" in b"".join(batch.entries) for batch in store.appends) == 1


@pytest.mark.parametrize("form", ["Before. {}", "{} After.", "Before. {} After.", "In its place."])
async def test_a_middlewares_prompt_and_choice_of_tools_are_kept(form):
    class Shape(Middleware):
        def on_system_prompt(self, ctx, prompt):
            return form.format(prompt)

        async def on_reasoning(self, ctx, request, next):
            return await next(request.replace(tools=[*request.tools[3:], request.tools[0]]))

    agent = agent_of("Hi", instructions=POLICY, tools=Shop().tools, middleware=[Shape()])
    await agent.run("hello", **S)
    await assert_rebuilt(agent)
    assert b"policy" not in b"".join(await stored(agent))


async def test_it_says_where_a_middleware_changed_the_messages():
    class Edit(Middleware):
        async def on_reasoning(self, ctx, request, next):
            *_, reply, last = [None, *request.messages]
            if reply is None:
                return await next(request)
            louder = last.replace(content=Message.user("LOUD").content)
            return await next(request.replace(messages=[reply, Message.user("secret"), louder]))

    agent = agent_of(then="Hi", middleware=[Edit()])
    await agent.run("one", **S)
    await agent.run("two", **S)
    first, second = await agent.requests("s")
    assert (first.changed, first.added, first.removed) == ([], [], 0)
    assert (second.changed, second.added, second.removed) == ([2], [1], 1)
    assert [second.messages[n].text for n in (0, 2)] == ["Hi", "two"]
    assert b"secret" not in b"".join(await stored(agent))


async def test_summaries_are_requests_and_later_steps_see_them():
    agent = agent_of(then="word " * 200, middleware=[Compaction(1200)])
    for n in range(8):
        await agent.run(f"message {n}", **S)
    rebuilt, sent = await agent.requests("s"), agent.model.requests
    assert [(r.purpose, r.system) for r in rebuilt] == [(r.purpose, r.system) for r in sent]
    summaries = [r for r in rebuilt if r.purpose == "summary"]
    assert summaries and all(r.usage.output_tokens and r.outcome == "answered" for r in summaries)
    steps = [[seen(r) for r in each if r.purpose == "step"] for each in (rebuilt, sent)]
    assert steps[0] == steps[1]


async def test_a_compaction_after_the_reply_is_not_part_of_its_request():
    class Late(Middleware):
        async def on_reasoning(self, ctx, request, next):
            reply = await next(request)
            ctx.compact("all of it", len(request.messages))
            return reply

    agent = agent_of(then="Hi", middleware=[Late()])
    await agent.run("one", **S)
    await agent.run("two", **S)
    await assert_rebuilt(agent)


async def test_failed_attempts_keep_their_model_and_times():
    first = ScriptedModel(then=ModelError("busy", "unavailable", status=503))
    first.id = "scripted:first"
    agent = Agent(Fallback(first, ScriptedModel("Hi")), store="memory://")
    await agent.run("hello", **S)
    (request,) = await agent.requests("s")
    (failed,) = request.failed_attempts
    assert (failed.model, failed.kind, failed.status) == ("scripted:first", "unavailable", 503)
    assert request.model == "scripted:model"
    assert failed.started_at <= failed.ended_at <= request.started_at <= request.ended_at


async def test_requests_that_gave_no_reply_are_kept_too():
    gate = Gate()
    agent = agent_of(ModelError("down"), ModelError("no", "bad_request"), gate.line("Hi"))
    with pytest.raises(ModelError):
        await agent.run("one", **S)
    turn = asyncio.create_task(agent.run("two", **S))
    await gate.reached.wait()
    await agent.cancel(**S)
    await turn
    failed, cut_off = await agent.requests("s")
    assert (failed.outcome, cut_off.outcome) == ("failed", "interrupted")
    assert [attempt.kind for attempt in failed.failed_attempts] == ["unavailable", "bad_request"]
    assert [message.text for message in cut_off.messages] == ["one", "two"]


async def test_a_reply_that_a_middleware_rejects_is_discarded():
    class Again(Middleware):
        async def on_reasoning(self, ctx, request, next):
            await next(request)
            return await next(request.replace(system="Try harder."))

    agent = agent_of("Bad", "Good", middleware=[Again()])
    await agent.run("hello", **S)
    requests = await assert_rebuilt(agent)
    assert [(r.outcome, r.usage.requests) for r in requests] == [("discarded", 1), ("answered", 1)]


async def test_a_guards_requests_before_the_turn_are_kept():
    class Screen(Middleware):
        async def on_input(self, ctx, message):
            for system in "Is it rude?", "Is it spam?":
                await ctx.ask(Request(agent.model, system, [message], purpose="guard"))
            return message

    agent = agent_of(then="No", middleware=[Screen()])
    await agent.run("hello", **S)
    assert [(r.purpose, r.system, r.added) for r in await agent.requests("s", turn=1)] == [
        ("guard", "Is it rude?", [0]),
        ("guard", "Is it spam?", [0]),
        ("step", "", []),
    ]


async def test_they_survive_an_export_with_those_of_sub_agents():
    child = agent_of("Found", name="finder", instructions="You find things.")
    agent = agent_of(call("finder", task="x"), "Done", instructions=POLICY, tools=[child])
    await agent.run("hello", **S)
    await (other := Sessions("memory://")).restore(await agent.export("s"))
    await assert_rebuilt(agent, other)
    (inner,) = await other.requests("s", child=(await other.history("s"))[1].calls[0].id)
    assert inner.system == "You find things."


async def test_a_store_that_refuses_the_instructions_costs_no_turn():
    class Refusing(MemoryStore):
        refuses = True

        async def append(self, key, batch):
            if self.refuses and key.session != "s":
                raise StoreError("full")
            return await super().append(key, batch)

    agent = agent_of(then="Hi", instructions=POLICY, store=Refusing())
    assert (await agent.run("one", **S)).text == "Hi"
    assert [request.complete for request in await agent.requests("s")] == [False]
    agent.store.refuses = False
    await agent.run("two", **S)
    await assert_rebuilt(agent)


async def test_a_session_of_0_1_has_none():
    sessions = Sessions("memory://")
    await sessions.restore((Path(__file__).parent / "stored/format-1.jsonl").read_bytes())
    (info,) = await sessions.sessions()
    assert await sessions.requests(info.session, user=info.user) == []
