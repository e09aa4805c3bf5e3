"""A retry is told from an edit, whatever a guard has made of the message."""

import itertools
import re

import pytest

from tests.kit import Gate, until
from tests.server.agui.tabs import post, resolved, user
from turnlog import Message, Middleware, Text
from turnlog.session import originals
from turnlog.testing import call

PAY = "Pay 5 with 4111 1111 1111 1111, please."
BOSS = {"session": "s", "user": "boss"}


class Rewriting(Middleware):
    def __init__(self, rewrite):
        self.rewrite, self.count = rewrite, itertools.count()

    def rewritten(self, message):
        return message.replace(content=(Text(self.rewrite(message.text, next(self.count))),))


class OnInput(Rewriting):
    async def on_input(self, ctx, message):
        return self.rewritten(message)


class OnAgent(Rewriting):
    async def on_agent(self, ctx, inputs, next):
        return await next([self.rewritten(message) for message in inputs])


def token(text, count):
    return re.sub(r"\d[\d ]{18}", f"<token {count}>", text)


def paraphrase(text, count):
    return f"Request number {count}"


@pytest.fixture
def restart(monkeypatch):
    secrets = itertools.count()
    return lambda: monkeypatch.setattr(originals, "_SECRET", b"%d" % next(secrets))


@pytest.mark.parametrize("guard", [OnInput(token), OnInput(paraphrase), OnAgent(token)])
async def test_a_retry_is_no_edit_and_an_edit_is_no_retry(serve, restart, guard):
    agent, client = await serve(then=lambda request: "Done.", middleware=[guard])
    for turns, text in enumerate([PAY, PAY.replace("Pay 5", "Pay 50")], 1):
        await post(client, user(text, "m"))
        await post(client, user(text, "m"))
        restart()
        await post(client, user(text, "m"))
        assert len(agent.model.requests) == turns


async def test_an_edit_of_only_what_was_taken_out_is_noticed(serve):
    agent, client = await serve("A1", "A2", middleware=[OnInput(token)])
    await post(client, user(PAY, "m"))
    await post(client, user(PAY.replace("4111", "4222"), "m"))
    assert [m.text for m in await agent.history(**BOSS)] == ["Pay 5 with <token 1>, please.", "A2"]


async def test_the_retry_of_a_message_that_was_queued_is_no_edit(serve):
    gate = Gate()
    agent, client = await serve(gate.line("A1"), "A2", middleware=[OnInput(token)])
    await agent.start("Hi", **BOSS)
    await gate.reached.wait()
    queued = await agent.start(Message.user(PAY, id="m"), **BOSS, if_running="queue")
    await until(agent, "queued", user="boss")
    gate.opened.set()
    await queued.result()
    await post(client, user(PAY, "m"))
    assert len(agent.model.requests) == 2


async def test_no_guess_at_what_was_taken_out_can_be_tested_against_the_log(serve, restart):
    agent, client = await serve("A1", middleware=[OnInput(token)])
    await post(client, user(PAY, "m"))
    [logged, _] = await agent.history(**BOSS)
    restart()
    guesses = [Message.user(PAY.replace("4111", str(first))) for first in range(4100, 4200)]
    assert {originals.is_edit(guess, logged) for guess in guesses} == {False}
    await agent.redact("s", "m", user="boss")
    assert logged.original.encode() not in await agent.export("s", user="boss")


async def test_a_denial_whose_reason_a_guard_rewrote_is_safe_to_repeat(serve):
    agent, client = await serve(call("refund", cents=5), "Done.", middleware=[OnInput(token)])
    asked = user("Refund", "m")
    [interrupt] = (await post(client, asked)).outcome["interrupts"]
    resume = [resolved(interrupt, {"approved": False, "reason": PAY})]
    for _ in range(2):
        assert (await post(client, asked, resume=resume)).outcome == {"type": "success"}
    assert len(agent.model.requests) == 2 and "4111 1111" not in repr(agent.model.requests)
