import asyncio
import pickle
import subprocess
import sys

import msgspec
import pytest
from pytest import approx

from tests.accounting.models import GPT_4O, TOKENS, Summaries, agent_with, dime, model, reply
from tests.kit import S
from tests.models.mock import Fail, MockProvider, Raw, Say
from turnlog import (
    Charge,
    InvalidInput,
    Middleware,
    Model,
    ModelError,
    Price,
    Result,
    Sessions,
    Usage,
)
from turnlog.models import Fallback, OpenAIChat, Retry, resolve
from turnlog.testing import call


def requests_by(usage, field):
    return {name: part.requests for name, part in usage.by(field).items()}


async def test_a_result_has_its_cost_in_any_process():
    agent = agent_with(model())
    result = await agent.run("Hi", **S)
    assert result.usage == Usage(900, 100, requests=1)
    stored = (await Sessions(agent.store).latest_turn("s")).result
    sent = msgspec.json.decode(msgspec.json.encode(result), type=Result)
    for each in result, stored, sent, pickle.loads(pickle.dumps(result)):
        assert each.usage.cost == approx(GPT_4O)


@pytest.mark.parametrize("id", ["scripted:model", "ollama:gpt-4o", "openai:mine", "gemini:gemma-3"])
async def test_an_unknown_price_is_none(id):
    usage = (await agent_with(model(id=id)).run("Hi")).usage
    assert usage.cost is None
    assert (usage + (await agent_with(model()).run("Hi")).usage).cost is None


async def test_a_reply_that_its_provider_did_not_count_has_no_cost():
    class Uncounted(Model):
        id = "openai:gpt-4o"

        async def generate(self, request, deltas):
            return reply("Hi", usage=Usage())

    usage = (await agent_with(Uncounted()).run("Hi")).usage
    assert (usage.requests, usage.cost, Usage(5, 5).cost, Usage().cost) == (1, None, None, 0)


@pytest.mark.parametrize(
    "name",
    [
        "openai:gpt-6-luna",
        "openai-chat:gpt-4o",
        "anthropic:claude-haiku-5-5",
        "gemini:gemini-3.8-flash",
        "vertex:gemini-3.8-flash",
        "bedrock:amazon.nova-pro-v1:0",
        "azure-responses:gpt-4o",
        "deepseek:deepseek-chat",
        "zhipu:glm-4-plus",
        "xai:grok-4",
    ],
)
def test_the_providers_have_listed_prices(name):
    assert resolve(name).cost(TOKENS) > 0


async def test_your_own_price_comes_first_and_stays_with_the_request():
    priced = model(then=reply("Hi", usage=Usage(1000, 100, 600, 100)), price=Price(2, 10, 0.5))
    agent = agent_with(priced)
    await agent.run("Hi", **S)
    priced.price = None
    cost = (await Sessions(agent.store).latest_turn("s")).result.usage.cost
    assert cost == approx((400 * 2 + 600 * 0.5 + 100 * 10) / 1e6)
    assert OpenAIChat("mine", "http://localhost:1", price=Price(0, 0)).cost(TOKENS) == 0


@pytest.mark.parametrize("dollars", [-1, "1", None, float("nan"), True])
def test_a_price_is_an_amount(dollars):
    with pytest.raises(InvalidInput, match="million tokens"):
        Price(1, dollars)


async def test_each_request_is_priced_in_its_own_tier(shop):
    half = Usage(150_000, 0)
    tiered = model(reply(call("lookup"), usage=half), reply("Hi", usage=half))
    tiered.id = "openai:gpt-6-luna"
    usage = (await agent_with(tiered, tools=shop.tools).run("Hi")).usage
    assert usage.cost == approx(2 * tiered.cost(half))
    assert usage.cost < tiered.cost(half + half)


def test_a_long_sum_keeps_its_cost_and_stays_small():
    one = Usage.of([Charge(900, 100, requests=1, model="openai:gpt-4o", at=1.8e9)])
    total = sum([one] * 2500, Usage())
    assert (total.requests, total.cost) == (2500, approx(2500 * GPT_4O))
    assert len(total.charges) <= 1000


async def test_every_request_counts_under_its_model_and_purpose():
    class SecondThoughts(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            if request.model is backup and len(backup.requests) == 1:
                await next(request)
            return await next(request)

    down = model(id="openai:o3", then=ModelError("down"))
    delegate = reply(call("clerk", task="Look"))
    backup = model(reply("A summary"), reply("Discarded"), delegate)
    clerk = agent_with(dime(), name="clerk")
    agent = agent_with(Fallback(down, backup), Summaries(), SecondThoughts(), tools=[clerk])
    usage = (await agent.run("Hi")).usage
    assert requests_by(usage, "model") == {"openai:gpt-4o": len(backup.requests), "own:dime": 1}
    assert requests_by(usage, "purpose") == {"summary": 2, "step": 3, "subagent": 1}
    assert usage.cost == approx(5 * GPT_4O + 0.1)


async def test_a_stream_that_breaks_off_counts_as_far_as_its_provider_did():
    def broken(request):
        return Raw(request.frames(Say("Half of a reply", piece=2))[:4], "drop")

    with MockProvider(Fail(503), broken, "Whole") as provider:
        async with agent_with(provider.model("anthropic", retry=Retry(delay=0))) as agent:
            cut, whole = (await agent.run("Hi")).usage.charges
    assert cut.input_tokens == whole.input_tokens > 0
    assert (cut.cut_off, whole.cut_off) == (1, 0)


async def test_a_stream_that_breaks_off_before_any_count_is_marked():
    def broken(request):
        return Raw(request.frames(Say("Half of a reply", piece=2))[:4], "drop")

    with MockProvider(Fail(503), broken, "Whole") as provider:
        async with agent_with(provider.model("chat", retry=Retry(delay=0))) as agent:
            usage = (await agent.run("Hi")).usage
    assert (usage.requests, usage.cut_off_requests) == (1, 1)


async def test_attempts_that_run_at_once_both_count():
    class Hedge(Middleware):
        hold = "reply"

        async def on_model_call(self, ctx, request, next):
            return (await asyncio.gather(next(request), next(request)))[1]

    async def later(request):
        await asyncio.sleep(0)
        return reply("Hi")

    assert (await agent_with(model(then=later), Hedge()).run("Hi")).usage.requests == 2


def test_the_price_list_is_loaded_only_for_a_cost_and_never_fetched():
    program = """
import sys
from tests.accounting.models import agent_with, model
usage = agent_with(model()).run_sync("Hi").usage
repr(usage), usage.by("model")
assert "genai_prices" not in sys.modules
reached = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and reached.append(event))
assert usage.cost and not reached, reached
"""
    subprocess.run([sys.executable, "-c", program], check=True)
