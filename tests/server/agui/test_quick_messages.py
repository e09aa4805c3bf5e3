"""A client sends a message again with the next one, while its first request is under way."""

import asyncio

import pytest

from tests.kit import held_elsewhere, statuses
from tests.server.agui.tabs import CONFIRM, post, user
from tests.server.live import overtake
from turnlog import Middleware, ModelError
from turnlog.testing import call

AT = {"session": "s", "user": "boss"}
ONE, TWO = user("one"), user("two")


class NoPasswords(Middleware):
    async def on_input(self, ctx, message):
        return ctx.stop("No passwords.") if message.text == "password" else message


async def said(agent):
    events = await agent.events(**AT)
    return [e.message.text for e in events if e.type == "message" and e.role == "user"]


@pytest.mark.parametrize("first", ["Hello.", ModelError("auth"), "taken over"])
async def test_each_is_stored_once(serve, monkeypatch, first):
    agent, client = await serve(first, then="Hello.")
    if first == "taken over":
        await agent.append("Ann here", **AT)
        await agent.takeover(**AT, by="ann")
    overtake(monkeypatch, lambda: post(client, ONE))
    await post(client, ONE, TWO)
    assert await said(agent) == ["one", "two"]


async def test_each_is_queued_once(serve, monkeypatch, shop):
    agent, client = await serve(call("slow"), then="Hello.")
    await agent.start("zero", **AT)
    await shop.gate.reached.wait()
    requests = []

    async def queued(text):
        async for event in agent.follow(**AT):
            if event.type == "queued" and event.message.text == text:
                return

    async def send_one():
        requests.append(asyncio.create_task(post(client, ONE)))
        await queued("one")

    overtake(monkeypatch, send_one)
    requests.append(asyncio.create_task(post(client, ONE, TWO)))
    await queued("two")
    shop.gate.opened.set()
    await asyncio.gather(*requests)
    assert await said(agent) == ["zero", "one", "two"]


async def test_a_blocked_message_leaves_the_next_one_alone(chat):
    agent, tab = await chat("Hello.", middleware=[NoPasswords()])
    tab.messages.append(user("password"))
    await tab.say("two")
    assert (tab.chat, await said(agent)) == (["two", "Hello."], ["two"])


async def test_a_blocked_message_leaves_the_next_one_in_the_queue(serve):
    agent, client = await serve(then="Hello.", middleware=[NoPasswords()])
    await agent.run("zero", **AT)
    async with held_elsewhere(agent, **AT):
        await post(client, user("password"), TWO)
    assert await said(agent) == ["zero", "two"]


async def test_an_old_message_that_comes_again_denies_no_later_call(serve):
    agent, client = await serve(*["Hello."] * 6, call("confirm_order"), then="Hello.")
    for message in [ONE, *(user("more") for _ in range(6))]:
        await post(client, message, tools=[CONFIRM])
    await post(client, ONE, tools=[CONFIRM])
    assert await statuses(agent, **AT) == [] and len(await agent.pending(**AT)) == 1
