"""Whole turns on every store: awkward content, and costs that must not grow."""

import asyncio
import gc
import sys

import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, texts
from tests.stores.manual import DictStore
from turnlog import Agent, Approve, Message, Middleware, Reply, Text, tool
from turnlog.models.protocol import Model
from turnlog.stores import open_store
from turnlog.testing import ScriptedModel, call

AWKWARD, STORED = "a\0b \ud83d c 😀", "a\0b \ufffd c 😀"


async def test_awkward_text_reads_back_the_same_everywhere(store_url):
    def echo() -> str:
        return AWKWARD

    store, names = open_store(store_url), {"user": "\0{😀}" * 1024, "session": "*\n\0'" * 1024}
    first = ScriptedModel([AWKWARD, call("echo")], "Done.")
    async with Agent(first, tools=[echo], store=store) as agent:
        await agent.run(AWKWARD, **names)
    async with Agent(ScriptedModel("Again."), store=store) as agent:
        await agent.run("More.", **names)
        [line] = await agent.sessions(user=names["user"])
    question, reply, results, *_ = agent.model.requests[0].messages
    assert [question.text, reply.text, results.results[0].output, line.title] == [STORED] * 4
    assert line.session == names["session"]


async def test_a_store_with_only_the_required_methods_runs_an_agent():
    @tool(approval=True)
    def refund() -> str:
        return "refunded"

    model = ScriptedModel(call("refund"), "Done.")
    async with Agent(model, tools=[refund], store=DictStore()) as agent:
        await agent.run("Refund me.", session="s1")
        [wait] = await agent.waiting()
        await agent.steer("Be brief.", session="s1")
        assert (await agent.run(Approve(wait.id), session="s1")).text == "Done."
    assert model.requests[-1].messages[-1].text == "Be brief."


@pytest.fixture
def unwatched(monkeypatch):
    """A turn hears of its inbox only from its own requests."""
    monkeypatch.setattr("turnlog.runtime.supervisor.WATCH_AFTER", 600)


async def test_a_turn_does_not_read_an_inbox_that_has_no_news(store_url, unwatched):
    def noting(key, *span):
        parts.append(key.part)
        return read(key, *span)

    async with agent_of("Hello", store=store_url) as agent:
        parts, read, agent.store.read = [], agent.store.read, noting
        assert (await agent.run("Hi", **S)).text == "Hello"
    assert "inbox" not in parts


async def test_a_steer_during_the_last_request_takes_the_end_back(store_url, unwatched, shop):
    gate = Gate()
    script = call("refund", cents=5), gate.line("Done"), "Fait"
    async with agent_of(*script, tools=shop.tools, store=store_url) as agent:
        [wait] = (await agent.run("Refund me", key="once", **S)).pending
        turn = await agent.start(Approve(wait.id), labels={"team": "red"}, **S)
        await gate.reached.wait()
        await agent.steer("In French", **S)
        gate.opened.set()
        assert (await turn.result()).text == "Fait"
        assert (await agent.run("Refund me", key="once", **S)).text == "Fait"
        ends = [e.result.reason for e in await agent.events("s") if e.type == "turn_finished"]
        [line] = await agent.sessions(labels={"team": "red"})
        assert (ends, line.status) == (["suspended", "completed"], "idle")


@pytest.mark.parametrize("fault", ["fail", "lose_reply"])
@pytest.mark.parametrize("steers", [[], ["In French"]])
async def test_an_end_that_is_sent_again_is_stored_once(unwatched, fault, steers):
    gate, store = Gate(), Process(fault=on_entry("ended", fault))
    store.checks_mail = True
    agent = agent_of(gate.line("Hello"), "Bonjour", store=store)
    turn = await agent.start("Hi", **S)
    await gate.reached.wait()
    for text in steers:
        await agent.steer(text, **S)
    gate.opened.set()
    await turn.result()
    assert await texts(agent) == ["Hi", "Hello", *steers, *["Bonjour"] * len(steers)]
    assert [e.type for e in await agent.events("s")].count("turn_finished") == 1


async def test_the_list_follows_a_turn_that_does_not_rewrite_its_row_at_each_step(store_url):
    async def look() -> str:
        [line] = await agent.sessions(status="running")
        return f"{line.turns} {line.title}"

    model = ScriptedModel(*[call("look")] * 3, "Done.")
    async with Agent(model, tools=[look], store=store_url) as agent:
        await agent.run("Look.", session="s")
        *_, last_step, _ = await agent.history("s")
        *_, finished = await agent.events("s")
        [line] = await agent.sessions()
    assert last_step.results[0].output == "1 Look."
    assert (line.status, line.reason, line.due) == ("idle", "completed", None)
    assert line.updated_at >= finished.at


class CompactsOnce(Middleware):
    async def on_reasoning(self, ctx, request, next):
        ctx.compact("All that came before.", len(ctx.messages) - 1)
        return await next(request)


def count_entries(store):
    """Make the store count the entries that it hands out and takes."""
    counts = {"read": 0, "written": 0}
    read, append = store.read, store.append

    async def counted_read(key, after, limit):
        page = await read(key, after, limit)
        counts["read"] += len(page.entries)
        return page

    async def counted_append(key, batch):
        counts["written"] += len(batch.entries)
        return await append(key, batch)

    store.read, store.append = counted_read, counted_append
    return counts


async def test_a_cold_turn_reads_only_what_follows_the_compaction(store_url):
    store, model = open_store(store_url), ScriptedModel(then="Done.")
    async with Agent(model, store=store, middleware=[CompactsOnce()]) as agent:
        await agent.append(*(Message.user(str(number)) for number in range(5000)), session="s1")
        await agent.run("Compact.", session="s1")
    counts = count_entries(store)
    async with Agent(model, store=store) as agent:
        await agent.run("Go on.", session="s1")
    assert 0 < counts["read"] < 10
    assert counts["written"] == 4
    assert [message.text for message in model.requests[-1].messages[1:]] == [
        "Compact.",
        "Done.",
        "Go on.",
    ]


class Forgetful(Model):
    id = "test:forgetful"

    async def generate(self, request, deltas):
        return Reply((Text("Done."),))


async def test_memory_levels_off_over_ten_thousand_sessions(sqlite_url):
    async def blocks_after(batches):
        for _ in range(batches):
            await asyncio.gather(*(agent.run("Hello.") for _ in range(100)))
        gc.collect()
        return sys.getallocatedblocks()

    async with Agent(Forgetful(), store=sqlite_url) as agent:
        early, late = await blocks_after(20), await blocks_after(80)
        assert asyncio.all_tasks() == {asyncio.current_task()}
    assert late - early < 4000  # One block left by each of 8,000 sessions would exceed this.


async def test_threads_and_loops_share_a_session(store_url):
    async with Agent(ScriptedModel(then="Done."), store=store_url) as agent:
        runs = [
            asyncio.to_thread(lambda: agent.run_sync("sync", session="s1")),
            asyncio.to_thread(lambda: asyncio.run(agent.run("own loop", session="s1"))),
            agent.run("here", session="s1"),
        ]
        assert sorted(result.turn for result in await asyncio.gather(*runs)) == [1, 2, 3]
