"""Background calls, questions, hand-offs and bursts, through the real client."""

import asyncio

import pytest

from tests.kit import Gate, agent_of, until
from tests.server.agui.tabs import resolved, user
from turnlog import Context, tool
from turnlog import Gate as Approver
from turnlog.testing import call

AT = {"session": "s", "user": "mei"}


def of_role(tab, role):
    return [message for message in tab.messages if message["role"] == role]


async def test_the_chat_goes_on_beside_a_background_call_and_its_wait(chat, shop):
    crawl = tool(shop.slow, name="crawl", background=True, approval=[Approver("user")])
    script = [call("crawl"), "Asked", "Nine", "Not yet", "Done", "Welcome"]
    agent, tab = await chat(*script, tools=[crawl], name="mei")
    run = await tab.say("Go")
    assert [event["name"] for event in run.of("CUSTOM")] == ["turnlog.deferred"]
    assert run.outcome == (await tab.say("When do you open?")).outcome == {"type": "success"}
    [status] = of_role(tab, "activity")
    await tab.run(resume=[resolved(status["content"]["interrupt"], {"approved": True})])
    await shop.gate.reached.wait()
    await tab.say("Well?")
    assert of_role(tab, "activity") == of_role(tab, "tool") == []

    head = await agent.head(**AT)
    shop.gate.opened.set()
    await until(agent, "turn_finished", **AT, after=head)
    await tab.say("Thanks")
    await tab.run()
    assert tab.chat[-5:] == ["Well?", "Not yet", "Done", "Thanks", "Welcome"]
    assert len(of_role(tab, "tool")) == 1


async def test_a_question_is_an_interrupt_with_its_schema(chat):
    @tool(resumable=True)
    async def change(ctx: Context) -> str:
        return f"{await ctx.input('Seats?', int)} {await ctx.input('Pay the fee?', bool)}"

    agent, tab = await chat(call("change"), "Changed", tools=[change], name="mei")
    [first] = (await tab.say("Go")).outcome["interrupts"]
    asked = first["reason"], first["message"], first["responseSchema"]
    assert asked == ("input_required", "Seats?", {"type": "integer"})
    [second] = (await tab.run(resume=[resolved(first, 2)])).outcome["interrupts"]
    await tab.run(resume=[resolved(second, False)])
    assert agent.model.requests[-1].messages[-1].results[0].output == "2 False"
    assert tab.chat == ["Go", "Changed"]


async def test_a_hand_off_is_announced(chat):
    billing = agent_of("Billing here", name="billing")
    _, tab = await chat(call("transfer_to_billing"), handoffs=[billing], name="mei")
    [event] = (await tab.say("My bill")).of("CUSTOM")
    assert (event["name"], event["value"]) == ("turnlog.handoff", {"agent": "billing"})
    assert tab.chat == ["My bill", "Billing here"]


async def test_a_burst_gets_one_reply_in_every_tab(chat):
    gate = Gate()
    agent, tab = await chat(gate.line("One"), "Two", name="mei")
    tab.messages.append(user("a"))
    tabs, runs = [tab], [asyncio.create_task(tab.run())]
    await gate.reached.wait()
    for text in "bc":
        head = await agent.head(**AT)
        tabs.append(tabs[-1].duplicate())
        runs.append(asyncio.create_task(tabs[-1].say(text)))
        await until(agent, "queued", **AT, after=head)
    tabs.append(reloaded := tab.duplicate())
    reloaded.messages = []
    reloaded.got.clear()
    runs.append(asyncio.create_task(reloaded.run()))
    await reloaded.got["MESSAGES_SNAPSHOT"].wait()
    gate.opened.set()
    await asyncio.gather(*runs)
    assert tab.chat == ["a", "One"]
    assert [each.chat for each in tabs[1:]] == [["a", "One", "b", "c", "Two"]] * 3
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("keep", [-1, 1], ids=["the reply alone", "back to the question"])
@pytest.mark.parametrize("cause", ["result", "notice"])
async def test_regenerating_a_reply_to_news_runs_no_earlier_turn(chat, shop, cause, keep):
    crawl = tool(shop.slow, name="crawl", background=True)
    calls = [call("lookup"), call("crawl")] if cause == "result" else [call("lookup")]
    agent, tab = await chat(calls, "Paid", "News", tools=[crawl], name="mei")
    await tab.say("Pay")
    head = await agent.head(**AT)
    shop.gate.opened.set()
    if cause == "notice":
        await agent.notify("It is late.", **AT)
    await until(agent, "turn_finished", **AT, after=head)
    await tab.run()
    before = await agent.events(**AT)
    del tab.messages[keep:]
    assert (await tab.run()).error == "not_editable"
    assert (tab.chat, await agent.events(**AT)) == (["Pay", "Paid", "News"], before)
