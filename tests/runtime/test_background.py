"""The chat goes on beside a background call, which has no result until its real one."""

import asyncio
import subprocess
import sys

import pytest

from tests.kit import Process, S, agent_of, on_entry, results_of, statuses, texts, until
from turnlog import (
    Approve,
    Context,
    Deny,
    Gate,
    InvalidAnswer,
    InvalidInput,
    Key,
    Middleware,
    Provide,
    result_text,
    tool,
)
from turnlog.stores import MemoryStore
from turnlog.testing import call


def background(function, **options):
    return tool(function, background=True, **options)


async def test_its_one_result_comes_later_and_wakes_the_agent(shop, sqlite_url):
    script = [call("slow"), "I have begun", "Not yet", "It is done"]
    async with agent_of(*script, tools=[background(shop.slow)], store=sqlite_url) as agent:
        assert (await agent.run("Go", **S)).reason == "completed"
        assert "no result yet" in result_text(agent.model.requests[1].messages[-1].results[0])
        assert (await agent.run("Well?", **S)).text == "Not yet"
        assert (await results_of(agent), await agent.recover()) == ([], [])
        shop.gate.opened.set()
    kinds = [event.type for event in await agent.events("s")]
    assert (kinds.count("deferred"), kinds.count("tool_result")) == (1, 1)
    assert (await statuses(agent), (await texts(agent))[-1]) == ([("slow", "ok")], "It is done")
    assert "finally" in agent.model.requests[-1].messages[-1].text
    assert [(info.status, info.due) for info in await agent.sessions()] == [("idle", None)]
    await agent.aclose()


async def test_a_result_that_comes_under_a_request_follows_the_reply(shop):
    async def meanwhile(request):
        shop.gate.opened.set()
        while not (await agent.store.read(Key("default", "s", "inbox"), 0, 0)).version:
            await asyncio.sleep(0)
        return "I have begun"

    async with agent_of(call("slow"), meanwhile, "Done", tools=[background(shop.slow)]) as agent:
        await agent.run("Go", **S)
    assert await texts(agent) == ["Go", "I have begun", "Done"]
    assert "finally" in agent.model.requests[-1].messages[-1].text


async def test_its_gates_wait_while_the_chat_goes_on(shop):
    tools = [background(shop.refund, approval=[Gate("user"), Gate("supervisor")])]
    first = agent_of(call("refund", cents=5), "Asked", "We open at nine", tools=tools)
    assert (await first.run("Refund", **S)).pending == []
    [wait] = await first.waiting()
    assert (await first.run("When do you open?", **S)).text == "We open at nine"
    assert await first.cancel("s") is False
    async with agent_of("Refunded", tools=tools, store=first.store) as other:
        result = await other.run(Approve(wait.id), **S)
        assert (result.reason, [w.role for w in result.pending]) == ("accepted", ["supervisor"])
        await other.run(Approve(result.pending[0].id), **S)
        await other.run(Approve(result.pending[0].id), **S)
    assert (shop.ran, (await texts(first))[-1]) == (["refund 5"], "Refunded")


@pytest.mark.parametrize("how", ["denied", "expired", "ok"])
async def test_the_end_of_its_wait_wakes_the_agent(shop, how):
    tools = [background(shop.pick_date, expires_in=0 if how == "expired" else None)]
    agent = agent_of(call("pick_date"), "Asked", "I see", tools=tools)
    await agent.run("Go", **S)
    [id] = (await agent.latest_turn("s")).background
    answer = Deny(id) if how == "denied" else Provide(id, "Monday")
    [result] = await agent.recover() if how == "expired" else [await agent.run(answer, **S)]
    assert (result.text, await statuses(agent)) == ("I see", [("pick_date", how)])


async def test_a_call_that_is_refused_at_once_is_not_deferred(shop):
    agent = agent_of(call("refund", cents="x"), "Oops", tools=[background(shop.refund)])
    await agent.run("Go", **S)
    assert await statuses(agent) == [("refund", "error")]
    assert "deferred" not in [event.type for event in await agent.events("s")]


async def test_a_terminal_call_beside_it_cannot_claim_its_result(shop):
    line = [call("refund", cents=5), call("respond", content="Refunded!")]
    agent = agent_of(line, "Asked", tools=[background(shop.refund), shop.respond])
    assert (await agent.run("Go", **S)).text == "Asked"


@pytest.mark.parametrize("idempotent", [False, True])
async def test_it_is_recovered_as_any_call_is(shop, idempotent):
    tools = [background(shop.slow, idempotent=idempotent)]
    first = agent_of(call("slow"), "Begun", tools=tools)
    await first.run("Go", **S)
    await shop.gate.reached.wait()
    await first.aclose(timeout=0)
    shop.gate.opened.set()
    async with agent_of("I see", tools=tools, store=first.store) as other:
        await asyncio.gather(other.recover(), other.recover())
    assert await statuses(other) == [("slow", "ok" if idempotent else "unknown")]
    assert (len(shop.ran), (await texts(other))[-1]) == (1 + idempotent, "I see")


async def test_a_result_outlasts_an_outage(shop):
    store = Process(fault=on_entry("settled", "fail", 8))
    async with agent_of(
        call("lookup"), then="OK", tools=[background(shop.lookup)], store=store
    ) as agent:
        await agent.run("Go", **S)
        await until(agent, "tool_result")
    assert (await statuses(agent), shop.ran) == ([("lookup", "ok")], ["lookup"])


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_it_ends_when_told_to(shop, how):
    line = [call("slow"), call("refund", cents=5)]
    async with agent_of(
        line, "Begun", tools=[background(shop.slow), background(shop.refund)]
    ) as agent:
        await agent.run("Go", **S)
        await shop.gate.reached.wait()
        await (agent.delete("s") if how == "delete" else agent.cancel("s", background=True))
    if how == "cancel":
        assert await statuses(agent) == [("slow", "unknown"), ("refund", "cancelled")]
    assert (await agent.recover(), await agent.waiting()) == ([], [])


async def test_it_is_not_live_in_a_fork_and_moves_with_an_export(shop):
    tools = [background(shop.refund)]
    agent = agent_of(call("refund", cents=5), "Asked", tools=tools)
    await agent.run("Go", **S)
    copy = await agent.fork("s")
    assert (await statuses(agent, copy), await agent.recover()) == ([("refund", "cancelled")], [])
    async with agent_of("Paid", tools=tools) as moved:
        await moved.restore(await agent.export("s"))
        await moved.run(Approve((await moved.pending("s"))[0].id), **S)
    assert shop.ran == ["refund 5"]


async def test_a_rewind_cancels_the_waits_of_the_turns_that_it_takes_back(shop):
    agent = agent_of(call("refund", cents=5), "Asked", "OK", tools=[background(shop.refund)])
    await agent.run("Go", **S)
    await agent.run("Never mind", rewind=1, **S)
    assert (await agent.pending("s"), await texts(agent)) == ([], ["Never mind", "OK"])


async def test_a_sub_agent_works_and_waits_in_the_background(shop, sqlite_url):
    clerk = agent_of(call("refund", cents=5), "Paid", name="clerk", tools=shop.tools)
    script, tools = [call("clerk", task="x"), "Begun", "Done"], [clerk.as_tool(background=True)]
    async with agent_of(*script, tools=tools, store=sqlite_url) as agent:
        await agent.run("Go", **S)
        [wait] = (await until(agent, "background_wait")).pending
        await agent.run(Approve(wait.id), **S)
        assert (await until(agent, "tool_result")).output == "Paid"
        assert (wait.path, shop.ran) == (("clerk",), ["refund 5"])


async def test_it_keeps_its_turns_deps_and_stores_state_timers_and_steps():
    @tool(background=True, approval=True, resumable=True)
    async def book(ctx: Context):
        ctx.state["seat"] = await ctx.step("hold", lambda: ctx.deps)
        await ctx.schedule("Check in", after=60)

    async with agent_of(call("book"), "Asked", "Booked", tools=[book]) as agent:
        await agent.run("Go", deps="12A", **S)
        [wait] = await agent.pending("s")
        with pytest.raises(InvalidAnswer, match="deps="):
            await agent.run(Approve(wait.id), **S)
        await agent.run(Approve(wait.id), deps="12A", **S)
    assert (await agent.state("s"), (await texts(agent))[-1]) == ({"seat": "12A"}, "Booked")
    assert [timer.text for timer in await agent.timers("s")] == ["Check in"]


async def test_its_result_waits_for_the_handback(shop):
    async with agent_of(call("slow"), "Begun", "Done", tools=[background(shop.slow)]) as agent:
        await agent.run("Go", **S)
        await agent.takeover("s")
        shop.gate.opened.set()
    assert (await statuses(agent), await agent.recover()) == ([("slow", "ok")], [])
    await agent.handback("s")
    assert [result.text for result in await agent.recover()] == ["Done"]


@pytest.mark.parametrize("how", ["die_before", "die_after"])
@pytest.mark.parametrize("at", ["deferred", "ended", "settled"])
async def test_it_has_one_result_and_runs_once_wherever_its_worker_dies(shop, at, how):
    def model(request):
        return call("lookup") if len(request.messages) == 1 else "OK"

    store, options = MemoryStore(), {"then": model, "tools": [background(shop.lookup)]}
    dying = agent_of(store=Process(store, on_entry(at, how)), lease_seconds=0.05, **options)
    await asyncio.gather(dying.run("Go", **S), return_exceptions=True)
    await dying.aclose()
    async with agent_of(store=store, **options) as agent:
        while (await agent.latest_turn("s")).due is not None:
            await agent.recover()
            await asyncio.sleep(0)
    [result] = await results_of(agent)
    assert len(shop.ran) == 1 if result.status == "ok" else len(shop.ran) <= 1


def test_a_tool_cannot_both_end_the_turn_and_go_on(shop):
    with pytest.raises(InvalidInput, match="background"):
        background(shop.respond)


async def test_it_sees_the_state_that_later_turns_store():
    async def count(ctx: Context):
        ctx.state["own"] = True
        while "owed" not in ctx.state:
            await asyncio.sleep(0)
        ctx.state["owed"] += 1

    async with agent_of(call("count"), then="OK", tools=[background(count)]) as agent:
        await agent.run("Go", **S)
        await agent.append(state={"owed": 10}, **S)
    assert await agent.state("s") == {"own": True, "owed": 11}


async def test_a_summary_keeps_its_notice(shop):
    class Summarise(Middleware):
        async def on_reasoning(self, ctx, request, next):
            if request.messages[-1].text == "Well?":
                ctx.compact("They talked.", len(request.messages) - 1)
            return await next(request.replace(messages=ctx.messages))

    tools = [background(shop.refund)]
    agent = agent_of(call("refund", cents=5), then="OK", tools=tools, middleware=[Summarise()])
    await agent.run("Go", **S)
    await agent.run("Well?", **S)
    assert "no result yet: refund" in agent.model.requests[-1].messages[0].text


SCRIPT = """
import sys, time
from turnlog import Agent, tool
from turnlog.testing import ScriptedModel, call

slow = tool(lambda: time.sleep(0.3), name="slow", background=True)
model = ScriptedModel(call("slow"), "Begun", "Done")
Agent(model, tools=[slow], store=sys.argv[1]).run_sync("Go", session="s")
"""


async def test_a_script_does_not_exit_under_it(sqlite_url):
    subprocess.run([sys.executable, "-c", SCRIPT, sqlite_url], check=True)
    async with agent_of(store=sqlite_url) as agent:
        assert (await statuses(agent), (await texts(agent))[-1]) == ([("slow", "ok")], "Done")


@pytest.mark.parametrize("answer", [Approve, Deny])
async def test_its_result_outlasts_a_rewind_of_later_turns(answer):
    async def refund():
        return "Only 200 refunded"

    agent = agent_of(call("refund"), then="OK", tools=[background(refund, approval=True)])
    await agent.run("Refund", **S)
    await agent.run("A tpyo", **S)
    [wait] = await agent.pending("s")
    await agent.run(answer(wait.id), **S)
    await agent.aclose()

    await agent.run("A typo", rewind=2, **S)

    [result] = await results_of(agent)
    *_, note, said = agent.model.requests[-1].messages
    assert (note.text.endswith(f"has ended]\n{result_text(result)}"), said.text) == (True, "A typo")


async def test_after_a_rewind_the_model_hears_nothing_of_a_call_that_never_ran(shop):
    agent = agent_of(call("slow"), then="OK", tools=[background(shop.slow, approval=True)])
    await agent.run("Go", **S)
    await agent.run("Never mind", rewind=1, **S)
    assert [message.text for message in agent.model.requests[-1].messages] == ["Never mind"]


def test_a_call_that_outlasts_its_script_can_still_use_an_executor():
    program = """
import asyncio, threading
from turnlog import Agent, tool
from turnlog.testing import ScriptedModel, call

exiting = threading.Event()

@tool(background=True)
async def pay():
    while not exiting.is_set():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)  # by when the executors would have been shut down
    await asyncio.to_thread(print, "paid")

Agent(ScriptedModel(call("pay"), then="OK"), tools=[pay], store="memory://").run_sync("Go")
exiting.set()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "paid\n"


async def test_calls_that_are_approved_together_share_their_readings_and_their_turn():
    class Remote(Process):
        async def read(self, key, after, limit):
            await asyncio.sleep(0)
            return await super().read(key, after, limit)

    async def refund(n: int):
        pass

    calls, tools = [call("refund", n=n) for n in range(40)], [background(refund, approval=True)]
    async with agent_of(calls, then="Noted", tools=tools, store=Remote()) as agent:
        await agent.run("Go", **S)
        await agent.run(*[Approve(wait.id) for wait in await agent.pending("s")], **S)
    entries = (await agent.store.read(Key("default", "s"), 0, 0)).version
    assert agent.store.entries_read < 4 * entries
    assert await statuses(agent) == [("refund", "ok")] * 40
    assert len(agent.model.requests) < 8  # and not one for each result
