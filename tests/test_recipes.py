"""The manual's recipes, as they are printed, lose nothing that an agent says."""

import ast
import asyncio
import hmac
import json
from itertools import count

import httpx2
import pytest
from mcp import Client

from tests.kit import Gate, agent_of
from tests.manual import ROOT, blocks_in
from turnlog import Approve, Middleware, tool
from turnlog.stores import MemoryStore
from turnlog.testing import call


class NoPasswords(Middleware):
    async def on_input(self, ctx, message):
        return ctx.stop("No passwords.") if "password" in message.text else message


class McpUser:
    def __init__(self, page):
        self._server, self._bookmark, self._heard = page["server"], {}, []

    async def say(self, text):
        async with Client(self._server) as client:
            answer = await client.call_tool("ask_orders", {"question": text, **self._bookmark})
        self._bookmark = {"bookmark": answer.structured_content["bookmark"]}
        self._heard += answer.structured_content["reply"].split("\n\n")

    async def heard(self):
        return self._heard


class ChannelUser:
    def __init__(self, page):
        self._page, self._ids = page, count()
        page["sent"].clear()

    async def say(self, text):
        """Delivers it twice, and waits for its turn."""
        agent, id = self._page["agent"], f"m{next(self._ids)}"
        body = json.dumps({"id": id, "from": "mei", "text": text}).encode()
        signed = {"x-signature": hmac.new(self._page["SECRET"], body, "sha256").hexdigest()}
        transport = httpx2.ASGITransport(self._page["app"])
        async with httpx2.AsyncClient(transport=transport, base_url="http://app") as http:
            for _ in range(2):
                assert (await http.post("/inbound", content=body, headers=signed)).is_success
        await agent.run(text, user="mei", session="channel", key=id, if_pending="queue")
        await self._page["send_replies"](follow=False)

    async def heard(self):
        return [text for _, text in self._page["sent"].values()]


@pytest.fixture(params=[McpUser, ChannelUser])
async def user_of(request):
    code, page = "\n".join(blocks_in((ROOT / "docs/recipes.md").read_text("utf-8"))), {}
    await eval(compile(code, "recipes.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), page)

    def user_of(agent):
        page["agent"] = agent
        return request.param(page)

    return user_of


async def where_is(agent):
    [session] = await agent.sessions()
    return {"session": session.session, "user": session.user}


async def test_a_reply_that_a_background_result_follows_is_delivered(user_of):
    gate, reported = Gate(), asyncio.Event()

    class Watched(MemoryStore):
        async def append(self, key, batch):
            stored = await super().append(key, batch)
            if any(b"in Oslo" in entry for entry in batch.entries):
                reported.set()
            return stored

    @tool(background=True)
    async def trace() -> str:
        await gate.hold()
        return "in Oslo"

    async def meanwhile(request):
        gate.opened.set()
        await reported.wait()
        return "I am on it."

    script = call("trace"), meanwhile, "It is in Oslo."
    async with agent_of(*script, tools=[trace], store=Watched()) as agent:
        await (user := user_of(agent)).say("Where is it?")
        assert await user.heard() == ["I am on it.", "It is in Oslo."]
        assert (await agent.latest_turn(**await where_is(agent))).number == 1


async def test_what_is_said_around_a_wait_is_delivered(user_of, shop):
    script = ["I will ask.", call("refund", cents=5)], call("respond", content="Refunded."), "Bye."
    async with agent_of(*script, tools=shop.tools) as agent:
        await (user := user_of(agent)).say("Refund me")
        [wait] = await agent.pending(**await where_is(agent))
        await agent.run(Approve(wait.id), **await where_is(agent))
        await user.say("Thanks")
        waiting = "This has to wait for someone's answer."
        assert await user.heard() == ["I will ask.", waiting, "Refunded.", "Bye."]


async def test_a_blocked_message_is_answered_with_the_reason(user_of):
    async with agent_of("Hello.", "Bye.", middleware=[NoPasswords()]) as agent:
        user = user_of(agent)
        for text in "My password", "Hi", "My password", "Thanks":
            await user.say(text)
        assert await user.heard() == ["No passwords.", "Hello.", "No passwords.", "Bye."]


async def test_a_limit_is_not_met_with_silence(user_of, shop):
    async with agent_of(call("lookup"), tools=shop.tools, max_steps=1) as agent:
        await (user := user_of(agent)).say("Where is it?")
        assert await user.heard() == ["Sorry, I could not finish that."]
