"""What providers bill without reporting it, and the budgets that allow for that."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.kit import Gate
from tests.models.mock import Fail, Raw
from tests.models.streams import sse
from turnlog import (
    Agent,
    InvalidSetup,
    Media,
    Message,
    Model,
    ModelError,
    Price,
    Reply,
    Settings,
)
from turnlog.harness import Budget, meter
from turnlog.models import Billing, Retry, resolve
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel

PDF = Message.user("Read this.", Media("application/pdf", b"%PDF-1.7"))
BY_INPUT, BY_OUTPUT = Price(10, 0), Price(0, 10)  # so that 100,000 tokens cost a dollar
PLENTY = 1000


def agent_of(model, dollars=PLENTY, store="memory://", settings=None, **options):
    budget = Budget(dollars, per="user", **options)
    return Agent(model, middleware=[budget], store=store, settings=settings)


async def has_spent(agent, tokens, slack=0):
    """Whether the account has so many tokens' dollars in it, by the budgets that have room."""

    async def has_room(dollars):
        probe = ScriptedModel(ModelError("It has room.", "auth"))
        probe.price = Price(0, 1e-6)
        try:
            await agent_of(probe, dollars, agent.store, Settings(max_tokens=1)).run("Hi")
        except ModelError:
            return True
        return False

    is_within = await has_room((tokens + slack + 0.5) / 1e5)  # which waits for any reservation
    is_reached = not (tokens and await has_room((tokens - 0.5) / 1e5))
    await agent.aclose()
    return is_within and is_reached


async def stop(agent, message, reached, session="s"):
    turn = await agent.start(message, session=session)
    await reached()
    await agent.cancel(session)
    assert (await turn.result()).reason == "cancelled"


@pytest.fixture
def stalled(provider):
    """Waits until the provider has a request, to which it says nothing."""
    arrived = threading.Semaphore(0)
    provider.default = lambda _: arrived.release() or Raw([], "stall")
    return lambda: asyncio.to_thread(arrived.acquire, timeout=30)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)
    return clock


@pytest.mark.parametrize("protocol", ["anthropic", "gemini"])
async def test_a_document_that_is_stopped_costs_the_providers_count(provider, stalled, protocol):
    provider.count = 90_000
    agent = agent_of(provider.model(protocol, price=BY_INPUT))
    await stop(agent, PDF, stalled)
    assert await has_spent(agent, 91_800)


async def test_two_budgets_share_the_count_of_a_request_that_is_stopped(provider, stalled):
    provider.count, model = 90_000, provider.model("anthropic", price=BY_INPUT)
    budgets = [Budget(PLENTY), Budget(PLENTY, per="user")]
    agent = Agent(model, middleware=budgets, store="memory://")
    await stop(agent, PDF, stalled)
    assert await has_spent(agent, 91_800)
    assert len(provider.counts) == 1


@pytest.mark.parametrize(("message", "tokens"), [(PDF, 50_000), ("Hi", 152)], ids=["pdf", "text"])
async def test_with_no_count_a_stop_costs_the_bound(provider, stalled, message, tokens):
    model = provider.model("chat", price=BY_INPUT)
    model.context_window = 50_000
    agent = agent_of(model)
    await stop(agent, message, stalled)
    assert await has_spent(agent, tokens)


async def test_the_input_that_a_broken_stream_reported_is_what_it_costs(provider):
    usage = {"input_tokens": 7, "cache_read_input_tokens": 90_000}
    provider.default = Raw(sse({"type": "message_start", "message": {"usage": usage}}), "drop")
    price = Price(10, 0, cached=1)
    agent = agent_of(provider.model("anthropic", price=price, retry=Retry(attempts=1)))
    with pytest.raises(ModelError):
        await agent.run(PDF)
    assert await has_spent(agent, 9007)
    assert not provider.counts


ROLE = {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [(Raw(sse(ROLE), "drop"), 152), (Raw(sse(ROLE)), 152), (Raw([], "stall"), 152), (Fail(503), 0)],
    ids=["dropped", "ended", "stalled", "refused"],
)
async def test_a_stream_that_breaks_before_any_text_is_charged(provider, answer, tokens):
    provider.default, timeout = answer, 0.3 if getattr(answer, "end", "") == "stall" else 60
    agent = agent_of(
        provider.model("chat", price=BY_INPUT, retry=Retry(attempts=1), timeout=timeout)
    )
    with pytest.raises(ModelError):
        await agent.run("Hi")
    assert await has_spent(agent, tokens)


async def test_a_host_that_reports_no_usage_is_charged_the_bound(provider, clock):
    choice = {"index": 0, "delta": {"content": "7" * 400}, "finish_reason": "stop"}
    provider.default = Raw(sse({"choices": [choice]}, "[DONE]"))
    model = provider.model("chat", price=Price(10, 10))
    model.context_window = 50_000
    agent = agent_of(model)
    assert (await agent.run(PDF)).reason == "completed"
    assert await has_spent(agent, 50_400)


@pytest.mark.parametrize(
    ("name", "limit", "tokens"), [("gpt-5", None, 10_000), ("gpt-5", 300, 300), ("gpt-4o", None, 0)]
)
async def test_a_silence_is_charged_as_reasoning(provider, stalled, clock, name, limit, tokens):
    async def thought():
        await stalled()
        clock.now += 20

    model = provider.model("chat", name, price=BY_OUTPUT)
    agent = agent_of(model, settings=Settings(max_tokens=limit))
    await stop(agent, "Hi", thought)
    assert await has_spent(agent, tokens)


THINKS = {"thinking": {"type": "enabled", "budget_tokens": 2000}}


@pytest.mark.parametrize(
    ("protocol", "name", "settings", "tokens"),
    [
        ("anthropic", "claude-sonnet-4-5", Settings(), 0),
        ("anthropic", "claude-opus-4-6", Settings(thinking="off"), 0),
        ("anthropic", "claude-test", Settings(thinking="off"), 0),
        ("anthropic", "claude-3-5-haiku", Settings(thinking="high"), 0),
        ("anthropic", "claude-haiku-4-5", Settings(extra={"thinking": {"type": "disabled"}}), 0),
        ("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", Settings(), 0),
        ("chat", "anthropic/claude-sonnet-4.5", Settings(), 0),
        ("chat", "gpt-5.1", Settings(thinking="off"), 0),
        ("chat", "grok-4.20-non-reasoning", Settings(), 0),
        ("gemini", "gemini-2.5-flash", Settings(thinking="off"), 0),
        ("gemini", "gemini-2.0-flash", Settings(), 0),
        ("anthropic", "claude-sonnet-4-5", Settings(thinking="low"), 1000),
        ("anthropic", "claude-sonnet-4-5", Settings(extra=THINKS), 1000),
        ("anthropic", "claude-sonnet-4-5", Settings(thinking="off", extra=THINKS), 1000),
        ("anthropic", "claude-sonnet-5", Settings(thinking="off"), 1000),
        ("chat", "gpt-5", Settings(thinking="off"), 1000),
        ("gemini", "gemini-2.5-flash", Settings(), 1000),
        ("gemini", "gemini-2.5-pro", Settings(thinking="off"), 1000),
    ],
)
async def test_a_silence_costs_nothing_unless_the_model_is_thinking(
    provider, stalled, clock, protocol, name, settings, tokens
):
    async def silent():
        await stalled()
        clock.now += 2

    agent = agent_of(provider.model(protocol, name, price=BY_OUTPUT), settings=settings)
    await stop(agent, "Hi", silent)
    assert await has_spent(agent, tokens)


class Thinker(Model):
    """Streams each piece after its pause, and then stalls."""

    id, price, context_window = "own:thinker", BY_OUTPUT, 50_000

    def __init__(self, clock, *pieces):
        self.clock, self.pieces, self.gate = clock, pieces, Gate()

    def billing(self, settings):
        return Billing(tokens_per_second=100, hides_reasoning=True)

    async def generate(self, request, deltas):
        for seconds, piece in self.pieces:
            self.clock.now += seconds
            deltas.text(piece)
        await self.gate.hold()
        return Reply.of("Done.")


async def test_steady_text_is_not_taken_for_reasoning(clock):
    model = Thinker(clock, (0.25, "word "), *[(0.25, "word ")] * 39, (3, "word "))
    agent = agent_of(model)
    await stop(agent, "Hi", model.gate.reached.wait)
    assert await has_spent(agent, 25 + 300 + 41 * 5)


class Clock(MemoryStore):
    ahead = 0

    async def read(self, key, after, limit):
        return (await super().read(key, after, limit)).replace(now=1e9 + self.ahead)


async def test_a_dead_workers_document_costs_what_was_reserved(clock):
    store, model = Clock(), Thinker(clock)
    model.price = Price(10, 10)
    worker = agent_of(model, store=store, lease_seconds=300)
    await worker.start(PDF)
    await model.gate.reached.wait()
    store.ahead = 301
    assert await has_spent(agent_of(model, store=store), 50_000 + 100 * 100)
    await worker.aclose(timeout=0)


async def test_a_script_that_is_cut_off_costs_its_usual_estimate():
    gate = Gate()
    model = ScriptedModel(["word" * 100, ModelError("It broke.")], then=gate.line("Hi"))
    model.price = Price(10, 10)
    agent = agent_of(model)
    await stop(agent, "word" * 50, gate.reached.wait)
    assert await has_spent(agent, 50 + 100 + 50, slack=10)


def overthinking(request):
    """It reasons and answers for as long as it is let, and `max_tokens` limits only the answer."""
    thinks = request.body.get("enable_thinking", request.model != "qwen-plus")
    thought = request.body.get("thinking_budget", 81_920) if thinks else 0
    usage = {"prompt_tokens": 9, "completion_tokens": thought + request.body.get("max_tokens", 9)}
    choice = {"index": 0, "delta": {"content": "Well."}, "finish_reason": "stop"}
    return Raw(sse({"choices": [choice], "usage": usage}, "[DONE]"))


@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [
        ("dashscope:qwen3.5-plus", Settings(), 20_000),
        ("dashscope:qwen3.5-plus", Settings(max_tokens=500), 1000),
        ("dashscope:qwen3.5-plus", Settings(max_tokens=500, thinking="off"), 500),
        ("dashscope:qwen3.5-plus", Settings(max_tokens=500, thinking="medium"), 8692),
        ("dashscope:qwen3.5-plus", Settings(thinking="medium"), 20_000),
        ("dashscope:qwen3.5-plus", Settings(thinking="high"), 0),
        ("dashscope:qwen3.5-plus", Settings(max_tokens=5, extra={"thinking_budget": 70}), 75),
        ("dashscope:qwen-plus", Settings(max_tokens=15_000), 15_000),
        ("dashscope:qwen-plus", Settings(extra={"enable_thinking": True}), 20_000),
        ("dashscope:qwq-plus", Settings(thinking="off"), 0),
        ("dashscope:qwq-plus", Settings(thinking="low"), 0),
        ("xai:grok-4.7", Settings(max_tokens=500), 0),
    ],
)
@pytest.mark.parametrize("outer", [[], [Budget(0.5)]], ids=["alone", "second"])
async def test_reasoning_beyond_max_tokens_cannot_pass_it(pointed, name, settings, tokens, outer):
    pointed.default, model = overthinking, resolve(name)
    model.price, budgets = BY_OUTPUT, [*outer, Budget(0.2, per="user")]
    async with Agent(model, middleware=budgets, settings=settings, store="memory://") as agent:
        result = await agent.run("Hi")
    assert result.reason == ("completed" if tokens else "limit")
    assert tokens * 0.999 <= result.usage.output_tokens <= tokens


@pytest.mark.parametrize(
    ("name", "thinking", "reason"),
    [
        ("xai:grok-4.20-non-reasoning", None, "completed"),
        ("xai:grok-4.3", "off", "completed"),
        ("xai:grok-4.7", "off", "limit"),
        ("openrouter:x-ai/grok-4.3", None, "limit"),
    ],
)
async def test_grok_needs_room_only_if_it_reasons(pointed, caplog, name, thinking, reason):
    pointed.default, model = "Fine.", resolve(name)
    model.price = BY_OUTPUT
    async with agent_of(model, 1, settings=Settings(thinking=thinking)) as agent:
        assert (await agent.run("Hi")).reason == reason
    assert ("128016 of reply and reasoning" in caplog.text) == (reason == "limit")


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("gemini:gemini-test", {"tools": [{"googleSearch": {}}]}),
        ("dashscope:qwen-plus", {"enable_search": True}),
        ("openai:gpt-4o-search-preview", {}),
        ("openrouter:openai/gpt-4o:online", {}),
    ],
)
async def test_a_providers_own_tools_need_a_bound_on_their_fees(pointed, name, extra):
    pointed.default, model, settings = "Fine.", resolve(name), Settings(extra=extra)
    model.price = Price(0, 0)
    async with agent_of(model, settings=settings) as agent:
        with pytest.raises(InvalidSetup, match="tool_fees"):
            await agent.run("Hi")
    assert not pointed.requests
    async with agent_of(model, 0.25, settings=settings, tool_fees=0.1) as agent:
        results = await asyncio.gather(*(agent.run("Hi") for _ in range(4)))
    assert sorted(result.reason for result in results) == ["completed"] * 2 + ["limit"] * 2


async def test_a_request_without_those_tools_is_charged_no_fees(provider):
    provider.default = "Fine."
    async with agent_of(provider.model("chat", price=Price(0, 0)), 0, tool_fees=1) as agent:
        assert (await agent.run("Hi")).reason == "completed"


def limit_sent(provider):
    body = provider.requests[-1].body
    return body.get("max_tokens") or body["inferenceConfig"]["maxTokens"]


@pytest.mark.parametrize("protocol", ["anthropic", "bedrock"])
@pytest.mark.parametrize(
    ("name", "thinking", "tokens"),
    [
        ("claude-3-5-haiku", None, 4096),
        ("claude-sonnet-4-5", None, 16_384),
        ("claude-sonnet-4-5", "high", 40_960),
        ("claude-sonnet-5-6", None, 64_000),
    ],
)
async def test_claudes_own_limit_is_reserved_and_never_raised(
    provider, protocol, name, thinking, tokens
):
    provider.default, model = "Hello.", provider.model(protocol, name, price=BY_OUTPUT)
    for bought, sent in (tokens * 1.5, tokens), (tokens - 0.5, min(tokens - 1, 32_000)):
        async with agent_of(model, bought / 1e5, settings=Settings(thinking=thinking)) as agent:
            assert (await agent.run("Hi")).reason == "completed"
        assert limit_sent(provider) == sent


async def test_as_many_of_claudes_requests_run_at_once_as_the_money_covers(provider, stalled):
    model = provider.model("anthropic", "claude-sonnet-4-5", price=BY_OUTPUT)
    agent = agent_of(model, 10 * 16_384.1 / 1e5)
    for _ in range(10):
        await agent.start("Hi")
        assert await stalled()
    await agent.aclose(timeout=0)
