"""What the log says is what the customer saw, and what the tools did."""

import asyncio

import pytest

from tests.kit import (
    Gate,
    Process,
    S,
    agent_of,
    collect,
    results_of,
    standing_text,
    statuses,
    texts,
)
from turnlog import Middleware, Model, StoreError, Thinking, result_text, tool
from turnlog.stores import MemoryStore
from turnlog.testing import call


class Rewrite(Middleware):
    async def on_agent(self, ctx, inputs, next):
        return (await next(inputs)).replace(text="New")


@tool(terminal=True)
def done() -> str:
    return "Old"


@pytest.mark.parametrize("line", ["Old", call("done")])
async def test_the_text_that_on_agent_gives_is_the_one_that_is_stored(line):
    agent = agent_of(line, "Next", tools=[done], middleware=[Rewrite()])
    events = await collect(agent.stream("Hi", **S))
    said = [e.answer if e.type == "tool_result" else e.text for e in events if e.type in _SPOKEN]
    assert list(filter(None, said)) == ["Hi", "New"]
    assert events[-1].result.text == "New"
    cold = agent_of("Next", store=agent.store)
    await cold.run("Again", session=await agent.fork("s"))
    await agent.run("Again", **S)
    assert agent.model.requests[-1].messages[:-1] == cold.model.requests[0].messages[:-1]


_SPOKEN = ("message", "tool_result")


async def test_a_text_that_on_agent_supplies_is_a_message(shop):
    agent = agent_of(call("lookup"), tools=shop.tools, middleware=[Rewrite()], max_steps=1)
    events = await collect(agent.stream("Hi", **S))
    assert (standing_text(events), await texts(agent)) == (["New"], ["Hi", "New"])


@pytest.mark.parametrize("position", ["after_acting", "on_reasoning", "on_event", "caller"])
async def test_the_fold_cannot_be_changed_from_outside(position):
    class Meddle(Middleware):
        async def after_acting(self, ctx, results):
            if position == "after_acting":
                results[0].output["pan"] = "changed"

        async def on_reasoning(self, ctx, request, next):
            if position == "on_reasoning" and request.messages[-1].text == "Meddle":
                request.messages[2].results[0].output["pan"] = "changed"
            return await next(request)

        def on_event(self, ctx, event):
            if position == "on_event" and event.type == "turn_finished" and event.result.tool:
                event.result.output["pan"] = "changed"

    card = tool(lambda: {"pan": "4111"}, name="card", terminal=True)
    agent = agent_of(call("card"), then="OK", tools=[card], middleware=[Meddle()])
    await agent.run("Hi", **S)
    (await agent.latest_turn("s")).result.output["pan"] = "changed"
    await agent.run("Meddle", **S)
    await agent.run("Again", **S)
    assert agent.model.requests[-1].messages[2].results[0].output == {"pan": "4111"}


async def test_after_acting_runs_once_when_on_agent_stops_afterwards(shop):
    reviews = []

    class Stop(Middleware):
        async def on_agent(self, ctx, inputs, next):
            result = await next(inputs)
            ctx.stop()
            return result

        async def after_acting(self, ctx, results):
            reviews.append(results)

    await agent_of(call("respond", content="Hi"), tools=shop.tools, middleware=[Stop()]).run("Go")
    assert len(reviews) == 1


@pytest.mark.parametrize("silence", [[Thinking("Hm.")], [], " \n"])
async def test_silence_is_never_an_answer(silence):
    assert (await agent_of(silence, "Hello").run("Hi")).text == "Hello"
    result = await (agent := agent_of(then=silence or [""])).run("Hi")
    assert (result.reason, len(agent.model.requests)) == ("limit", 3)


@pytest.mark.parametrize("terminal", [False, True])
async def test_what_was_shown_before_a_cancel_is_kept_for_the_model_too(shop, terminal):
    class Stalls(Model):
        id = "test:stalls"

        async def generate(self, request, deltas):
            if terminal:
                deltas.args(deltas.call("respond"), '{"content": "One, two')
            else:
                deltas.text("One, two")
            await shop.gate.hold()

    agent, events = agent_of("Three", tools=shop.tools), []
    async for event in agent.stream("Count", model=Stalls(), **S):
        events.append(event)
        if event.type == "text_delta" and len(standing_text(events)) == 1 and len(events) < 5:
            await agent.cancel("s")
    reply = (await agent.history("s"))[-1]
    assert (events[-1].result.reason, standing_text(events)) == ("cancelled", ["One, two"])
    assert (reply.text, reply.interrupted) == ("One, two", True)
    await agent.run("Go on", **S)
    assert "One, two\n[Interrupted" in agent.model.requests[0].messages[1].text


class Raises(Middleware):
    async def after_acting(self, ctx, results):
        raise RuntimeError


@pytest.mark.parametrize("how", ["raises", "cancelled while it waits", "cancelled", "crash"])
async def test_a_parent_is_told_what_its_sub_agent_did_however_that_ends(shop, how):
    store, second = MemoryStore(), call("slow" if how == "cancelled" else "pick_date")
    stack = [Raises()] if how == "raises" else []
    clerk = agent_of(call("lookup"), second, name="clerk", tools=shop.tools, middleware=stack)
    process = Process(
        store, lambda batch: "die_before" if b"waited" in b"".join(batch.entries) else None
    )
    agent = agent_of(
        call("clerk", task="x"),
        then="OK",
        tools=[clerk],
        store=process if how == "crash" else store,
    )
    turn = await agent.start("Go", **S)
    if how == "cancelled":
        await shop.gate.reached.wait()
    else:
        await asyncio.gather(turn.result(), return_exceptions=True)
    other = agent_of("OK", store=store)
    await other.cancel("s")
    await other.run("What happened?", **S)
    assert "It had run lookup, and that stands" in result_text((await results_of(other))[0])


async def test_results_outlast_an_outage_that_the_caller_does_not(shop):
    down, quick = asyncio.Event(), Gate()
    store = Process(fault=lambda batch: "fail" if down.is_set() else None)

    async def other():
        await quick.hold()

    line = [call("slow"), call("other")]
    agent = agent_of(line, "OK", tools=[shop.slow, other], store=store, store_retry_seconds=0.05)
    turn = await agent.start("Go", **S)
    await shop.gate.reached.wait()
    down.set()
    quick.opened.set()
    with pytest.raises(StoreError):
        await turn.result()
    shop.gate.opened.set()
    down.clear()
    assert (await agent.run(**S)).text == "OK"
    assert await statuses(agent) == [("slow", "ok"), ("other", "ok")]


async def test_an_outage_as_a_sub_agent_begins_cuts_off_no_call(shop):
    class Failing(Process):
        down = True

        async def read(self, key, after, limit):
            if self.down and key.part.startswith("call"):
                raise StoreError("down")
            return await super().read(key, after, limit)

    store, clerk = Failing(), agent_of("Filed.", name="clerk")
    line = [call("slow"), call("clerk", task="File it")]
    agent = agent_of(line, "OK", tools=[shop.slow, clerk], store=store, store_retry_seconds=0.05)
    with pytest.raises(StoreError):
        await agent.run("Go", **S)
    store.down = False
    shop.gate.opened.set()
    assert (await agent.run(**S)).text == "OK"
    assert await statuses(agent) == [("slow", "ok"), ("clerk", "ok")]


async def test_closing_an_agent_does_not_wait_for_ever_for_a_store_that_stays_away(shop):
    store = Process(fault=lambda batch: "fail" if shop.ran else None)
    async with agent_of(
        call("lookup"), tools=shop.tools, store=store, store_retry_seconds=0
    ) as agent:
        with pytest.raises(StoreError):
            await agent.run("Go", **S)
    other = agent_of("OK", tools=shop.tools, store=store.shared)
    await other.recover()
    assert await statuses(other) == [("lookup", "unknown")]
