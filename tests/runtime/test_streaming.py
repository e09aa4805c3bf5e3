"""Events: their order, streamed terminal text, retraction, and readers who are slow or leave."""

import asyncio
import gc
import json
import weakref
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import Gate, S, agent_of, collect, standing_text, texts
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    ModelError,
    Provide,
    Reply,
    Text,
    Thinking,
    ToolCall,
    tool,
)
from turnlog.models import Model
from turnlog.testing import call


class Pieces(Model):
    """Streams exactly these pieces: as text, or as the arguments of `respond`."""

    id = "test:pieces"

    def __init__(self, pieces, as_call=False, gate=None):
        self.pieces, self.as_call, self.gate = pieces, as_call, gate

    async def generate(self, request, deltas):
        id = self.as_call and deltas.call("respond")
        for piece in self.pieces:
            deltas.args(id, piece) if id else deltas.text(piece)
        if self.gate:
            await self.gate.hold()
        whole = "".join(self.pieces)
        return Reply((ToolCall(id, "respond", whole) if id else Text(whole),))


async def test_durable_events_equal_the_log_and_replay_from_any_point(shop):
    agent = agent_of(
        [Thinking("hm"), "Looking", call("lookup"), call("lookup")], "Shipped", tools=shop.tools
    )
    events = await collect(agent.stream("Hi", **S))
    durable = [event for event in events if hasattr(event, "seq")]
    assert {e.type for e in events} >= {"thinking_delta", "text_delta", "args_delta"}
    assert standing_text(events) == ["Looking", "Shipped"]
    assert durable == await agent.events("s")
    assert sorted({event.seq for event in durable}) == [event.seq for event in durable]
    for n, event in enumerate(durable):
        assert await agent.events("s", after=event.seq, limit=2) == durable[n + 1 : n + 3]


async def test_a_follower_sees_later_turns():
    agent = agent_of("a", "b")
    await agent.run("1", **S)
    follower = agent.follow("s", after=(await agent.events("s"))[-1].seq)
    waiting = asyncio.ensure_future(anext(follower))
    await agent.run("2", **S)
    assert (await waiting).turn == 2
    assert [(await anext(follower)).text for _ in range(2)] == ["2", "b"]
    await follower.aclose()


async def test_a_failed_attempt_is_retracted_and_the_failure_comes_last():
    agent = agent_of(["half", ModelError("cut")], "whole", ["half", ModelError("no", "auth")])
    assert standing_text(await collect(agent.stream("Hi"))) == ["whole"]
    events = []
    with pytest.raises(ModelError):
        async for event in agent.stream("Hi"):
            events.append(event)
    assert (standing_text(events), events[-1].result.reason) == ([], "failed")


@tool(terminal=True, stream="content")
async def respond(content: str, extra: object = None): ...


@settings(max_examples=60)
@given(st.text(min_size=1), st.booleans(), st.integers(1, 7))
def test_a_terminal_argument_streams_however_it_is_cut(content, ascii_only, size):
    raw = json.dumps({"extra": {"content": ['"}', 1]}, "content": content}, ensure_ascii=ascii_only)
    model = Pieces([raw[at : at + size] for at in range(0, len(raw), size)], as_call=True)
    events = list(Agent(model, tools=[respond], store="memory://").sync.stream("Hi"))
    before_the_call = events[: [event.type for event in events].index("tool_call")]
    assert standing_text(before_the_call) == standing_text(events) == [content]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("answer", [Approve, Deny])
async def test_a_claim_is_not_left_standing_before_its_refund_is_made(shop, order, answer):
    reply = [call("refund", cents=5), call("respond", content="Refunded!")][::order]
    agent = agent_of(reply, call("respond", content="Sorry."), tools=shop.tools)
    events = await collect(agent.stream("Hi", **S))
    assert standing_text(events[:-2]) == standing_text(events) == []
    events = await collect(agent.stream(answer(events[-1].result.pending[0].id), **S))
    assert standing_text(events) == ["Refunded!" if answer is Approve else "Sorry."]


async def test_streamed_text_of_a_call_with_bad_arguments_is_retracted(shop):
    script = [call("respond", '{"content": "Dear'), call("respond", content="Hello")]
    events = await collect(agent_of(*script, tools=shop.tools).stream("Hi"))
    assert "retracted" in [event.type for event in events]
    assert standing_text(events) == ["Hello"]


async def test_text_is_made_valid_once_in_deltas_and_in_the_log():
    agent = Agent(Pieces(["a\0\ud83d", "\ude00 \ud83d", "b\ud83d"]), store="memory://")
    events = await collect(agent.stream("\udc00?", **S))
    assert standing_text(events) == ["a\0😀 \ufffdb\ufffd"]
    assert await texts(agent) == ["\ufffd?", "a\0😀 \ufffdb\ufffd"]


async def test_closing_the_stream_in_half_a_call_runs_nothing(shop):
    agent = Agent(Pieces(['{"content": "Lis'], True, Gate()), tools=shop.tools, store="memory://")
    async with agent.stream("Hi", **S) as stream:
        async for event in stream:
            if event.type == "args_delta":
                break
    assert (await agent.events("s"))[-1].result.reason == "cancelled"
    assert ([m.text for m in await agent.history("s")], shop.ran) == (["Hi", "Lis"], [])


async def test_a_detached_turn_goes_on():
    gate = Gate()
    agent = agent_of(gate.line("Done"))
    async with agent.stream("Hi", **S) as stream:
        await anext(stream)
        stream.detach()
    gate.opened.set()
    await agent.aclose()
    assert await texts(agent) == ["Hi", "Done"]


async def test_a_stream_that_is_detached_before_it_is_read_still_runs():
    async with agent_of("Done") as agent:
        agent.stream("Hi", **S).detach()
    assert await texts(agent) == ["Hi", "Done"]


async def test_cancelling_one_reader_cancels_the_turn_and_no_other_reader():
    gate = Gate()
    stream = agent_of(gate.line("Done")).stream("Hi", **S)
    first, second = [asyncio.create_task(stream.result()) for _ in range(2)]
    await gate.reached.wait()
    for _ in range(3):  # both have read all that there is
        await asyncio.sleep(0)
    first.cancel()
    assert (await second).reason == "cancelled"


async def test_an_output_that_keeps_its_turns_events_is_collected():
    @dataclass
    class Ticket:
        number: int

    @tool(terminal=True)
    async def file():
        return Ticket(1)

    async with agent_of(call("file"), tools=[file]) as agent:
        events = await collect(agent.stream("Hi", **S))
    ticket = weakref.ref(events[-1].result.value)
    ticket().events = events
    del events
    await asyncio.sleep(0)  # the loop still holds what woke this task
    gc.collect()
    assert ticket() is None


async def test_a_slow_reader_holds_nothing_up_and_gets_merged_deltas():
    def work(ctx: Context):
        for n in range(2000):
            ctx.progress("working", n + 1, 2000)

    agent = agent_of(["word " * 5000, call("work")], "Done", "Next", tools=[work])
    stream = agent.stream("Hi", **S)
    events = [await anext(stream)]
    await agent.run("Again", **S)
    events += await collect(stream)
    assert len(events) < 100
    assert standing_text(events) == ["word " * 5000, "Done"]
    assert [e.done for e in events if e.type == "tool_progress"] == [2000]
    durable = [event for event in events if hasattr(event, "seq")]
    assert durable == (await agent.events("s"))[: len(durable)]


async def test_a_stuck_or_failing_observer_does_not_touch_the_turn():
    gate, seen = Gate(), []

    class Slow:
        async def observe(self, events):
            await gate.hold()
            seen.extend(events)

    class Broken:
        async def observe(self, events):
            raise OSError

    async with agent_of("Hello", observers=[Broken(), Slow()]) as agent:
        assert (await agent.run("Hi", **S)).text == "Hello"
        gate.opened.set()
    assert seen == await agent.events("s")


async def test_a_reader_cannot_change_what_the_model_sees():
    gate = Gate()
    agent = agent_of(
        call("card"), gate.line("OK"), "OK", tools=[tool(lambda: {"card": 1}, name="card")]
    )
    async for event in agent.stream("Hi", **S):
        if event.type == "tool_result":
            event.output.clear()
            gate.opened.set()
    await agent.run("More", **S)
    assert agent.model.requests[2].messages[2].results[0].output == {"card": 1}


async def test_an_external_terminal_call_shows_its_argument_once_it_is_provided(shop):
    agent = agent_of(call("respond", content="Hello!"), tools=[shop.respond.replace(external=True)])
    [wait] = (await agent.run("Hi", **S)).pending
    events = await collect(agent.stream(Provide(wait.id, "sent"), **S))
    assert standing_text(events) == [events[-1].result.text] == ["Hello!"]
