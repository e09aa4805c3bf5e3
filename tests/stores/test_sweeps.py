"""Recovery among many sessions, some of them slow or damaged."""

import asyncio
import time

import pytest

from tests.kit import Gate, Process, agent_of
from tests.stores.logs import until
from turnlog import Batch, Key, SessionInfo, StoreError
from turnlog.session.entries import Began, Said, encode
from turnlog.session.messages import Message
from turnlog.stores import MemoryStore


async def crashed(store, session, agent="shop", damage=()):
    """Leave a turn as a worker does that dies before the model has answered."""
    entries = [encode(entry)[1] for entry in (Began(1, agent), Said(Message.user(session)))]
    now = time.time()
    row = SessionInfo("default", session, "running", now, now, agent, due=0)
    await store.append(Key("default", session), Batch("log", 0, [*entries, *damage], None, row))


async def test_turns_that_hang_and_damaged_logs_do_not_hold_up_the_rest(caplog):
    store, gate = MemoryStore(), Gate()

    async def line(request):
        if request.messages[-1].text != "quick":
            await gate.hold()
        return "Done."

    await crashed(store, "quick")
    for number in range(40):
        await crashed(store, f"slow{number}")
        await crashed(store, f"damaged{number}", damage=[b"junk"])
    agent = agent_of(then=line, name="shop", store=store)
    sweep = asyncio.create_task(agent.recover())

    async def recovered():
        return (await agent.latest_turn("quick")).status == "over"

    await until(recovered)
    gate.opened.set()
    assert len(await sweep) == 41
    assert caplog.text.count("Could not recover session 'damaged") == 40


async def test_a_sweep_lists_what_is_due_in_one_pass():
    class Counting(MemoryStore):
        listings = 0

        async def sessions(self, query):
            self.listings += 1
            return await super().sessions(query)

    store = Counting()
    await crashed(store, "ours")
    for number in range(3000):
        await crashed(store, str(number), agent="another")
    results = await agent_of("Done.", name="shop", store=store).recover()
    assert ([result.session for result in results], store.listings <= 5) == (["ours"], True)


async def test_a_sweep_stops_when_the_store_goes_down():
    class Failing(Process):
        tries = 0

        async def lease(self, key, owner, seconds):
            self.tries += 1
            raise StoreError("down")

    store = Failing()
    for number in range(500):
        await crashed(store, str(number))
    with pytest.raises(StoreError, match="down"):
        await agent_of(name="shop", store=store).recover()
    assert store.tries < 100
