"""Requests that a turn can do without, and those that must not wait for it."""

import asyncio

import pytest

from tests.accounting.models import agent_with, dime, model, reply
from tests.accounting.test_budget import DIME, LIMIT, Review, ending, talker
from tests.kit import S, texts
from turnlog import Batch, InvalidSetup, Key, Model, ModelError, Price, Settings, Usage
from turnlog.harness import Budget, Compaction
from turnlog.models import Fallback, Retry

DOWN = ModelError("It is down.", "unavailable", status=503)
LONG = "A long message. " * 40


def dear(*script):
    return model(*script, id="own:dear", price=Price(0, 100_000))


def hasty(model):
    model.retry = Retry(attempts=2, delay=0.001)
    return model


async def test_a_backup_that_is_too_dear_leaves_the_primary_its_retry():
    primary, backup = hasty(dime(DOWN)), dear()
    agent = agent_with(Fallback(primary, backup), Budget(1), settings=DIME)
    assert (await agent.run("Hi")).reason == "completed"
    assert (len(primary.requests), backup.requests) == (2, [])


async def test_a_backup_that_is_too_dear_is_passed_over_for_the_next():
    agent = agent_with(Fallback(dime(then=DOWN), dear(), dime()), Budget(1), settings=DIME)
    assert (await agent.run("Hi")).reason == "completed"


async def test_it_is_a_limit_if_only_a_backup_that_is_too_dear_is_left():
    primary, backup = hasty(dime(then=DOWN)), dear()
    agent = agent_with(Fallback(primary, backup), Budget(1), settings=DIME)
    assert ending(await agent.run("Hi")) == LIMIT
    assert (len(primary.requests), backup.requests) == (2, [])


async def test_a_primary_that_is_too_dear_ends_the_turn():
    backup = dime()
    agent = agent_with(Fallback(dear(), backup), Budget(1), settings=DIME)
    assert ending(await agent.run("Hi")) == LIMIT
    assert not backup.requests


async def test_a_refused_guard_of_a_backups_reply_ends_the_turn_at_once():
    primary = hasty(dime(DOWN))
    agent = agent_with(Fallback(primary, dime()), Review(dear()), Budget(1), settings=DIME)
    assert ending(await agent.run("Hi")) == LIMIT
    assert len(primary.requests) == 1


async def test_a_backup_with_no_price_is_refused_while_the_primary_works():
    primary = dime()
    with pytest.raises(InvalidSetup, match=r"ollama:qwen.*no known price"):
        await agent_with(Fallback(primary, model(id="ollama:qwen")), Budget(1)).run("Hi")
    assert not primary.requests


@pytest.mark.parametrize("writer", [dear, lambda: Fallback(dear(), dear())], ids=["one", "two"])
async def test_a_turn_goes_on_without_a_summary_that_is_too_dear(writer):
    agent = agent_with(dime(), Compaction(300, model=writer()), Budget(1), settings=DIME)
    assert [(await agent.run(LONG, **S)).reason for _ in range(6)] == ["completed"] * 6
    assert len(agent.model.requests[-1].messages) == 11


async def test_it_is_a_limit_if_the_old_view_overflows_and_a_summary_is_too_dear():
    steps = dime(reply("Done."), then=ModelError("It is too long.", "overflow"))
    agent = agent_with(steps, Compaction(300, model=dear()), Budget(1), settings=DIME)
    await agent.run(LONG * 2, **S)
    assert ending(await agent.run(LONG, **S)) == LIMIT
    assert await texts(agent) == [LONG * 2, "Done.", LONG]


@pytest.mark.parametrize("limit", [None, 100])
async def test_one_long_reply_does_not_lock_everyone_out_of_the_rest(limit):
    budget, where = Budget(0.5, per="tenant"), {"labels": {"tenant": "acme"}}
    writer = agent_with(talker(30_000), budget)
    assert (await writer.run("An essay", user="mei", **where)).usage.cost > 0.3
    settings = Settings(max_tokens=limit)
    agent = agent_with(talker(50), budget, settings=settings, store=writer.store)
    assert (await agent.run("Hi", user="ana", **where)).reason == "completed"


@pytest.mark.parametrize(("dollars", "reason"), [(0.5, "completed"), (0.3, "limit")])
async def test_an_account_from_an_earlier_version_keeps_its_spending_and_the_rest(dollars, reason):
    entries = [
        b'{"id":"a","reservation":[0.0,0.32,1.0],'
        b'"before":{"spent":{},"reservations":{},"excess":0.0,"window":null}}',
        b'{"id":"a","cost":0.3,"excess":0.3}',
    ]
    agent = agent_with(talker(50), Budget(dollars))
    await agent.store.append(Key("mei", "s", "budget_011cfc91b406d3f0"), Batch("log", 0, entries))
    assert (await agent.run("Hi", user="mei", session="s")).reason == reason


async def test_a_cheap_model_needs_no_room_for_what_a_dear_one_cost():
    costly = agent_with(dime(), Budget(0.15, per="user"))
    await costly.run("Hi")
    assert ending(await costly.run("Hi")) == LIMIT
    cheap = agent_with(talker(50), Budget(0.15, per="user"), store=costly.store)
    assert (await cheap.run("Hi")).reason == "completed"


async def test_a_model_that_ignores_its_limit_needs_room_to_do_so_again():
    agent = agent_with(dime(), Budget(0.25), settings=Settings(max_tokens=10))
    assert [(await agent.run("Hi", **S)).reason for _ in range(3)] == ["completed"] * 2 + ["limit"]


class Speaker(Model):
    """Goes on only once its first sentence has been read, and then says all that it may."""

    id, price = "own:speaker", Price(2, 10)

    def __init__(self, tokens):
        self.tokens, self.is_read = tokens, asyncio.Event()

    async def generate(self, request, deltas):
        deltas.text("One. Two")
        await self.is_read.wait()
        said = min(self.tokens, request.settings.max_tokens or self.tokens)
        return reply("One. Two", usage=Usage(5, said))


async def read(agent, speaker):
    async for event in agent.stream("Hi"):
        if event.type == "text_delta":
            speaker.is_read.set()
    return event.result


@pytest.mark.parametrize(
    ("dollars", "limit"), [(0.02, None), (0.3, None), (0.5, None), (1.4, None), (0.1, 1000)]
)
@pytest.mark.parametrize("outer", [[], [Budget(0.4, name="outer")]], ids=["alone", "second"])
async def test_a_guard_that_asks_does_not_wait_for_the_reply_that_it_guards(dollars, limit, outer):
    speaker, settings = Speaker(50), Settings(max_tokens=limit)
    agent = agent_with(speaker, Review(talker(5)), *outer, Budget(dollars), settings=settings)
    result = await read(agent, speaker)
    assert (result.reason, result.text) == ("completed", "One. Two")


async def test_streamed_replies_and_their_guards_cannot_pass_it_together():
    speaker = Speaker(100_000)
    speaker.is_read.set()
    agent = agent_with(speaker, Review(talker(100_000)), Budget(1, per="user"))
    await asyncio.gather(*(read(agent, speaker) for _ in range(12)))
    assert 0.6 < (await agent.usage()).cost <= 1
