"""A message that is withdrawn, as each of a session's readers and clients meets it."""

import pytest

from tests.kit import agent_of, until
from tests.server.live import Frames
from tests.server.test_a2a import AT, ON, REFUNDS, connect
from tests.server.test_a2a_once import SOON, heard
from turnlog import Approve
from turnlog.cli.printer import Printer
from turnlog.cli.screen import Screen
from turnlog.testing import call, replay

__all__ = ["connect"]

GONE = "Zanzibar"


class Scene:
    """A session whose first turn has a message queued behind it, or held behind its wait."""

    def __init__(self, agent, client, peer, task, gate):
        self.agent, self.client, self.mei = agent, client, client.of("mei")
        self._peer, self._task, self._gate = peer, task, gate
        self.id = task["history"][0]["messageId"]

    async def withdraw(self):
        await self._peer.cancel(self._task)

    async def wait(self):
        self._gate.opened.set()
        [wait] = (await until(self.agent, "suspended", **AT)).pending
        return wait

    async def finish(self):
        await self.agent.run(Approve((await self.wait()).id), **AT)


def script():
    return call("slow"), call("refund", cents=5), "Paid."


@pytest.fixture(params=["queued", "held"])
async def scene(request, serve, connect, shop):
    agent, client = await serve(*script(), then="Fine.", policy=REFUNDS, app=ON)
    peer = await connect(client, streaming=False)
    await peer.send("One", contextId="s", messageId="one", configuration=SOON)
    await shop.gate.reached.wait()
    task = await peer.send(GONE, contextId="s", configuration=SOON)
    if request.param == "held":
        shop.gate.opened.set()
        await until(agent, "turn_resumed", **AT)
    return Scene(agent, client, peer, task, shop.gate)


async def test_a_search_finds_it_no_longer(scene):
    assert len(await scene.agent.search(GONE)) == 1
    await scene.withdraw()
    assert await scene.agent.search(GONE) == []
    assert len(await scene.agent.search("One")) == 1


async def test_a_page_that_follows_items_is_told_to_read_again(scene):
    page = await scene.mei.get("/api/sessions/s/conversation")
    await scene.withdraw()
    await scene.finish()
    async with scene.mei.follow(
        f"/api/sessions/s/stream?items=true&after={page['head']}"
    ) as frames:
        told = await frames.until("session.status_idle")
    assert "session.messages_withdrawn" in [frame["type"] for frame in told]


async def test_no_page_of_the_conversation_has_it(scene):
    await scene.withdraw()
    await scene.finish()
    for _ in range(6):
        await scene.agent.run("More", **AT)
    items, before = [], 0
    while before is not None:
        page = await scene.mei.get(f"/api/sessions/s/conversation?limit=1&before={before}")
        items, before = page["items"] + items, page["before"]
    assert items == (await scene.mei.get("/api/sessions/s/conversation"))["items"]
    assert GONE not in str([items, await scene.mei.get("/ai-sdk/s/messages")])


async def test_an_operator_is_not_asked_to_reply_to_it(scene):
    await scene.withdraw()
    await scene.wait()
    await scene.agent.takeover(by="boss", **AT)
    listed = await scene.client.of("boss").get("/api/inbox?kind=reply")
    assert listed["items"] == []


async def test_a_replay_neither_sends_nor_shows_it(scene, shop):
    await scene.withdraw()
    await scene.finish()
    again = agent_of(*script(), tools=shop.tools)
    [turn] = (await replay(again, scene.agent)).turns
    assert turn.same and turn.before == turn.after


@pytest.mark.parametrize("how", ["fork", "fork a turn", "rewind", "restore", "redact"])
async def test_it_comes_back_in_no_copy_or_revision(scene, how):
    agent = scene.agent
    await scene.withdraw()
    await scene.finish()
    await agent.run("Two", **AT)
    session = "s" if how in ("rewind", "redact") else "copy"
    if how.startswith("fork"):
        await agent.fork(**AT, to=session, turn=None if how == "fork" else 2)
    elif how == "restore":
        await agent.restore(await agent.export(**AT), session=session)
    elif how == "rewind":
        await agent.rewind(**AT, turn=2)
    else:
        await agent.redact(**AT, message_id=scene.id)
        assert GONE not in (await agent.export(**AT)).decode()
    where = AT | {"session": session}
    await agent.run("Three", **where)
    said = [each.text for each in await agent.history(**where) if each.role == "user"]
    assert said == heard(agent) and set(said) - {"Two"} == {"One", "Three"}
    assert GONE not in str(await agent.requests(**where))


async def test_an_ag_ui_chat_that_still_holds_it_does_not_have_it_run(scene):
    await scene.withdraw()
    await scene.finish()
    said = [("one", "One"), (scene.id, GONE), ("next", "Next")]
    messages = [{"id": id, "role": "user", "content": text} for id, text in said]
    body = {"threadId": "s", "runId": "r", "messages": messages}
    async with scene.mei.request("POST", "/agui", json=body) as response:
        await Frames(response).until("RUN_FINISHED")
    assert heard(scene.agent) == ["One", "Next"]


@pytest.mark.parametrize("trigger", ["submit-message", "regenerate-message"])
async def test_an_ai_sdk_chat_that_still_holds_it_does_not_have_it_run(scene, trigger):
    messages = await scene.mei.get("/ai-sdk/s/messages")
    messages = messages[: [message["id"] for message in messages].index(scene.id) + 1]
    await scene.withdraw()
    await scene.finish()
    body = {"id": "s", "messages": messages, "trigger": trigger}
    async with scene.mei.request("POST", "/ai-sdk", json=body) as response:
        assert "the message was withdrawn" in await response.text()
    assert heard(scene.agent) == ["One"]


async def test_an_answer_from_a_chat_that_still_holds_it_is_taken(scene, shop):
    await scene.withdraw()
    wait = await scene.wait()
    said = [("one", "One"), (scene.id, GONE)]
    messages = [{"id": id, "role": "user", "content": text} for id, text in said]
    resume = [{"interruptId": wait.id, "status": "resolved", "payload": {"approved": True}}]
    body = {"threadId": "s", "runId": "r", "messages": messages, "resume": resume}
    async with scene.mei.request("POST", "/agui", json=body) as response:
        await Frames(response).until("RUN_FINISHED")
    assert (shop.ran, heard(scene.agent)) == (["slow", "refund 5"], ["One"])


async def test_the_command_line_says_so(scene, capsys):
    await scene.withdraw()
    printer = Printer(Screen())
    for event in await scene.agent.events(**AT):
        printer.show(event)
    assert f"withdrawn before the model had replied: {scene.id}" in capsys.readouterr().out
