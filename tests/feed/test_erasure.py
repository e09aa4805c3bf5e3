"""What is redacted or deleted while an observer is slow or down never reaches it afterwards."""

import asyncio
import json

import pytest

from tests.feed.reading import drained, said
from tests.kit import Gate, Process, S, Shop, agent_of
from tests.observe.sinks import receiving
from turnlog import Message, Sessions, Source, StoreError
from turnlog.observe import Webhook
from turnlog.stores import MemoryStore
from turnlog.testing import call


class Held:
    """Its first batch waits at a gate, and then perhaps fails."""

    name = "held"

    def __init__(self, *, fails):
        self.fails, self.gate, self.batches, self.events = fails, Gate(), [], []

    async def observe(self, events):
        self.batches.append(events)
        await self.gate.hold()
        if self.fails and len(self.batches) == 1:
            raise RuntimeError("down")
        self.events += events


class Filtered:
    name = "filtered"

    def __init__(self, url):
        self.hook = Webhook(url, delay=0)
        self.aclose = self.hook.aclose

    async def observe(self, events):
        await self.hook.observe([event for event in events if event.type != "rated"])


@pytest.fixture(autouse=True)
def patient_and_able_to_redact(monkeypatch):
    monkeypatch.setattr(Process, "overwrite", lambda self, *given: self.shared.overwrite(*given))
    monkeypatch.setattr("turnlog.feed.subscription.CLOSE_SECONDS", 60)


async def register(store, observer):
    """So that what is written next comes in one batch."""
    async with Sessions(store, observers=[observer]):
        pass


def texts(events):
    return [event["text"] for event in events if event["type"] == "message"]


@pytest.mark.parametrize("kind", [lambda url: Webhook(url, delay=0), Filtered], ids=["own", "wrap"])
async def test_a_webhook_tries_again_without_what_was_erased(store, kind):
    other, gate = agent_of(then="Hi", store=store), Gate()
    async with receiving(gate.line(503)) as receiver:
        await register(store, hook := kind(receiver.url))
        await other.run(Message.user("Card 4111", id="m"), **S)
        await other.run("My address", user="gone", **S)
        async with Sessions(store, observers=[hook]):
            await gate.reached.wait()
            await other.redact("s", "m")
            await other.erase_user("gone")
            gate.opened.set()
    kept = [event for event in receiver.events if event["user"] == "default"]
    assert texts(receiver.events) == ["[redacted]", "Hi"]
    assert [event["type"] for event in kept][-2:] == ["turn_end", "redaction"]
    assert [event["type"] for event in receiver.events if event not in kept] == ["deleted"]
    (refused, body), (taken, _) = receiver.requests[:2]
    assert refused["webhook-id"] != taken["webhook-id"]
    ids = [event["id"] for event in json.loads(body)["events"] if event["user"] == "default"]
    assert [event["id"] for event in kept[:-1]] == ids


@pytest.mark.parametrize("split", ["by size", "by the receiver"])
async def test_a_later_request_for_one_batch_is_not_stale(split, monkeypatch):
    other, gate = Sessions(store := MemoryStore()), Gate()
    if split == "by size":
        monkeypatch.setattr("turnlog.observe.webhook.MAX_BODY_BYTES", 1)
    async with receiving(*[413] * (split != "by size"), gate.line(204)) as receiver:
        await register(store, hook := Webhook(receiver.url))
        await other.append("One", Message.user("Card 4111", id="m"), **S)
        async with Sessions(store, observers=[hook]):
            await gate.reached.wait()
            await other.redact("s", "m")
            gate.opened.set()
    assert list(dict.fromkeys(texts(receiver.events))) == ["One", "[redacted]"]


async def test_an_erasure_takes_nothing_from_a_turn_that_began_in_an_earlier_request(monkeypatch):
    def search() -> list[Source]:
        return [Source("Returns are free.", id="returns")]

    monkeypatch.setattr("turnlog.feed.subscription.MAX_BATCH", 7)  # up to the call that answers
    script, gate = (call("search"), call("respond", content="Yes [^returns]")), Gate()
    other = agent_of(*script, tools=[search, *Shop().tools], store=MemoryStore())
    async with receiving(204, gate.line(503)) as receiver:
        await register(other.store, hook := Webhook(receiver.url, delay=0))
        await other.run("Well?", **S)
        await other.append("Secret", session="gone")
        async with Sessions(other.store, observers=[hook]):
            await gate.reached.wait()
            await other.delete("gone")
            gate.opened.set()
    assert texts(receiver.events) == ["Well?", "Yes [^returns]"]
    assert [source["id"] for source in receiver.of("message")[-1]["sources"]] == ["returns"]


async def test_a_terminal_tool_cites_no_passage_that_was_redacted_since_its_call(monkeypatch):
    def search() -> list[Source]:
        return [Source("Card 4111", id="card")]

    monkeypatch.setattr("turnlog.feed.subscription.MAX_BATCH", 7)  # up to the call that answers
    script, gate = (call("search"), call("respond", content="Yes [^card]")), Gate()
    other = agent_of(*script, tools=[search, *Shop().tools], store=MemoryStore())
    async with receiving(204, gate.line(503)) as receiver:
        await register(other.store, hook := Webhook(receiver.url, delay=0))
        await other.run("Well?", **S)
        async with Sessions(other.store, observers=[hook]):
            await gate.reached.wait()
            found = next(each for each in await other.history(**S) if each.role == "tool")
            await other.redact("s", found.id)
            gate.opened.set()
    assert texts(receiver.events) == ["Well?", "Yes [^card]"]
    assert [b"Card 4111" in body for _, body in receiver.requests[:3]] == [True, True, False]


async def test_a_webhook_sends_nothing_again_while_the_store_cannot_be_asked():
    shared, gate, failed = MemoryStore(), Gate(), asyncio.Event()

    async def away(*arguments):
        failed.set()
        raise StoreError("away")

    other, store = Sessions(shared), Process(shared)
    async with receiving(gate.line(503)) as receiver:
        await register(store, hook := Webhook(receiver.url, delay=0))
        await other.append(Message.user("Card 4111", id="m"), **S)
        async with Sessions(store, observers=[hook]):
            await gate.reached.wait()
            await other.redact("s", "m")
            store.read = away
            gate.opened.set()
            await failed.wait()
            del store.read
    assert texts(receiver.events) == ["[redacted]"]


async def test_a_batch_that_failed_comes_again_as_it_is_stored_with_the_same_ids(store):
    teller = agent_of("Card 4111", name="teller")
    clerk = agent_of(call("teller", task="Look"), "Found", name="clerk", tools=[teller])
    other = agent_of(call("clerk", task="Go"), "Done", tools=[clerk], store=store)
    await register(store, held := Held(fails=True))
    await other.run("Hi", **S)
    async with Sessions(store, observers=[held]):
        await held.gate.reached.wait()
        asked = next(event for event in held.batches[0] if event.type == "tool_call")
        await other.redact("s", asked.id)
        held.gate.opened.set()
    first, second = held.batches[:2]
    assert "Card 4111" in repr(first)
    assert "Card 4111" not in repr(held.events)
    assert [event.feed_id for event in second] == [event.feed_id for event in first]
    stored = {event.feed_id: event for event in await drained(other)}
    assert second == [stored[event.feed_id] for event in first]


async def test_the_rest_of_a_large_batch_is_read_again_and_nothing_comes_twice(store):
    other, before = Sessions(store), [str(n) for n in range(150)]
    await register(store, held := Held(fails=False))
    await other.append(*before, Message.user("Card 4111", id="m"), **S)
    async with Sessions(store, observers=[held]):
        await held.gate.reached.wait()
        await other.redact("s", "m")
        held.gate.opened.set()
    assert said(held.events) == [*before, "[redacted]"]


async def test_a_session_that_is_made_again_does_not_stand_in_for_the_one_that_failed(store):
    other = Sessions(store)
    await register(store, held := Held(fails=True))
    await other.append("Old", **S)
    async with Sessions(store, observers=[held]):
        await held.gate.reached.wait()
        await other.delete("s")
        await other.append("New", **S)
        held.gate.opened.set()
    assert [event.type for event in held.events] == ["deleted", "message"]
    assert said(held.events) == ["New"]


async def test_a_store_that_gives_short_pages_loses_nothing_on_a_second_try():
    class Short(Process):
        async def read(self, key, after, limit):
            return await super().read(key, after, min(limit, 2))

    await register(store := Short(), held := Held(fails=True))
    await Sessions(store).append(*"abcde", **S)
    held.gate.opened.set()
    await register(store, held)
    assert said(held.events) == [*"abcde"]
