"""Conversations that last: questions, unknown calls, background calls, timers and hand-offs."""

from datetime import date

import pytest
from playwright.async_api import expect

from tests.console.kit import SESSION, button, card, replies, say, visit, waits
from tests.kit import agent_of, results_of
from turnlog import Context, Gate, OutcomeUnknown, tool
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_question_is_answered_in_a_form_made_from_its_type(console):
    @tool(resumable=True)
    async def change(ctx: Context):
        day = await ctx.input("Which day?", date)
        return [
            day.isoformat(),
            await ctx.input("Seats?", list[int]),
            await ctx.input("Sure?", bool),
        ]

    await (agent := agent_of(call("change"), "Done", tools=[change])).run("Go", session="s")
    async with console(agent, "#inbox") as page:
        day, seats, sure = (card(page, text) for text in ("Which day?", "Seats?", "Sure?"))
        await day.locator("input[type=date]").fill("2027-03-04")
        await button(day, "Answer").click()
        await button(seats, "Add Your answer").click()
        await seats.get_by_label("Your answer 1").fill("12")
        await button(seats, "Answer").click()
        await sure.get_by_role("combobox").select_option("No")
        await button(sure, "Answer").click()
        await visit(page, SESSION)
        await expect(replies(page)).to_have_text(["Done"])
    assert (await results_of(agent))[0].output == ["2027-03-04", [12], False]


async def test_unknown_calls_are_resolved_in_the_inbox_and_in_the_conversation(console):
    def charge(cents: int):
        raise OutcomeUnknown("The bank hung up.")

    agent = agent_of([call("charge", cents=111), call("charge", cents=222)], "Hm", tools=[charge])
    await agent.run("Pay", session="s")
    async with console(agent, "#inbox") as page:
        await card(page, "111").get_by_role("textbox").fill("ch_1")
        await button(card(page, "111"), "It happened").click()
        await expect(card(page, "111")).to_contain_text("charge did happen, confirmed by you")
        await visit(page, SESSION)
        await expect(page.locator(".event")).to_contain_text(["charge did happen"])
        await button(page, "It did not happen").click()
        await expect(page.locator(".event")).to_contain_text(["did happen", "did not happen"])
        await expect(waits(page).or_(page.locator("nav .count"))).to_have_count(0)
    resolved = [(e.happened, e.output) for e in await agent.events("s") if e.type == "resolved"]
    assert resolved == [(True, "ch_1"), (False, None)]


async def test_a_background_call_waits_in_the_inbox_while_the_chat_goes_on(console, shop):
    @tool(background=True, approval=[Gate("supervisor", expires_in=7300)])
    async def wire() -> str:
        await shop.gate.hold()
        return "sent"

    async with console(agent_of(call("wire"), "Asked", then="Noted", tools=[wire])) as page:
        await say(page, "Pay")
        await expect(replies(page)).to_have_text(["Asked"])
        await say(page, "And?")
        await expect(replies(page)).to_have_text(["Asked", "Noted"])
        await expect(page.locator(".call summary")).to_contain_text("in the backgroundwaiting")
        await visit(page, "#inbox")
        await expect(page.locator(".inbox .wait")).to_contain_text("Role: supervisor · Deadline")
        await button(page, "Approve").click()
        await expect(card(page, "wire")).to_contain_text("Approved by you")
        await shop.gate.reached.wait()
        await card(page, "wire").get_by_role("link").click()
        await page.locator(".call summary").click()
        await button(page, "Stop this call").click()
        await expect(page.locator(".call summary")).to_contain_text("outcome unknown")


async def test_hand_offs_and_timers_are_shown_where_they_happened(console):
    billing = agent_of("Billing here", name="billing")
    agent = agent_of(call("transfer_to_billing"), name="desk", handoffs=[billing])
    async with console(agent, SESSION) as page:
        await say(page, "A bill")
        await expect(replies(page)).to_have_text(["Billing here"])
        await agent.schedule("Ask again", after=3600, key="nudge", session="s")
        await agent.unschedule("nudge", session="s")
        told = ["Handed to the agent billing", "Ask again", "Timer nudge was dropped"]
        await expect(page.locator(".event")).to_contain_text(told)
