"""Providers' counts of a request's tokens, and the budgets that rest on them."""

import json
import logging
import random
import string

import pytest

from tests.kit import Process
from tests.models.mock import Fail, Raw
from tests.models.streams import sse
from tests.models.vendor_types import validate_count
from turnlog import Agent, Media, Message, Middleware, Price, Request, Settings, ToolSpec
from turnlog.harness import Budget, Compaction
from turnlog.models import Fallback, VertexClaude, VertexGemini, counting, resolve
from turnlog.models.hosts import HOSTS
from turnlog.stores import MemoryStore

PATHS = {
    "responses": "/v1/responses/input_tokens",
    "anthropic": "/v1/messages/count_tokens",
    "gemini": "/v1beta/models/gemini-test:countTokens",
    "bedrock": "/model/anthropic.claude-test/count-tokens",
}
PRICE = Price(input=10, output=10)
PDF = Message.user("Read this.", Media("application/pdf", b"%PDF-1.7"))
LETTERS = "".join(random.Random(0).choices(string.ascii_lowercase, k=20_000))
PROSE = "The parcel has left. " * 1000
TOOL = ToolSpec("look_up", "Find an order.", {"type": "object", "properties": {}})


@pytest.fixture(params=PATHS)
def protocol(request):
    return request.param


@pytest.fixture
async def model(provider, protocol, monkeypatch):
    options, provider.default = {}, "Fine."
    if protocol == "responses":  # the mock stands for OpenAI's own host
        host = HOSTS["openai-responses"]
        monkeypatch.setitem(HOSTS, host.name, host.replace(url=provider.url))
        options = {"provider": host.name}
    model = provider.model(protocol, api_key="secret", price=PRICE, **options)
    yield model
    await model.aclose()


def agent_of(model, dollars, *middleware, **options):
    return Agent(model, middleware=[Budget(dollars), *middleware], store="memory://", **options)


def doubts(caplog):
    return [each for each in caplog.records if each.name == "turnlog" and "might" in each.message]


def request_to(model):
    settings = Settings(max_tokens=4000, thinking="low", tool_choice="auto")
    return Request(model, "Be brief.", [Message.user("Hello")], [TOOL], settings)


def is_whole(count):
    return all(each in count.raw for each in (b"Be brief.", b"Hello", b"Find an order."))


async def test_a_count_has_the_whole_prompt_in_the_vendors_form(provider, model, protocol):
    provider.count, request = 1234, request_to(model)
    assert await model.count_tokens(request) == 1234
    [count] = provider.counts
    validate_count(protocol, count)
    assert (count.path, count.headers["accept"]) == (PATHS[protocol], "application/json")
    assert is_whole(count)
    assert "secret" in str(count.headers)
    assert (request.memo, provider.requests) == ({}, [])


@pytest.mark.parametrize(
    ("kind", "name", "path", "named"),
    [
        (VertexClaude, "claude-x", "anthropic/models/count-tokens:rawPredict", "claude-x"),
        (VertexGemini, "gemini-x", "google/models/gemini-x:countTokens", None),
    ],
)
async def test_vertex_counts(provider, kind, name, path, named):
    provider.count, model = 7, kind(name, provider.url, "secret", project="shop", location="eu")
    assert await model.count_tokens(request_to(model)) == 7
    await model.aclose()
    [count] = provider.counts
    assert count.path == f"/v1/projects/shop/locations/eu/publishers/{path}"
    assert is_whole(count)
    assert count.body.get("model") == named
    assert not count.body.keys() & {"stream", "max_tokens", "toolConfig"}


@pytest.mark.parametrize("start", ["", "us-gov.", "arn:aws:bedrock:us-east-1:1:profile/global."])
async def test_bedrock_counts_for_the_model_behind_a_profile(provider, start):
    model = provider.model("bedrock", f"{start}anthropic.claude-x-v1:0")
    await model.count_tokens(request_to(model))
    await model.aclose()
    assert provider.counts[0].model == "anthropic.claude-x-v1:0"


@pytest.mark.parametrize("name", ["openai:any", "openai-responses:any", "deepseek:any"])
async def test_other_hosts_are_not_asked(pointed, name):
    model = resolve(name)
    assert await model.count_tokens(request_to(model)) is None
    assert not pointed.counts


@pytest.mark.parametrize(
    ("text", "tokens"), [(PDF, 90_000), (LETTERS, 19_000), (PROSE, None)], ids=list("abc")
)
async def test_what_may_not_fit_is_not_sent(provider, model, caplog, text, tokens):
    provider.count = tokens or Fail(500)
    result = await agent_of(model, 0.18).run(text)
    assert (result.reason, len(provider.counts), provider.requests) == ("limit", 1, [])
    assert len(doubts(caplog)) == (0 if tokens else 1)


@pytest.mark.parametrize("text", [PDF, PROSE], ids=list("ab"))
async def test_a_count_lets_through_what_fits(provider, model, protocol, text):
    provider.count = 5000
    agent = agent_of(model, 0.1, Budget(0.1, per="user"))
    assert (await agent.run(text)).reason == "completed"
    [_], [request] = provider.counts, provider.requests
    fields = request.body | request.body.get("generationConfig", {})
    fields |= fields.get("inferenceConfig", {})
    [cap] = [value for name, value in fields.items() if name.startswith("max")]
    assert cap == pytest.approx(4900 if protocol in ("anthropic", "gemini") else 5000, abs=1)


@pytest.mark.parametrize(("dollars", "reason"), [(100, "completed"), (0.01, "limit")])
async def test_nothing_is_counted_where_there_is_no_doubt(provider, model, dollars, reason):
    assert (await agent_of(model, dollars).run(PROSE)).reason == reason
    assert not provider.counts


@pytest.mark.parametrize(
    "answer",
    [
        *(Fail(status) for status in (404, 429)),
        *(Fail(200, body) for body in ({}, {"input_tokens": 0}, {"input_tokens": "9"}, b"<html>")),
        Raw([], "drop"),
        Raw([], "stall"),
    ],
)
async def test_a_count_that_fails_or_is_slow_says_nothing(provider, monkeypatch, answer):
    monkeypatch.setattr(counting, "COUNT_SECONDS", 0.2)
    provider.count, model = answer, provider.model("anthropic")
    assert await model.count_tokens(request_to(model)) is None
    await model.aclose()


async def test_each_model_of_a_fallback_counts_for_itself(provider):
    provider.count = 5000
    provider.script(Fail(401), "Fine.")
    models = [provider.model(protocol, price=PRICE) for protocol in ("anthropic", "gemini")]
    async with agent_of(Fallback(*models), 0.1) as agent:
        assert (await agent.run(PROSE)).text == "Fine."
    assert [count.path for count in provider.counts] == [PATHS["anthropic"], PATHS["gemini"]]


def billed(request):
    """A reply of fifty tokens, to a prompt with a token for every four bytes."""
    usage = {"prompt_tokens": len(json.dumps(request.messages)) // 4, "completion_tokens": 50}
    choice = {"index": 0, "delta": {"content": "Fine. " * 30}, "finish_reason": "stop"}
    return Raw(sse({"choices": [choice], "usage": usage}, "[DONE]"))


@pytest.fixture
def chat(provider):
    provider.default = billed
    return provider.model("chat", "gpt-4o")


async def test_a_chat_with_no_count_uses_most_of_a_small_budget(chat):
    async with agent_of(chat, 0.03) as agent:
        while (await agent.run("And what then?", session="s")).reason == "completed":
            pass
        assert 0.025 < (await agent.usage("s")).cost <= 0.03


@pytest.mark.parametrize(
    ("text", "dollars", "reason"),
    [(LETTERS, 0.045, "limit"), (PDF, 0.3, "limit"), (PDF, 0.4, "completed")],
    ids=list("abc"),
)
async def test_with_no_count_the_bound_decides(chat, caplog, text, dollars, reason):
    async with agent_of(chat, dollars) as agent:  # a full context of gpt-4o costs $0.32
        assert (await agent.run(text)).reason == reason
    assert [each.levelno for each in doubts(caplog)] == [logging.WARNING] * (reason == "limit")


class Shortens(Middleware):
    async def on_reasoning(self, ctx, request, next):
        short = [
            message.replace(content=Message.user("Hi").content) for message in request.messages
        ]
        return await next(request.replace(messages=short))


@pytest.mark.parametrize(
    ("name", "middleware", "instructions", "reason"),
    [
        ("gpt-4o", [], "", "completed"),
        ("gpt-4o", [], "Be brief.", "completed"),
        ("gpt-4o", [], LETTERS, "limit"),
        ("gpt-4o", [Shortens()], "", "limit"),
        ("gpt-4-turbo", [], "", "limit"),
        ("gpt-4.1", [], "", "completed"),
    ],
    ids=list("abcdef"),
)
async def test_another_worker_goes_on_from_the_count_in_the_log(
    provider, chat, name, middleware, instructions, reason
):
    async with Agent(provider.model("chat", name), middleware=middleware, store="memory://") as old:
        await old.run(PROSE, session="s")
        options = {"middleware": [Budget(0.04)], "store": old.store, "instructions": instructions}
        async with Agent(chat, **options) as new:
            assert (await new.run("And then?", session="s")).reason == reason


@pytest.fixture
async def long_session(chat):
    """Makes an agent with $0.14 left, for a session that costs $0.05 to send, or $0.21 as bytes."""

    async def make(*middleware, is_cached=True, **options):
        store = MemoryStore()
        agent = Agent(chat, middleware=[*middleware, Budget(0.27)], store=store, **options)
        for text in *[PROSE * 2] * 2, "And then?":
            assert (await agent.run(text, session="s")).reason == "completed"
        return (
            agent
            if is_cached
            else Agent(
                chat, middleware=[*middleware, Budget(0.27)], store=Process(store), **options
            )
        )

    yield make
    await chat.aclose()


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize(
    ("text", "reason"), [("And why?", "completed"), (LETTERS * 3, "limit")], ids=list("ab")
)
async def test_what_a_rewind_keeps_is_bounded_by_the_count(long_session, is_cached, text, reason):
    agent = await long_session(is_cached=is_cached)
    await agent.rewind("s", turn=3)
    assert (await agent.run(text, session="s")).reason == reason


async def test_a_count_says_nothing_of_what_the_provider_may_have_left_out(long_session):
    agent = await long_session(settings=Settings(extra={"transforms": ["middle-out"]}))
    await agent.rewind("s", turn=3)
    assert (await agent.run("And why?", session="s")).reason == "limit"


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize(("name", "reason"), [("gpt-5", "completed"), ("qwen3", "limit")])
async def test_a_count_holds_for_the_same_tokenizer(
    provider, long_session, is_cached, name, reason
):
    agent = await long_session(is_cached=is_cached)
    other = provider.model("chat", name, price=Price(2.5, 10))
    assert (await agent.run("And why?", session="s", model=other)).reason == reason
    await other.aclose()


@pytest.mark.parametrize("is_cached", [True, False])
async def test_a_summary_is_bounded_by_the_count_of_what_it_quotes(long_session, is_cached):
    agent = await long_session(Compaction(25_000), is_cached=is_cached)
    assert (await agent.run(PROSE, session="s")).reason == "completed"
    assert any(event.type == "compacted" for event in await agent.events("s"))


@pytest.mark.parametrize(("copies", "reason"), [(1, "completed"), (2, "limit")])
async def test_a_count_covers_one_copy_of_a_text(long_session, copies, reason):
    class Quotes(Middleware):
        async def on_reasoning(self, ctx, request, next):
            if request.messages[-1].text == "Quote it.":
                text = "\n".join([f"{m.role}: {m.text}" for m in request.messages] * copies)
                await ctx.ask(request.replace(messages=[Message.user(text)], purpose="quote"))
            return await next(request)

    agent = await long_session(Quotes())
    assert (await agent.run("Quote it.", session="s")).reason == reason


@pytest.mark.parametrize(("dollars", "reason"), [(1, "limit"), (1.2, "completed")])
async def test_a_providers_own_tool_may_fill_the_context(provider, dollars, reason):
    provider.count, provider.default = 10, "Fine."
    search = Settings(extra={"tools": [{"googleSearch": {}}]})
    model = provider.model("gemini", price=PRICE, settings=search)
    model.context_window = 100_000
    async with Agent(model, middleware=[Budget(dollars, tool_fees=0)], store="memory://") as agent:
        assert (await agent.run("What is new?")).reason == reason


@pytest.mark.parametrize(
    ("name", "least"),
    [("openai:gpt-4.1", 1_047_576), ("anthropic:claude-sonnet-4-5", 1_000_000)],
)
def test_a_window_is_never_too_small(name, least):
    assert (resolve(name).context_window or least) >= least
