"""Deltas reach a reader on another replica than the turn's, on every store."""

import asyncio
from contextlib import asynccontextmanager

from tests.kit import Process
from tests.server.dictated import Dictated
from tests.server.live import Frames, served
from turnlog import Agent, Key, ModelError
from turnlog.server import create_app

S = "/api/sessions/s"
DRAFTS = Key("default", "s", "drafts")


@asynccontextmanager
async def replicas(store):
    """Begins a turn on one replica. Gives its model, and the other's agent and client."""
    model = Dictated()
    agents = [Agent(model, store=store) for _ in range(2)]
    apps = [create_app(agent, recover_every=None, drain_seconds=0) for agent in agents]
    async with served(apps[0]) as here, served(apps[1]) as there:
        await here.post(f"{S}/messages", {"text": "Count"})
        yield model, agents[1], there


async def text_of(frames, length, kind="agent.delta", field="text"):
    text = ""
    while len(text) < length:
        text += (await frames.until(kind))[-1][field]
    return text


async def test_a_follower_elsewhere_gets_a_reply_from_its_start_and_as_it_grows(shared_store_url):
    async with replicas(shared_store_url) as (model, agent, there):
        model.say("One ", "二 ")
        async with there.follow(f"{S}/stream?deltas=true") as frames:
            assert await text_of(frames, 6) == "One 二 "
            await agent.store.delete(DRAFTS)  # as a follower who leaves may do
            model.say("three")
            assert await text_of(frames, 5) == "three"
            model.say(ModelError("cut"), "Again")
            await frames.until("agent.retracted")
            assert await text_of(frames, 5) == "Again"
            model.say(None)
            *_, message, _, _ = await frames.until("session.status_idle")
            assert message["text"] == "Again"
            while (await agent.store.read(DRAFTS, 0, 0)).version:
                await asyncio.sleep(0.01)


async def test_an_ag_ui_client_that_reconnects_elsewhere_gets_deltas(
    shared_store_url,
):
    async with replicas(shared_store_url) as (model, _, there):
        model.say("One ")
        body = {"threadId": "s", "runId": "r", "messages": []}
        async with there.request("POST", "/agui", json=body) as response:
            frames = Frames(response)
            assert await text_of(frames, 4, "TEXT_MESSAGE_CONTENT", "delta") == "One "
            model.say("two", None)
            rest = await frames.until("RUN_FINISHED")
    assert "".join(event["delta"] for event in rest if "CONTENT" in event["type"]) == "two"


async def test_a_turn_that_nobody_follows_from_elsewhere_writes_no_drafts():
    store, looked = Process(), asyncio.Event()
    read = store.read

    async def noting_looks(key, *args):
        if key == DRAFTS:
            looked.set()
        return await read(key, *args)

    store.read = noting_looks
    async with served(create_app(Agent(model := Dictated(), store=store))) as client:
        await client.post(f"{S}/messages", {"text": "Count"})
        async with client.follow(f"{S}/stream?deltas=true") as frames:
            model.say("One")
            assert await text_of(frames, 3) == "One"
            await looked.wait()
            model.say(None)
            await frames.until("session.status_idle")
    assert all(batch.owner for batch in store.appends)
