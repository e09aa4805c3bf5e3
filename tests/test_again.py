"""One session is edited, rated or answered again and again, by processes that remember."""

import pytest

from tests.kit import Process, S, agent_of
from turnlog import Approve, Deny, InvalidInput, Key, OutcomeUnknown, Resolve, Sessions, tool
from turnlog.server.tail import tails
from turnlog.session.conversation import Conversation
from turnlog.stores import MemoryStore
from turnlog.testing import call


def seen(agent):
    return [message.text for message in agent.model.requests[-1].messages]


async def test_edits_go_forwards_and_backwards_whoever_makes_them():
    store = MemoryStore()
    agent, other = agent_of(then="ok", store=store), agent_of(then="ok", store=store)
    for text in "abc":
        await agent.run(text, **S)
    for who, turn, text, said in [
        (agent, 3, "d", "abd"),
        (agent, 4, "e", "abe"),
        (other, 5, "f", "abf"),
        (agent, 6, "g", "abg"),
        (agent, 2, "h", "ah"),
        (other, 8, "i", "ai"),
        (agent, 1, "j", "j"),
    ]:
        await who.run(text, rewind=turn, **S)
        assert seen(who)[::2] == list(said)
        for gone in (turn, 99, 0):
            with pytest.raises(InvalidInput, match="no turn"):
                await other.rewind("s", turn=gone)


@pytest.mark.parametrize("is_own", [True, False])
async def test_a_later_edit_does_not_bring_a_redacted_message_back(is_own):
    agent = agent_of(then="ok")
    await agent.run("secret", **S)
    await agent.run("a", **S)
    await agent.run("b", rewind=2, **S)
    await agent.run("c", rewind=3, **S)
    first, *_ = await agent.history("s")
    await (agent if is_own else Sessions(agent.store)).redact("s", first.id)
    await agent.run("d", rewind=4, **S)
    assert seen(agent) == ["[redacted]", "ok", "d"]
    assert b"secret" not in await agent.export("s")


async def test_a_rewind_names_the_arguments_of_a_call_from_before_earlier_rewinds():
    async def pay(cents: int):
        raise OutcomeUnknown("the bank did not answer")

    agent = agent_of(call("pay", cents=5), then="ok", tools=[pay])
    await agent.run("pay", **S)
    await agent.run("a", **S)
    await agent.run("b", rewind=2, **S)
    await agent.run("c", rewind=3, **S)
    [unknown] = await agent.unresolved(**S)
    await agent.run(Resolve(unknown.id, "paid"), **S)
    await agent.run("d", rewind=4, **S)
    assert 'pay({"cents":5}): ran. paid' in seen(agent)[-2]


@pytest.mark.parametrize(("rewind", "stays_cached"), [(None, True), (2, False)])
async def test_the_second_fold_counts_towards_the_caches_size(monkeypatch, rewind, stays_cached):
    monkeypatch.setattr("turnlog.log.cache.MAX_BYTES", 150_000)
    agent = agent_of(then="ok", store=(store := Process()))
    await agent.run("x" * 100_000, **S)
    await agent.run("a", **S)
    await agent.run("b", rewind=rewind, **S)
    await agent.run("hi", session="other")
    store.entries_read = 0
    await agent.run("c", **S)
    assert (store.entries_read == 1) == stays_cached


async def test_a_rating_finds_its_reply_however_far_back():
    agent = agent_of("first", "second", then="later")
    for _ in range(30):
        await agent.run("hi", **S)
    _, first, _, second, *_ = await agent.history("s")
    await agent.rewind("s", turn=3)
    await agent.rate("s", "up")
    await agent.rate("s", "down", message_id=first.id)
    found = [(each.message_id, each.rating) for each in await agent.feedback("s")]
    assert found == [(second.id, "up"), (first.id, "down")]


async def test_a_waits_arguments_are_the_callers_own_at_any_depth():
    @tool(approval=True)
    async def order(items: list[dict[str, list[int]]]):
        pass

    agent = agent_of(call("order", items=[{"sizes": [1]}]), tools=[order])
    [wait] = (await agent.run("hi", **S)).pending
    wait.args["items"][0]["sizes"].append(2)
    assert [each.args for each in await agent.pending("s")] == [{"items": [{"sizes": [1]}]}]


@pytest.mark.parametrize("others", ["none", "waits again", "sub-agent"])
async def test_the_end_of_a_log_tells_all_without_the_suspensions_that_repeat(shop, others):
    @tool(approval=True, external=True)
    def ship(): ...

    refunds = [call("refund", cents=cents) for cents in range(4)]
    clerk = agent_of(refunds[:2], then="done", tools=shop.tools, name="clerk")
    extra = {"none": [], "waits again": [call("ship")], "sub-agent": [call("clerk", task="go")]}
    calls = [refunds[0], *extra[others], *refunds[1:]]
    agent = agent_of(calls, then="ok", tools=[*shop.tools, ship, clerk])
    for number, wait in enumerate((await agent.run("hi", **S)).pending):
        await agent.run((Deny if number == 3 else Approve)(wait.id), **S)
        events = await agent.events("s")
        tail = await anext(tails(agent, Key(wait.user, "s"), await agent.head("s")))
        assert Conversation(tail).items == Conversation(events).items
        assert tail[-2:] == events[-2:]
    assert len(tail) < len(events)
