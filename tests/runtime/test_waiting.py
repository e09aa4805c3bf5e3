"""Approvals and external calls: no result while they wait, and exactly the real one afterwards."""

import pytest

from tests.kit import S, agent_of, collect, results_of, statuses
from turnlog import (
    Approve,
    Deny,
    InvalidAnswer,
    Media,
    Middleware,
    PendingCalls,
    Provide,
    Suspend,
    result_text,
    tool,
)
from turnlog.testing import call


async def suspended(agent):
    result = await agent.run("Go", **S)
    assert result.reason == "suspended"
    return [wait.id for wait in result.pending]


async def test_a_waiting_call_has_no_result_anywhere(shop):
    agent = agent_of([call("refund", cents=5), call("pick_date")], tools=shop.tools)
    events = await collect(agent.stream("Go", user="u", **S))
    assert [e.type for e in events if hasattr(e, "seq")] == [
        "turn_started", "message", "message", "tool_call", "tool_call", "suspended",
        "turn_finished",
    ]  # fmt: skip
    assert [(w.name, w.args, w.kind, w.reason, w.user, w.session) for w in events[-2].pending] == [
        ("refund", {"cents": 5}, "approval", "Refunds need a manager", "u", "s"),
        ("pick_date", {}, "external", None, "u", "s"),
    ]
    assert await agent.pending("s", user="u") == events[-1].result.pending
    assert await results_of(agent, user="u") == shop.ran == []


async def test_siblings_run_once_and_results_come_in_the_order_of_the_calls(shop):
    first = agent_of([call("pick_date"), call("lookup")], tools=shop.tools)
    [id] = await suspended(first)
    other = agent_of("Booked", tools=shop.tools, store=first.store)
    assert (await other.run(Provide(id, {"day": 3}), **S)).text == "Booked"
    assert shop.ran == ["lookup"]
    assert [r.output for r in other.model.requests[0].messages[-1].results] == [
        {"day": 3},
        "A1 shipped",
    ]


class Forgiving(Middleware):
    def __init__(self, kind):
        self.kind = kind

    async def on_acting(self, ctx, call, next):
        try:
            return await next(call)
        except self.kind:
            return "made up"


def ask_sync():
    raise Suspend("at the browser")


async def ask_async():
    raise Suspend("at the browser")


@pytest.mark.parametrize("body", [ask_sync, ask_async])
@pytest.mark.parametrize("middleware", [[], [Forgiving(Exception)], [Forgiving(BaseException)]])
async def test_a_tool_suspends_from_its_body(body, middleware):
    agent = agent_of(call("ask"), tools=[tool(body, name="ask")], middleware=middleware)
    [wait] = (await agent.run("Go", **S)).pending
    assert (wait.kind, wait.reason) == ("external", "at the browser")
    assert await results_of(agent) == []


async def test_partial_repeated_and_conflicting_answers(shop):
    agent = agent_of([call("pick_date")] * 2, "Both", "Later", tools=shop.tools)
    x, y = await suspended(agent)
    partial = await agent.run(Provide(x, "1"), **S)
    assert [wait.id for wait in partial.pending] == [y]
    log = await agent.export("s")
    assert await agent.run(Provide(x, "1"), **S) == partial
    assert await agent.export("s") == log
    done = await agent.run(Provide(y, "2"), **S)
    await agent.run("Another turn", **S)
    log = await agent.export("s")
    assert await agent.run(Provide(y, "2", by="someone else"), **S) == done
    assert [e.result for e in await collect(agent.stream(Provide(y, "2"), **S))] == [done]
    with pytest.raises(InvalidAnswer):
        await agent.run(Provide(x, "other"), **S)
    assert await agent.export("s") == log
    assert len(agent.model.requests) == 3


@pytest.mark.parametrize(
    "answers",
    [
        lambda refund, date: [Provide(refund, "forged")],
        lambda refund, date: [Approve(date)],
        lambda refund, date: [Approve(refund), Approve("call_nothing")],
        lambda refund, date: [Approve(refund), Deny(refund)],
        lambda refund, date: [Approve(refund, {"cents": "lots"})],
        lambda refund, date: [Approve(refund, ["not", "an", "object"])],
        lambda refund, date: [Deny(refund, reason=7)],
    ],
)
async def test_an_answer_that_does_not_fit_changes_nothing(shop, answers):
    agent = agent_of([call("refund", cents=5), call("pick_date")], tools=shop.tools)
    ids, log = await suspended(agent), await agent.export("s")
    with pytest.raises(InvalidAnswer):
        await agent.run(*answers(*ids), **S)
    assert await agent.export("s") == log


async def test_an_approval_is_refused_by_an_agent_that_lacks_the_tool(shop):
    agent = agent_of(call("refund", cents=5))
    [wait] = (await agent.run("Go", tools=shop.tools, **S)).pending
    with pytest.raises(InvalidAnswer, match="no tool 'refund'"):
        await agent.run(Approve(wait.id), **S)


async def test_edited_arguments_run_and_the_model_is_told(shop):
    agent = agent_of(call("refund", cents=500), "OK", tools=shop.tools)
    [id] = await suspended(agent)
    await agent.run(Approve(id, {"cents": 50}), by="ana", **S)
    assert shop.ran == ["refund 50"]
    assert '{"cents":50}' in result_text(agent.model.requests[1].messages[-1].results[0])
    assert [e.answer.by for e in await agent.events("s") if e.type == "answered"] == ["ana"]


async def test_denials_errors_and_media_are_stored_as_what_they_are(shop):
    agent = agent_of([call("refund", cents=5), *[call("pick_date")] * 2], "OK", tools=shop.tools)
    a, b, c = await suspended(agent)
    image = Media("image/png", b"\x89PNG")
    await agent.run(Deny(a, "too much"), Provide(b, "closed", error=True), Provide(c, image), **S)
    assert [(r.status, r.output, r.reason, r.media) for r in await results_of(agent)] == [
        ("denied", None, "too much", ()),
        ("error", "closed", None, ()),
        ("ok", None, None, (image,)),
    ]


async def test_a_function_decides_on_approval_from_validated_arguments():
    @tool(approval=lambda ctx, args: args["cents"] > 100 and "Over a dollar")
    def pay(cents: int): ...

    result = await agent_of([call("pay", cents=5), call("pay", cents="500")], tools=[pay]).run("Go")
    assert [wait.reason for wait in result.pending] == ["Over a dollar"]


async def test_an_approval_outlasts_a_later_wait_of_the_same_call():
    agent = agent_of(call("ask"), "OK", tools=[tool(ask_sync, name="ask", approval=True)])
    [id] = await suspended(agent)
    for _ in range(2):
        assert [w.kind for w in (await agent.run(Approve(id), **S)).pending] == ["external"]
    assert (await agent.run(Provide(id, "yes"), **S)).text == "OK"


async def test_a_terminal_call_asks_for_approval_only_after_its_siblings(shop):
    tools = [shop.refund, shop.respond.replace(approval=True)]
    agent = agent_of([call("respond", content="Done"), call("refund", cents=5)], tools=tools)
    [refund] = await suspended(agent)
    [respond] = (await agent.run(Approve(refund), **S)).pending
    assert (await agent.run(Approve(respond.id), **S)).text == "Done"


async def test_a_new_message_raises_and_stores_nothing(shop):
    agent = agent_of(call("refund", cents=5), tools=shop.tools)
    [id], log = await suspended(agent), await agent.export("s")
    with pytest.raises(PendingCalls, match="refund") as caught:
        await agent.run("Hello?", **S)
    assert caught.value.pending[0].id == id
    assert await agent.export("s") == log


async def test_a_new_message_can_cancel_the_waits(shop):
    agent = agent_of(call("refund", cents=5), "OK", tools=shop.tools)
    [id] = await suspended(agent)
    assert (await agent.run("Never mind", if_pending="cancel", **S)).turn == 2
    with pytest.raises(InvalidAnswer):
        await agent.run(Approve(id), **S)
    assert (await statuses(agent), shop.ran) == ([("refund", "cancelled")], [])


async def test_a_queued_message_is_seen_even_if_a_terminal_call_was_to_end_the_turn(shop):
    reply = [call("refund", cents=5), call("respond", content="Done")]
    agent = agent_of(reply, "And that too", tools=shop.tools)
    [id] = await suspended(agent)
    assert (await agent.run("Also this", if_pending="queue", **S)).reason == "suspended"
    assert (await agent.run(Approve(id), **S)).text == "And that too"
    assert [m.role for m in agent.model.requests[1].messages] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert agent.model.requests[1].messages == (await agent.history("s"))[:-1]


async def test_an_answer_and_a_message_can_come_together(shop):
    agent = agent_of(call("refund", cents=5), "OK", tools=shop.tools)
    [id] = await suspended(agent)
    await agent.run(Deny(id), "Offer a voucher", **S)
    assert agent.model.requests[1].messages[-1].text == "Offer a voucher"


async def test_cancel_settles_the_waits_of_a_suspended_session(shop):
    agent = agent_of(call("refund", cents=5), tools=shop.tools)
    await suspended(agent)
    assert await agent.cancel("s")
    assert (await agent.pending("s"), await statuses(agent)) == ([], [("refund", "cancelled")])


@pytest.mark.parametrize(
    "go_on", [lambda a: a.recover(), lambda a: a.run(**S), lambda a: a.run("Hi", **S)]
)
async def test_a_wait_past_its_deadline_expires(shop, go_on):
    agent = agent_of(call("refund", cents=5), "Too late", tools=shop.tools, expires_in=0)
    [id] = await suspended(agent)
    assert await agent.pending("s") == []
    with pytest.raises(InvalidAnswer, match="expired"):
        await agent.run(Approve(id), **S)
    await go_on(agent)
    assert await statuses(agent) == [("refund", "expired")]
    assert (await agent.history("s"))[-1].text == "Too late"


async def test_an_answer_goes_only_to_the_agent_that_waits_for_it(shop):
    support = agent_of(call("refund", cents=5), "Refunded.", name="support", tools=shop.tools)
    triage = agent_of(name="triage", tools=shop.tools, store=support.store)
    [wait] = (await support.run("Refund me.", **S)).pending
    await triage.run("Hello?", if_pending="queue", **S)
    with pytest.raises(InvalidAnswer, match="'support' waits for this answer"):
        await triage.run(Approve(wait.id), **S)
    assert shop.ran == []
    assert (await support.run(Approve(wait.id), **S)).text == "Refunded."


@pytest.mark.parametrize(("before", "after"), [({}, {"name": "a"}), ({"name": "a"}, {})])
async def test_an_agent_with_no_name_stands_for_any(shop, before, after):
    first = agent_of(call("refund", cents=5), tools=shop.tools, **before)
    [wait] = (await first.run("Refund me.", **S)).pending
    second = agent_of("Refunded.", tools=shop.tools, store=first.store, **after)
    assert (await second.run(Approve(wait.id), **S)).text == "Refunded."
