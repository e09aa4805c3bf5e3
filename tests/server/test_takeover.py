"""An operator takes a conversation over, replies, and hands it back."""

import asyncio

from tests.kit import Gate, agent_of, held_elsewhere
from tests.server.agui.tabs import post
from tests.server.live import agui_input, by_header, served
from turnlog import Middleware
from turnlog.server import Policy, create_app
from turnlog.testing import call

S = "/api/sessions/s"


def serving(agent):
    return served(create_app(agent, authenticate=by_header))


async def said(agent):
    return [(m.text, m.by) for m in await agent.history("s", user="mei") if m.text]


async def test_the_model_is_silent_until_the_hand_back_and_then_answers_the_user():
    await (agent := agent_of("hi", "back")).run("hello", session="s", user="mei")
    async with serving(agent) as client:
        mei, boss = client.of("mei"), client.of("boss")
        await boss.post(f"{S}/takeover?user=mei")
        assert (await mei.get(S))["operator"] == "boss"
        once = {"idempotency-key": "k"}
        for _ in range(2):
            assert (await mei.post(f"{S}/messages", {"text": "help"}, headers=once))["turn"] is None
            reply = {"idempotency-key": "r"}
            await boss.post(f"{S}/replies?user=mei", {"text": "Ann here"}, headers=reply)
        async with mei.request("POST", "/agui", json=agui_input("thanks")) as response:
            assert "RUN_FINISHED" in await response.text()
        assert len(agent.model.requests) == 1
        async with mei.follow(f"{S}/stream?after={(await mei.get(S))['head']}") as frames:
            await boss.post(f"{S}/handback?user=mei")
            await frames.until("session.status_idle")
        await mei.post(f"{S}/messages", {"text": "help"}, headers=once)
    assert (await said(agent))[2:] == [
        ("help", None), ("Ann here", "boss"), ("thanks", None), ("back", None)
    ]  # fmt: skip


async def test_the_agent_answers_in_a_fork_of_a_session_that_is_taken_over():
    await (agent := agent_of("hi", "here")).run("hello", session="s", user="mei")
    async with served(
        create_app(agent, authenticate=by_header, policy=Policy(fork=True))
    ) as client:
        mei = client.of("mei")
        await client.of("boss").post(f"{S}/takeover?user=mei")
        await mei.post(f"{S}/fork", {"to": "copy"})
        answered = await mei.post("/api/sessions/copy/messages", {"text": "?", "wait": True})
        assert (answered["result"]["text"], (await mei.get(S))["operator"]) == ("here", "boss")


async def test_a_hand_back_after_the_operators_own_reply_calls_no_model():
    await (agent := agent_of("hi")).run("hello", session="s")
    async with served(create_app(agent)) as client:
        await client.post(f"{S}/takeover")
        await client.post(f"{S}/replies", {"text": "Solved"})
        await client.post(f"{S}/handback")
        assert (await client.get(S))["operator"] is None
        for verb in ("takeover", "handback"):
            await client.post(f"/api/sessions/unknown/{verb}", None, 404)
    assert len(agent.model.requests) == 1


async def test_a_message_is_stored_as_middleware_left_it():
    class Redact(Middleware):
        async def on_agent(self, ctx, inputs, next):
            return await next([message.text.replace("4417", "****") for message in inputs])

    async with serving(agent := agent_of("hi", middleware=[Redact()])) as client:
        await client.of("mei").post(f"{S}/messages", {"text": "hello", "wait": True})
        await client.of("boss").post(f"{S}/takeover?user=mei")
        await client.of("mei").post(f"{S}/messages", {"text": "my code is 4417"})
    last = (await agent.history("s", user="mei"))[-1]
    assert (last.role, last.text) == ("user", "my code is ****")


async def test_a_wait_keeps_until_the_hand_back(shop):
    agent = agent_of(call("refund", cents=5), "paid", tools=shop.tools)
    [wait] = (await agent.run("go", session="s")).pending
    approval = {"answers": [{"type": "approve", "id": wait.id}], "wait": True}
    async with served(create_app(agent)) as client:
        await agent.takeover("s", by="ann")
        await client.post(f"{S}/messages", {"text": "well?"})
        assert (await client.post(f"{S}/answers", approval, 409))["error"]["code"] == "taken_over"
        assert (await client.post(f"{S}/continue", None, 409))["error"]["code"] == "taken_over"
        await client.post(f"{S}/handback")
        assert (await client.post(f"{S}/answers", approval))["result"]["text"] == "paid"


async def test_a_message_that_was_already_on_its_way_does_not_slip_past_a_takeover():
    await (agent := agent_of("hi")).run("hello", session="s")
    gate, lease = Gate(), agent.store.lease

    async def held_once(*args):
        if not gate.reached.is_set():
            await gate.hold()
        return await lease(*args)

    agent.store.lease = held_once
    async with served(create_app(agent)) as client:
        sending = asyncio.create_task(client.post(f"{S}/messages", {"text": "more"}))
        await gate.reached.wait()
        await client.post(f"{S}/takeover")
        gate.opened.set()
        assert (await sending)["turn"] is None
    assert len(agent.model.requests) == 1


async def test_a_wait_that_expires_during_a_takeover_wakes_the_model_by_no_route(shop):
    agent = agent_of(call("refund", cents=5), call("lookup"), tools=shop.tools, expires_in=0.001)
    await agent.run("go", session="s", user="mei")
    await agent.takeover("s", user="mei", by="boss")
    while await agent.pending("s", user="mei"):
        await asyncio.sleep(0)
    async with serving(agent) as client:
        mei = client.of("mei")
        assert (await post(client, name="mei")).outcome == {"type": "success"}
        await agent.recover()
        await mei.post(f"{S}/continue", None, 409)
        await mei.post(f"{S}/messages", {"text": "well?", "wait": True})
    assert (len(agent.model.requests), shop.ran) == (1, [])


async def test_another_operator_may_reply_and_hand_back():
    await (agent := agent_of("hi")).run("hello", session="s", user="mei")
    await agent.takeover("s", user="mei", by="ann")
    async with serving(agent) as client:
        boss = client.of("boss")
        await boss.post(f"{S}/replies?user=mei", {"text": "Me too"})
        assert (await boss.get(f"{S}?user=mei"))["operator"] == "ann"
        await boss.post(f"{S}/handback?user=mei")
        assert (await boss.get(f"{S}?user=mei"))["operator"] is None
    assert (await said(agent))[-1] == ("Me too", "boss")


async def test_a_message_that_is_queued_during_a_takeover_is_promised_no_turn():
    await (agent := agent_of("hi")).run("hello", session="s", user="mei")
    await agent.takeover("s", user="mei", by="ann")
    async with serving(agent) as client, held_elsewhere(agent, "s", "mei"):
        accepted = await client.of("mei").post(f"{S}/messages", {"text": "well?"})
    assert (accepted["queued"], accepted["turn"]) == (True, None)
