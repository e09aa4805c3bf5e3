"""Every way in which a turn ends."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tests.kit import Gate, Process, S, agent_of, results_of, statuses, texts
from turnlog import (
    Approve,
    Context,
    ModelError,
    NoOutput,
    OutcomeUnknown,
    Reply,
    Text,
    ToolError,
    Usage,
    result_text,
    tool,
)
from turnlog.testing import call


async def test_text_completes_the_turn():
    result = await agent_of("Hello").run("Hi")
    assert (result.reason, result.text, result.turn, result.pending) == (
        "completed",
        "Hello",
        1,
        [],
    )
    with pytest.raises(NoOutput, match="completed"):
        result.output  # noqa: B018


async def test_a_turn_with_three_calls_takes_four_appends(shop):
    store = Process()
    agent = agent_of("Hello", [call("lookup")] * 3, "Done", tools=shop.tools, store=store)
    await agent.run("Hi")  # an agent's first turn also stores its tools' schemas
    store.appends.clear()
    await agent.run("Hi")
    assert [len(batch.entries) for batch in store.appends] == [2, 4, 3, 2]
    assert [batch.release for batch in store.appends] == [False, False, False, True]


async def test_a_terminal_tool_ends_the_turn_in_one_request(shop):
    agent = agent_of(call("respond", content="Hi!"), "next", tools=shop.tools)
    result = await agent.run("Hi", **S)
    assert (result.reason, result.text, result.output) == ("terminal_tool", "Hi!", "said: Hi!")
    assert len(agent.model.requests) == 1
    await agent.run("More", **S)
    assert [m.role for m in agent.model.requests[1].messages] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]


async def test_a_failing_terminal_tool_does_not_end_the_turn():
    @tool(terminal=True)
    def respond(content: str):
        if not content:
            raise ToolError("Say something.")
        return content

    agent = agent_of(call("respond", content=""), call("respond", content="Yes"), tools=[respond])
    assert (await agent.run("Hi", **S)).text == "Yes"
    assert await statuses(agent) == [("respond", "error"), ("respond", "ok")]
    assert result_text(agent.model.requests[1].messages[-1].results[0]) == "Error: Say something."


async def test_a_terminal_call_runs_last_and_only_the_first_runs(shop):
    reply = [call("respond", content="a"), call("lookup"), call("respond", content="b")]
    agent = agent_of(reply, tools=shop.tools)
    assert (await agent.run("Hi", **S)).text == "a"
    assert shop.ran == ["lookup", "respond"]
    assert await statuses(agent) == [("respond", "ok"), ("lookup", "ok"), ("respond", "skipped")]


async def test_a_terminal_call_is_skipped_when_a_sibling_fails(shop):
    agent = agent_of([call("respond", content="Done!"), call("boom")], "Sorry", tools=shop.tools)
    assert (await agent.run("Hi", **S)).text == "Sorry"
    assert await statuses(agent) == [("respond", "skipped"), ("boom", "error")]


async def test_output_is_the_object_that_the_tool_returned_and_its_type_on_a_repeat():
    @dataclass
    class Ticket:
        number: int

    ticket = Ticket(7)

    @tool(terminal=True)
    def close() -> Ticket:
        return ticket

    agent = agent_of(call("close"), tools=[close])
    first, again = await agent.run("Hi", key="k", **S), await agent.run("Hi", key="k", **S)
    assert first.output is ticket and first.text == ""
    assert again.output == ticket


async def test_require_terminal_reminds_and_then_gives_up(shop):
    agent = agent_of(
        "a", call("respond", content="b"), then="c", tools=shop.tools, require_terminal=True
    )
    assert (await agent.run("Hi", **S)).reason == "terminal_tool"
    assert "calling the tool" in agent.model.requests[1].messages[-1].text
    assert await texts(agent) == ["Hi", "a"]
    assert (await agent.run("More", **S)).reason == "limit"
    assert len(agent.model.requests) == 2 + 3


class Person(BaseModel):
    name: str = Field(alias="fullName")
    age: int = Field(ge=0)
    friends: list["Person"] = []


async def test_structured_output_is_validated_and_retried():
    script = [call("final_result", fullName="Mei", age=age) for age in (-1, 30)]
    agent = agent_of(*script, output=Person)
    assert (await agent.run("Who?", key="k", **S)).output == Person(fullName="Mei", age=30)
    assert "age" in (await results_of(agent))[0].output
    assert agent.model.requests[0].tools[0].parameters["type"] == "object"
    assert (await agent.run("Who?", key="k", **S)).output.name == "Mei"


@pytest.mark.parametrize(("kind", "value"), [(list[int], [1]), (bool, False), (int | None, None)])
async def test_an_output_that_is_no_object_is_wrapped(kind, value):
    assert (
        await agent_of(call("final_result", result=value), output=kind).run("?")
    ).output == value


async def test_the_step_limit_leaves_every_call_with_its_result(shop):
    agent = agent_of(then=call("lookup"), tools=shop.tools, max_steps=3)
    assert (await agent.run("Go", **S)).reason == "max_steps"
    assert await statuses(agent) == [("lookup", "ok")] * 3


async def test_the_token_budget_ends_the_turn(shop):
    agent = agent_of(
        then=Reply((call("lookup"),), Usage(40, 10)), tools=shop.tools, token_budget=100
    )
    result = await agent.run("Go")
    assert (result.reason, result.usage) == ("limit", Usage(80, 20, requests=2))


async def test_the_time_budget_cuts_off_a_tool(shop):
    agent = agent_of(call("slow"), tools=shop.tools, time_budget=0.5)
    result = await agent.run("Go", **S)
    assert (result.reason, result.stop_reason) == ("limit", "time budget")
    assert await statuses(agent) == [("slow", "unknown")]


async def test_a_reply_that_hits_the_output_limit_is_not_completed():
    result = await agent_of(Reply((Text("Once upon"),), finish="length")).run("Story")
    assert (result.reason, result.text) == ("limit", "Once upon")


async def test_a_paused_reply_is_continued():
    assert (await agent_of(Reply((Text("…"),), finish="pause"), "Found").run("Go")).text == "Found"


async def test_a_tool_can_stop_the_turn():
    def hang_up(ctx: Context) -> str:
        ctx.stop("rude")
        return "bye"

    agent = agent_of(call("hang_up"), tools=[hang_up])
    result = await agent.run("Hi", **S)
    assert (result.reason, result.stop_reason) == ("stopped", "rude")
    assert await statuses(agent) == [("hang_up", "ok")]


async def test_a_failed_turn_keeps_the_message_and_not_half_a_reply():
    agent = agent_of(["two words", ModelError("no", "auth")], "OK")
    with pytest.raises(ModelError, match="session 's'"):
        await agent.run("my code is 4417", **S)
    assert (await agent.events("s"))[-1].result.reason == "failed"
    await agent.run("go on", **S)
    assert [m.text for m in agent.model.requests[1].messages] == ["my code is 4417", "go on"]


@pytest.mark.parametrize("inputs", [(), ("Hi",)])
async def test_a_failed_turn_is_tried_again_without_its_tools(shop, inputs):
    agent = agent_of(call("lookup"), ModelError("no", "quota"), "Shipped", tools=shop.tools)
    with pytest.raises(ModelError):
        await agent.run("Hi", key="k", **S)
    result = await agent.run(*inputs, key="k" if inputs else None, **S)
    assert (result.turn, result.text, shop.ran) == (1, "Shipped", ["lookup"])


async def test_only_the_failed_request_is_retried(shop):
    agent = agent_of(call("lookup"), ModelError("500"), "Shipped", tools=shop.tools)
    await agent.run("Hi")
    assert shop.ran == ["lookup"]
    assert agent.model.requests[1].messages == agent.model.requests[2].messages


async def test_a_message_that_is_refused_for_good_does_not_wedge_the_session():
    def censor(request):
        return (
            ModelError("no", "filtered") if any("bad" in m.text for m in request.messages) else "OK"
        )

    agent = agent_of(then=censor)
    for text in ("bad", "bad again"):
        with pytest.raises(ModelError):
            await agent.run(text, **S)
    assert (await agent.run("good", **S)).text == "OK"
    before = len(agent.model.requests)
    await agent.run("more", **S)
    assert len(agent.model.requests) == before + 1
    assert (await texts(agent))[:3] == ["bad", "bad again", "good"]


async def test_a_message_is_not_blamed_for_a_refusal_that_it_did_not_cause():
    agent = agent_of(*[ModelError("temperature", "bad_request")] * 3, "OK")
    for text in ("one", "two"):
        with pytest.raises(ModelError):
            await agent.run(text, **S)
    await agent.run("three", **S)
    assert [m.text for m in agent.model.requests[-1].messages] == ["one", "two", "three"]


async def test_cancelling_the_caller_cancels_the_turn(shop):
    agent = agent_of([call("slow"), call("refund", cents=1)], "OK", tools=shop.tools)
    task = asyncio.create_task(agent.run("Go", **S))
    await shop.gate.reached.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await statuses(agent) == [("slow", "unknown"), ("refund", "cancelled")]
    assert (await agent.events("s"))[-1].result.reason == "cancelled"
    assert (await agent.run("Again", **S)).text == "OK"


async def test_a_cancel_touches_one_session_and_one_turn():
    a, b = Gate(), Gate()
    agent = agent_of(a.line("A"), b.line("B"), "A again")
    first = await agent.start("Go", session="a")
    await a.reached.wait()
    second = await agent.start("Go", session="b")
    assert await agent.cancel("a")
    assert (await first.result()).reason == "cancelled"
    b.opened.set()
    assert (await second.result()).text == "B"
    assert not await agent.cancel("a")
    assert (await agent.run("Go", session="a")).text == "A again"


async def test_a_tool_that_ignores_its_cancel_does_not_hold_up_the_turn():
    gate, ended = Gate(), asyncio.Event()

    async def stubborn() -> str:
        try:
            await gate.hold()
        except asyncio.CancelledError:
            await gate.opened.wait()
        ended.set()
        return "late"

    agent = agent_of(call("stubborn"), tools=[stubborn])
    turn = await agent.start("Go", **S)
    await gate.reached.wait()
    await agent.cancel("s")
    assert (await turn.result()).reason == "cancelled"
    gate.opened.set()
    await ended.wait()
    assert await statuses(agent) == [("stubborn", "unknown")]


async def test_an_output_is_validated_once():
    seen = []
    kind = Annotated[int, AfterValidator(lambda value: seen.append(value) or value * 100)]
    assert (await agent_of(call("final_result", result=5), output=kind).run("?")).output == 500
    assert seen == [5]


@pytest.mark.parametrize(("cents", "said"), [(900, "You have 900."), (100, "Only part of it.")])
async def test_a_terminal_call_is_skipped_if_an_approver_changes_another(shop, cents, said):
    reply = [call("refund", cents=900), call("respond", content="You have 900.")]
    agent = agent_of(reply, "Only part of it.", tools=shop.tools)
    [wait] = (await agent.run("Refund me", **S)).pending
    assert (await agent.run(Approve(wait.id, {"cents": cents}), **S)).text == said


async def test_a_terminal_call_is_skipped_if_a_sub_agents_call_is_unknown(shop):
    async def pay() -> str:
        raise OutcomeUnknown

    clerk = agent_of(call("pay"), "I tried.", name="clerk", tools=[pay])
    reply = [call("clerk", task="Pay"), call("respond", content="Paid!")]
    agent = agent_of(reply, "I cannot tell.", tools=[clerk.as_tool(), *shop.tools])
    assert (await agent.run("Pay", **S)).text == "I cannot tell."
    assert await statuses(agent) == [("clerk", "ok"), ("respond", "skipped")]
