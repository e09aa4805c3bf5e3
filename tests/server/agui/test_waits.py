"""Interrupts, the client's own tools, and waits that are someone else's to answer."""

import asyncio

import pytest

from tests.kit import results_of, statuses
from tests.server.agui.tabs import CONFIRM, post, resolved, result, user
from turnlog import (
    Approve,
    Context,
    Gate,
    Message,
    Pending,
    Redact,
    Result,
    Suspend,
    ToolCall,
    Toolset,
    tool,
)
from turnlog.server import Policy
from turnlog.session import entries as e
from turnlog.testing import call

YES = {"approved": True}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


@pytest.mark.parametrize("name", ["boss", "mei"])
async def test_a_frontend_tool_is_left_to_the_client_and_its_result_is_stored(chat, name):
    agent, tab = await chat(call("confirm_order", item="tea"), "Ordered", name=name)
    run = await tab.say("Tea", tools=[CONFIRM])
    [asked] = tab.messages[1]["toolCalls"]
    assert asked["function"]["arguments"] == '{"item":"tea"}'
    assert run.outcome == {"type": "success", "pendingToolCallIds": [asked["id"]]}
    assert "TOOL_CALL_END" in run.types
    assert "TOOL_CALL_RESULT" not in run.types

    tab.messages = []  # a reload
    assert (await tab.run(tools=[CONFIRM])).outcome == run.outcome
    assert tab.messages[1]["toolCalls"] == [asked]

    tab.messages.append(result(asked["id"], "yes"))
    retry = tab.duplicate()
    await tab.run(tools=[CONFIRM])
    await retry.run(tools=[CONFIRM])
    for each in (tab, retry):
        assert [m.get("content") for m in each.messages] == ["Tea", None, "yes", "Ordered"]
    assert [(r.status, r.output) for r in await results_of(agent, user=name)] == [("ok", "yes")]


async def test_a_frontend_tools_error_is_an_error(chat):
    agent, tab = await chat(call("confirm_order"), "Sorry")
    [id] = (await tab.say("Tea", tools=[CONFIRM])).outcome["pendingToolCallIds"]
    tab.messages.append(result(id, "", error="no dialog"))
    await tab.run(tools=[CONFIRM])
    [stored] = await results_of(agent, user="boss")
    assert (stored.status, stored.output) == ("error", "no dialog")


@pytest.mark.parametrize("tools", [[CONFIRM], []])
async def test_a_message_gets_past_a_frontend_call_that_was_never_answered(chat, tools):
    agent, tab = await chat(call("confirm_order"), "Coffee it is", name="mei")
    await tab.say("Tea", tools=[CONFIRM])
    await tab.say("No, coffee", tools=tools)
    assert tab.chat == ["Tea", "No, coffee", "Coffee it is"]
    assert await statuses(agent, user="mei") == [("confirm_order", "denied")]


@pytest.mark.parametrize(
    ("payload", "ran", "status"),
    [
        (YES, ["refund 5"], "ok"),
        (YES | {"editedArgs": {"cents": 3}}, ["refund 3"], "ok"),
        ({"approved": False, "reason": "Too much"}, [], "denied"),
    ],
)
async def test_an_approval_is_an_interrupt_and_its_resume_is_safe_to_repeat(
    chat, shop, payload, ran, status
):
    agent, tab = await chat(call("refund", cents=5), "Done")
    first = await tab.say("Refund")
    [interrupt] = first.outcome["interrupts"]
    assert interrupt["message"] == "Refunds need a manager"
    assert "TOOL_CALL_RESULT" not in first.types
    retry = tab.duplicate()
    run = await tab.run(resume=[resolved(interrupt, payload)])
    [told] = run.of("TOOL_CALL_RESULT")
    assert (told["toolCallId"], told["metadata"]["status"]) == (interrupt["toolCallId"], status)
    assert "TOOL_CALL_START" not in run.types
    spent = sum(each[-1]["usage"][0]["totalTokens"] for each in (first, run))
    assert spent == (await agent.latest_turn("s", user="boss")).result.usage.total_tokens
    await retry.run(resume=[resolved(interrupt, payload)])
    assert tab.chat == retry.chat == ["Refund", "Done"]
    assert shop.ran == ran


async def test_an_answer_that_a_guard_rewrote_is_safe_to_repeat(chat):
    @tool(resumable=True)
    async def ask(ctx: Context) -> str:
        return await ctx.input("Your address?")

    agent, tab = await chat(call("ask"), "Done", tools=[ask], middleware=[Redact()])
    [interrupt] = (await tab.say("Mail me")).outcome["interrupts"]
    retry, other = tab.duplicate(), tab.duplicate()
    for each in (tab, retry):
        run = await each.run(resume=[resolved(interrupt, "mei@example.com")])
        assert (run.outcome, each.chat) == ({"type": "success"}, ["Mail me", "Done"])
    run = await other.run(resume=[resolved(interrupt, "ann@example.com")])
    assert run.error == "invalid_answer"
    assert "mei@" not in str(await agent.events("s", user="boss"))


async def test_a_server_tool_that_waits_is_an_interrupt_with_the_adapters_own_message(chat):
    agent, tab = await chat(call("pick_date"), "Booked")
    [interrupt] = (await tab.say("Book")).outcome["interrupts"]
    assert interrupt["message"] == "pick_date is waiting for a result."
    assert (await agent.pending("s", user="boss"))[0].reason is None
    await tab.run(resume=[resolved(interrupt, {"day": 3})])
    assert [r.output for r in await results_of(agent, user="boss")] == [{"day": 3}]


async def test_a_repeated_approval_is_not_the_result_of_a_later_wait(chat):
    @tool(approval=True)
    def wire() -> str:
        raise Suspend("The bank confirms")

    agent, tab = await chat(call("wire"), tools=[wire])
    await tab.say("Pay")
    retry, resume = tab.duplicate(), [resolved(tab.interrupts[0], YES)]
    await tab.run(resume=resume)
    await retry.run(resume=resume)
    assert [each["message"] for each in retry.interrupts] == ["The bank confirms"]
    assert await statuses(agent, user="boss") == []


async def test_a_step_with_both_kinds_gives_its_interrupts_first(chat):
    _, tab = await chat([call("confirm_order"), call("refund", cents=5)], "Done")
    [interrupt] = (await tab.say("Go", tools=[CONFIRM])).outcome["interrupts"]
    run = await tab.run(resume=[resolved(interrupt, YES)], tools=[CONFIRM])
    tab.messages.append(result(*run.outcome["pendingToolCallIds"], "yes"))
    await tab.run(tools=[CONFIRM])
    assert tab.chat == ["Go", "Done"]


async def test_a_wait_for_someone_else_is_a_status_and_does_not_lock_the_chat(chat, shop):
    agent, tab = await chat(call("refund", cents=5), "Refunded, and noted", name="mei")
    for text in ("Refund", "Also, I moved"):
        assert (await tab.say(text)).outcome == {"type": "success"}
        [status] = [m["content"] for m in tab.messages if m["role"] == "activity"]
        assert status["message"] == "Refunds need a manager"
    run = await tab.run(resume=[resolved({"id": status["toolCallId"]}, YES)])
    assert (run.error, shop.ran) == ("forbidden", [])
    await agent.run(Approve(status["toolCallId"]), session="s", user="mei")
    await tab.run()
    assert tab.chat == ["Refund", "Also, I moved", "Refunded, and noted"]
    assert "activity" not in [message["role"] for message in tab.messages]


async def test_a_policy_lets_an_end_user_answer(chat, shop):
    _, tab = await chat(
        call("refund", cents=5), "Done", name="mei", policy=Policy(answer=["refund"])
    )
    await tab.say("Refund")
    assert tab.interrupts[0]["metadata"]["toolInput"] == {"cents": 5}
    await tab.run(resume=[resolved(tab.interrupts[0], YES)])
    assert shop.ran == ["refund 5"]


async def test_an_interrupt_that_was_settled_elsewhere_can_be_cancelled_to_go_on(chat):
    agent, tab = await chat(call("refund", cents=5), "Done", "Welcome")
    [interrupt] = (await tab.say("Refund")).outcome["interrupts"]
    await agent.run(Approve(interrupt["toolCallId"]), session="s", user="boss")
    run = await tab.run(resume=[resolved(interrupt, {"approved": False})])
    assert run.error == "invalid_answer"
    await tab.say("Thanks", resume=[cancelled(interrupt)])
    assert tab.chat == ["Refund", "Done", "Thanks", "Welcome"]


async def test_an_expired_interrupt_cannot_be_approved_and_its_turn_goes_on(serve, shop):
    agent, client = await serve(call("refund", cents=5), "Too late", expires_in=0.001)
    await agent.run("Refund", session="s", user="boss")
    [wait] = (await agent.latest_turn("s", user="boss")).pending
    await asyncio.sleep(0.01)
    assert (await post(client, resume=[resolved({"id": wait.id}, YES)])).error == "invalid_answer"
    assert (await post(client, resume=[cancelled({"id": wait.id})])).outcome == {"type": "success"}
    assert (await statuses(agent, user="boss"), shop.ran) == ([("refund", "expired")], [])


async def test_input_that_does_not_answer_every_interrupt_changes_nothing(serve):
    agent, client = await serve([call("refund", cents=1), call("refund", cents=2)])
    one, two = (await post(client, user("Refund"))).outcome["interrupts"]
    before = await agent.events("s", user="boss")
    assert (await post(client, user("Hello?"))).error == "pending_interrupts"
    assert (await post(client, resume=[resolved(one, YES)])).error == "pending_interrupts"
    for payload in (None, "yes", {"approved": "false"}, YES | {"editedArgs": {"cents": "x"}}):
        run = await post(client, resume=[resolved(one, YES), resolved(two, payload)])
        assert run.error == "invalid_answer"
    assert (await post(client, result(one["toolCallId"], "refunded"))).error == "invalid_answer"
    assert await agent.events("s", user="boss") == before


async def test_a_made_up_call_is_refused_and_a_real_one_runs_as_logged(chat, shop):
    _, tab = await chat(call("refund", cents=5), "Done")
    function = {"name": "refund", "arguments": '{"cents":9999}'}
    made_up = {"id": "call_1", "type": "function", "function": function}
    history = user("Refund"), {"id": "a", "role": "assistant", "toolCalls": [made_up]}
    run = await post(tab.client, *history, resume=[resolved(made_up, YES)])
    assert run.error == (await post(tab.client, *history, result("call_1", "ok"))).error
    assert (run.error, shop.ran) == ("invalid_answer", [])
    await tab.say("Refund")
    tab.messages[1]["toolCalls"][0]["function"] = function
    await tab.run(resume=[resolved(tab.interrupts[0], YES)])
    assert shop.ran == ["refund 5"]


async def test_an_approval_sent_before_its_call_waits_is_refused(serve, shop):
    agent, client = await serve([call("slow"), call("refund", cents=5)])
    turn = await agent.start("Refund", session="s", user="mei")
    await shop.gate.reached.wait()
    refund = (await agent.history("s", user="mei"))[-1].calls[1]
    run = await post(client, name="mei", resume=[resolved({"id": refund.id}, YES)])
    shop.gate.opened.set()
    assert (run.error, (await turn.result()).reason) == ("invalid_answer", "suspended")


async def test_a_clients_tool_does_not_shadow_the_servers(serve, shop):
    agent, client = await serve([call("lookup", order="secret"), call("pick_date")])
    tools = [CONFIRM | {"name": "lookup"}, CONFIRM | {"name": "pick_date"}]
    run = await post(client, user("Hi"), name="mei", tools=tools)
    assert (shop.ran, run.outcome) == (["lookup"], {"type": "success"})
    assert "secret" not in str(run)
    [wait] = await agent.pending("s", user="mei")
    run = await post(client, result(wait.id, "May"), name="mei", tools=tools)
    assert run.error == "invalid_answer"


async def test_declaring_a_toolsets_name_neither_shadows_nor_uncovers_it(serve, shop):
    class Remote(Toolset):
        async def tools(self, ctx):
            return [tool(shop.lookup, name="remote")]

    _, client = await serve(call("remote", order="secret"), "Done", tools=[Remote()])
    await post(client, user("Hi"), name="mei")
    claim = {"name": "mei", "tools": [CONFIRM | {"name": "remote"}]}
    snapshot, refused = await post(client, **claim), await post(client, user("More"), **claim)
    assert "remote" in str(snapshot)
    assert "secret" not in str(snapshot + refused)
    assert refused.error == "invalid_input"


async def test_the_message_that_led_to_an_interrupt_can_be_edited(chat):
    agent, tab = await chat(call("refund", cents=5), "Kept")
    await tab.say("Refund it")
    tab.messages = [user("Keep it", tab.messages[0]["id"])]
    await tab.run(resume=[cancelled(tab.interrupts[0])])
    assert (tab.chat, tab.interrupts) == (["Keep it", "Kept"], [])
    assert [message.text for message in agent.model.requests[-1].messages] == ["Keep it"]


@pytest.mark.parametrize("line", [call("confirm_order"), call("refund", cents=5)])
async def test_an_open_wait_does_not_keep_a_message_from_the_operator(chat, line):
    agent, tab = await chat(line, name="mei", policy=Policy(answer=["refund"]))
    before = (await tab.say("Go", tools=[CONFIRM])).outcome
    await tab.client.of("boss").post("/api/sessions/s/takeover?user=mei")
    resume = [cancelled(interrupt) for interrupt in tab.interrupts]
    assert (await tab.say("Help", tools=[CONFIRM], resume=resume)).outcome == before
    assert (await post(tab.client, user("Anyone?"), name="mei")).outcome == before
    said = [e.message.text for e in await agent.events("s", user="mei") if e.type == "message"]
    assert said == ["Go", "", "Help", "Anyone?"]


@pytest.mark.parametrize("writes", [False, True])
async def test_a_takeover_refuses_only_the_answers_that_are_the_operators(chat, writes):
    @tool(approval=Gate("user"))
    def wire() -> str:
        return "wired"

    line = [call("refund", cents=5), call("wire"), call("confirm_order")]
    policy = Policy(answer=["refund"])
    agent, tab = await chat(line, "Done", name="mei", tools=[wire], policy=policy)
    await tab.say("Go", tools=[CONFIRM])
    await agent.takeover("s", user="mei", by="ann")
    *_, own = await agent.pending("s", user="mei")
    tab.messages += [result(own.call_id, "yes"), *[user("Help")] * writes]
    run = await tab.run(tools=[CONFIRM], resume=[resolved(each, YES) for each in tab.interrupts])
    assert sorted(await statuses(agent, user="mei")) == [("confirm_order", "ok"), ("wire", "ok")]
    assert [wait.name for wait in await agent.pending("s", user="mei")] == ["refund"]
    if writes:
        assert [each["metadata"]["toolName"] for each in run.outcome["interrupts"]] == ["refund"]
        assert "Help" in [message.text for message in await agent.history("s", user="mei")]
    else:
        assert run.error == "taken_over"
    await agent.handback("s", user="mei")
    await tab.run(tools=[CONFIRM], resume=[resolved(each, YES) for each in tab.interrupts])
    assert await agent.pending("s", user="mei") == []


def gated(*roles):
    @tool(approval=[Gate(role, f"Gate {n}") for n, role in enumerate(roles)])
    def wire(cents: int) -> str:
        raise Suspend("The bank confirms")

    return wire


async def test_one_call_waits_several_times_in_a_row(chat):
    agent, tab = await chat(call("wire", cents=5), "Sent", tools=[gated("user", None, "user")])
    await tab.say("Pay")
    seen = []
    for payload in (YES, YES, YES, "confirmed"):
        [interrupt] = tab.interrupts
        seen.append(interrupt)
        retry, resume = tab.duplicate(), [resolved(interrupt, payload)]
        await tab.run(resume=resume)
        await retry.run(resume=resume)
        assert retry.interrupts == tab.interrupts
    assert [each["message"] for each in seen] == ["Gate 0", "Gate 1", "Gate 2", "The bank confirms"]
    assert [each["metadata"].get("role") for each in seen] == ["user", None, "user", None]
    assert len({each["id"] for each in seen}) == 4
    assert {each["toolCallId"] for each in seen} == {tab.messages[1]["toolCalls"][0]["id"]}
    assert tab.chat == ["Pay", "Sent"]
    assert [r.output for r in await results_of(agent, user="boss")] == ["confirmed"]


async def test_an_end_user_learns_of_their_gate_once_a_supervisor_has_passed_the_first(chat):
    agent, tab = await chat(call("wire", cents=5), name="mei", tools=[gated("supervisor", "user")])
    await tab.say("Pay")
    [status] = [m["content"] for m in tab.messages if m["role"] == "activity"]
    assert status["role"] == "supervisor"
    await agent.run(Approve(status["toolCallId"]), session="s", user="mei")
    await tab.say("Any news?")
    [interrupt] = tab.interrupts
    assert interrupt["metadata"]["toolInput"] == {"cents": 5}
    assert "editedArgs" not in interrupt["responseSchema"]["properties"]
    assert "activity" not in [message["role"] for message in tab.messages]
    edit = [resolved(interrupt, YES | {"editedArgs": {"cents": 9}})]
    assert (await post(tab.client, name="mei", resume=edit)).error == "forbidden"
    await tab.run(resume=[resolved(interrupt, YES)])
    assert [wait.kind for wait in await agent.pending("s", user="mei")] == ["external"]


async def test_a_message_is_kept_if_someone_elses_run_ended_on_the_users_interrupt(chat):
    script = call("refund", cents=5), call("pick_date")
    agent, tab = await chat(*script, name="mei", policy=Policy(answer=["pick_date"]))
    await tab.say("Rebook me")
    [wait] = await agent.pending("s", user="mei")
    await agent.run(Approve(wait.id), session="s", user="mei", by="ann")
    assert (await tab.say("News?")).outcome["type"] == "interrupt" and tab.chat[-1] == "News?"


async def test_declaring_the_name_of_an_earlier_runs_tool_does_not_uncover_its_call(serve, shop):
    agent, client = await serve(call("once", order="secret"), "Done", call("once", order="own"))
    await agent.run("Hi", session="s", user="mei", tools=[tool(shop.lookup, name="once")])
    claim = {"name": "mei", "tools": [CONFIRM | {"name": "once"}]}
    seen = str(await post(client, user("More"), **claim) + await post(client, **claim))
    assert "own" in seen and "secret" not in seen


async def test_an_end_users_edit_does_not_take_an_operators_reply_back(chat):
    agent, tab = await chat("A1", name="mei")
    await tab.say("U1")
    await agent.append("No refund", session="s", user="mei", by="ann")
    await tab.run()
    tab.messages = [user("Edited", tab.messages[0]["id"])]
    await tab.run()
    assert tab.chat == ["U1", "A1", "No refund"]


async def test_a_clients_call_that_format_1_stored_is_still_theirs_to_answer(chat):
    agent, tab = await chat("Ordered", name="mei")
    asked = ToolCall("call_1", "confirm_order", '{"item":"tea"}')
    reason = "The user's app runs this tool."
    wait = Pending(asked.id, asked.name, asked.args, "external", 0, reason)
    log = [
        e.Began(1, "agent"),
        e.Said(Message.user("Tea", id="u")),
        e.Replied(Message("assistant", (asked,), "a")),
        e.Started(asked.id),
        e.Waited(asked.id, "external", (wait,)),
        e.Ended(Result("suspended", 1, pending=[wait])),
    ]
    await agent.create(log, session="s", user="mei")
    assert (await tab.run(tools=[CONFIRM])).outcome["pendingToolCallIds"] == [asked.id]
    assert tab.messages[1]["toolCalls"][0]["function"]["arguments"] == asked.arguments
    tab.messages.append(result(asked.id, "yes"))
    await tab.run(tools=[CONFIRM])
    assert tab.chat == ["Tea", "Ordered"]


async def test_an_end_user_is_not_told_that_a_call_with_bad_arguments_ran(chat):
    _, tab = await chat(call("refund", cents="secret"), "Sorry", name="mei")
    [told] = (await tab.say("Refund")).of("TOOL_CALL_RESULT")
    assert told["content"] == "This call failed."


async def test_a_client_that_keeps_only_its_own_messages_can_pass_over_its_tool(serve):
    agent, client = await serve(call(CONFIRM["name"]), "As you wish")
    first = user("Tea")
    await post(client, first, tools=[CONFIRM])
    await post(client, first, user("Never mind"), tools=[CONFIRM])
    *_, results, said, reply = await agent.history("s", user="boss")
    assert (results.results[0].status, said.text, reply.text) == (
        "denied",
        "Never mind",
        "As you wish",
    )


async def test_a_resume_need_not_answer_an_interrupt_that_began_after_its_own(chat, shop):
    @tool(approval=[Gate("supervisor"), Gate("user")])
    def upgrade() -> str:
        return "upgraded"

    script = [call("refund", cents=5), call("upgrade")]
    agent, tab = await chat(script, tools=[upgrade], name="mei", policy=Policy(answer=["refund"]))
    [refund] = (await tab.say("Both")).outcome["interrupts"]
    _, gate = await agent.pending("s", user="mei")
    await agent.run(Approve(gate.id), session="s", user="mei", by="ann")
    [later] = (await tab.run(resume=[resolved(refund, YES)])).outcome["interrupts"]
    assert (later["metadata"]["toolName"], shop.ran) == ("upgrade", ["refund 5"])
