"""What a model is told of calls that it cannot see: after a rewind, in a fork, in a sub-agent."""

import pytest

from tests.kit import S, agent_of, results_of
from turnlog import (
    Approve,
    Context,
    Deny,
    ModelError,
    OutcomeUnknown,
    Resolve,
    Suspend,
    ToolError,
    result_text,
    tool,
)
from turnlog.testing import call

PAY, DELEGATE = call("pay", cents=900), call("clerk", task="Pay")


def pay(cents: int):
    return f"Paid {cents}"


def wire(cents: int):
    raise OutcomeUnknown


@tool(resumable=True)
async def settle(ctx: Context, asks: bool):
    await ctx.step("advance", lambda: "paid")
    if asks:
        await ctx.input("IBAN?", str)
    raise ToolError("No IBAN")


def clerk_of(*script, tools, **options):
    return agent_of(*script, name="clerk", tools=tools, **options)


async def told(agent, session="s", **options):
    """All that the model reads in one more turn."""
    await agent.run("Well?", session=session, **options)
    messages = agent.model.requests[-1].messages
    return "\n".join(text for m in messages for text in (m.text, *map(result_text, m.results)))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("body", [pay, wire])
async def test_a_rewind_names_the_arguments_that_ran(body, background):
    tools = [tool(body, name="pay", approval=True, background=background)]
    async with agent_of(PAY, then="OK", tools=tools) as first:
        await first.run("Pay", **S)
        [wait] = await first.pending("s")
        await first.run(Approve(wait.id, {"cents": 5}), **S)
    note = await told(agent_of("OK", tools=tools, store=first.store), rewind=1)
    assert 'pay({"cents":5})' in note and "900" not in note


async def test_a_rewind_names_the_arguments_of_a_call_that_still_runs(shop):
    async def pay(cents: int):
        await shop.gate.hold()

    tools = [tool(pay, approval=True, background=True)]
    async with agent_of(PAY, then="OK", tools=tools) as agent:
        await agent.run("Pay", **S)
        [wait] = await agent.pending("s")
        await agent.run(Approve(wait.id, {"cents": 5}), **S)
        await shop.gate.reached.wait()
        note = await told(agent, rewind=1)
        shop.gate.opened.set()
    assert 'pay({"cents":5}), as an approver set it: sent to the background' in note


@pytest.mark.parametrize(
    ("script", "stands"),
    [
        ([PAY, ModelError("No", status=400, retryable=False)], "It had run pay"),
        ([call("wire", cents=1), "Done"], "may or may not have happened: wire"),
        (["I paid nothing"], "I paid nothing"),
    ],
)
async def test_a_rewind_keeps_what_happened_in_a_sub_agent(script, stands):
    agent = agent_of(DELEGATE, then="OK", tools=[clerk_of(*script, tools=[pay, wire])])
    await agent.run("Pay", **S)
    assert stands in await told(agent, rewind=1)


async def test_a_rewind_keeps_the_steps_that_had_finished():
    agent = agent_of(call("settle", asks=False), then="OK", tools=[settle])
    await agent.run("Pay", **S)
    assert "had finished, and stand: advance" in await told(agent, rewind=1)


async def test_a_rewind_keeps_what_a_resolution_found():
    agent = agent_of(call("wire", cents=1), then="OK", tools=[wire])
    await agent.run("Pay", **S)
    await agent.run("Hello", **S)
    [unknown] = await agent.unresolved()
    await agent.run(Resolve(unknown.id, "Reference 77"), **S)
    assert 'wire({"cents":1}): ran. Reference 77' in await told(agent, rewind=2)


async def test_a_fork_has_the_result_of_a_background_call_from_before_its_turn():
    tools = [tool(pay, approval=True, background=True)]
    async with agent_of(PAY, then="OK", tools=tools) as first:
        await first.run("Pay", **S)
        await first.run("Hello", **S)
        await first.run(Approve((await first.pending("s"))[0].id), **S)
    agent = agent_of("OK", tools=tools, store=first.store)
    copy = await agent.fork("s", turn=2)
    assert await agent.recover() == []
    said = await told(agent, copy)
    assert "Paid 900" in said and "Hello" not in said


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("asked", [PAY, DELEGATE])
async def test_a_fork_does_not_say_that_a_call_open_in_the_original_did_not_run(asked, background):
    clerk = clerk_of(PAY, tools=[tool(pay, approval=True)])
    tools = [tool(pay, approval=True, background=background), clerk.as_tool(background=background)]
    async with agent_of(asked, then="OK", tools=tools) as first:
        await first.run("Pay", **S)
    agent = agent_of(then="OK", tools=tools, store=first.store)
    copy = await agent.fork("s")
    assert (await agent.pending(copy), len(await agent.pending("s"))) == ([], 1)
    said = await told(agent, copy)
    assert "may have run or may yet run" in said
    assert not any(claim in said for claim in ("did not run", "unfinished", "has ended]"))


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_cancel_names_the_steps_that_had_finished_in_a_sub_agent(depth):
    clerk = clerk_of(call("settle", asks=True), tools=[settle])
    agent = agent_of(DELEGATE, tools=[clerk if depth == 1 else clerk_of(DELEGATE, tools=[clerk])])
    await agent.run("Pay", **S)
    await agent.cancel("s")
    assert "It had run the step advance of settle" in (await results_of(agent))[0].reason


async def test_a_sub_agent_that_leaves_an_idempotent_call_unresolved_is_unknown():
    clerk = clerk_of(call("wire", cents=1), tools=[tool(wire, idempotent=True)], max_steps=1)
    agent = agent_of(DELEGATE, "OK", tools=[clerk])
    await agent.run("Pay", **S)
    [result], [unknown] = await results_of(agent), await agent.unresolved()
    assert (result.status, unknown.name) == ("unknown", "wire")
    assert "may or may not have happened: wire" in result.reason


async def test_a_parent_is_told_of_an_edit_and_a_denial_that_its_sub_agent_never_read():
    clerk = clerk_of([PAY, call("pay", cents=700)], tools=[tool(pay, approval=True)])
    agent = agent_of(DELEGATE, then="OK", tools=[clerk])
    one, other = (await agent.run("Pay", **S)).pending
    await agent.takeover("s", by="ana")
    await agent.run(Approve(one.id, {"cents": 5}), Deny(other.id, "Fraud"), by="ana", **S)
    [result] = await results_of(agent)
    assert "It had run pay with arguments that an approver changed" in result.output
    assert "did not succeed: pay (denied)" in result.output


def handed_over(cents: int):
    raise Suspend("The bank has it")


async def given_up(agent, how):
    """All that the model reads after the session's one wait has ended in this way."""
    [wait] = await agent.pending("s")
    if how == "cancel":
        await agent.cancel("s")
    elif how == "deny":
        await agent.run(Deny(wait.id), **S)
    return await told(agent, **({"rewind": 1} if how == "rewind" else {"if_pending": "cancel"}))


@pytest.mark.parametrize("how", ["cancel", "deny", "message", "rewind"])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize(
    ("waiting", "is_out"),
    [
        (tool(pay, external=True), True),
        (tool(handed_over, name="pay"), True),
        (tool(pay, external=True, approval=True), False),
    ],
)
async def test_only_a_call_that_was_handed_out_may_have_run(waiting, is_out, depth, how):
    asked, tools = PAY, [waiting]
    for _ in range(depth):
        asked, tools = DELEGATE, [clerk_of(asked, then=echo, tools=tools)]
    agent = agent_of(asked, then="OK", tools=tools)
    await agent.run("Pay", **S)
    said = await given_up(agent, how)
    assert ("may have run" in said) == is_out
    assert not (is_out and "did not run" in said)


def echo(request):
    return result_text(request.messages[-1].results[0])


@pytest.mark.parametrize("background", [False, True])
async def test_an_external_call_that_expires_may_have_run(background):
    tools = [tool(pay, external=True, background=background, expires_in=1e-6)]
    async with agent_of(PAY, then="OK", tools=tools) as first:
        await first.run("Pay", **S)
    async with agent_of(then="OK", tools=tools, store=first.store) as agent:
        await agent.recover()
        assert "may have run" in await told(agent)
    [event] = [event for event in await first.events("s") if event.type == "tool_result"]
    assert (event.status, event.may_have_run) == ("expired", True)
