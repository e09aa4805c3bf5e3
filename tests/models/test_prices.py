"""What is dearer than text, or billed beside it: in a cost, in reports and in a budget."""

import json
from pathlib import Path

import genai_prices
import msgspec
import pytest
from pytest import approx

from tests.accounting.models import model as scripted
from tests.accounting.models import reply
from tests.models.mock import Raw
from tests.models.streams import aws_frame, chunk, sse
from tests.models.test_billing import agent_of, has_spent
from turnlog import (
    Agent,
    Charge,
    InvalidSetup,
    Media,
    Message,
    ModelError,
    Price,
    Settings,
    Usage,
)
from turnlog.models import Retry, resolve

RECORDINGS = Path(__file__).parents[3] / "shared" / "recordings"
FLASH, SONNET = "gemini:gemini-3-flash-preview", "anthropic:claude-sonnet-4-5"
BEDROCK = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"


def chat(usage, **fields):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    return sse(chunk("stop", content="Hi") | fields | {"usage": usage}, "[DONE]")


def responses(*items, **fields):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    response = {"output": [*items, said], "usage": usage} | fields
    return sse({"type": "response.completed", "response": response})


def anthropic(usage):
    usage = {"input_tokens": 1000, "output_tokens": 100} | usage
    return sse(
        {"type": "message_start", "message": {"usage": usage}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": "Hi"}},
        {"type": "message_stop"},
    )


def gemini(usage, **fields):
    candidate = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"} | fields
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100} | usage
    return sse({"candidates": [candidate], "usageMetadata": usage})


def bedrock(usage):
    return [
        aws_frame("contentBlockDelta", {"delta": {"text": "Hi"}}),
        aws_frame("messageStop", {"stopReason": "end_turn"}),
        aws_frame("metadata", {"usage": {"inputTokens": 1000, "outputTokens": 100} | usage}),
    ]


def split(**tokens):
    return [{"modality": name, "tokenCount": count} for name, count in tokens.items()]


def listed(id, tier="", **units):
    """The list's own price for 1,000 tokens in and 100 out, with these details."""
    provider, _, name = id.partition(":")
    usage = genai_prices.Usage(**{"input_tokens": 1000, "output_tokens": 100} | units)
    context = {"service_tier": tier, "speed": tier}
    priced = genai_prices.calc_price(usage, name, provider_id=provider, price_context=context)
    return float(priced.total_price)


async def cost_of(provider, id, frames, price=None):
    """The cost of a turn, on which its result, its log and the reports must agree."""
    provider.script(Raw(frames))
    model = resolve(id)
    model.price = price
    async with Agent(model, store="memory://") as agent:
        cost = (await agent.run("Hi", session="s")).usage.cost
        others = await agent.usage("s"), await agent.usage(), (await agent.report()).total
    assert [each.cost for each in others] == [approx(cost)] * 3
    return cost


SPOKEN = {
    "prompt_tokens_details": {"audio_tokens": 600},
    "completion_tokens_details": {"audio_tokens": 80},
}
HEARD = {"promptTokensDetails": split(TEXT=400, AUDIO=600)}
CACHED = {"cachedContentTokenCount": 500, "cacheTokensDetails": split(TEXT=200, AUDIO=300)}
FETCHED = {"toolUsePromptTokenCount": 50, "toolUsePromptTokensDetails": split(AUDIO=50)}
DRAWN = {"candidatesTokensDetails": split(IMAGE=90), "thoughtsTokenCount": 30}
HOUR = {"cache_creation_input_tokens": 900, "cache_creation": {"ephemeral_1h_input_tokens": 700}}
TTLS = [{"ttl": "1h", "inputTokens": 700}, {"ttl": "5m", "inputTokens": 200}]
SEARCHED = {"server_tool_use": {"web_search_requests": 3}}


@pytest.mark.parametrize(
    ("id", "stream", "usage"),
    [
        ("openai-chat:gpt-audio", chat, SPOKEN),
        (FLASH, gemini, HEARD),
        (FLASH, gemini, HEARD | CACHED),
        (FLASH, gemini, HEARD | FETCHED),
        ("gemini:gemini-3-pro-image-preview", gemini, DRAWN),
        ("gemini:gemini-omni-1.1-flash", gemini, {"candidatesTokensDetails": split(VIDEO=90)}),
        (SONNET, anthropic, HOUR),
        (SONNET, anthropic, SEARCHED),
        (BEDROCK, bedrock, {"cacheWriteInputTokens": 900, "cacheDetails": TTLS}),
    ],
)
async def test_a_cost_is_what_the_list_makes_of_the_same_response(pointed, id, stream, usage):
    provider, _, name = id.partition(":")
    counts = {
        chat: {"prompt_tokens": 1000, "completion_tokens": 100},
        gemini: {"promptTokenCount": 1000, "candidatesTokenCount": 100},
        anthropic: {"input_tokens": 1000, "output_tokens": 100},
        bedrock: {"inputTokens": 1000, "outputTokens": 100},
    }[stream]
    body = {"usageMetadata" if stream is gemini else "usage": counts | usage}
    flavor = "chat" if stream is chat else "default"
    read = genai_prices.extract_usage(body, provider_id=provider, api_flavor=flavor).usage
    expected = float(genai_prices.calc_price(read, name, provider_id=provider).total_price)
    assert await cost_of(pointed, id, stream(usage)) == approx(expected)


def searched(*queries):
    return gemini({}, groundingMetadata={"webSearchQueries": queries})


def web(action, status="completed"):
    return {"type": "web_search_call", "status": status, "action": {"type": action}}


@pytest.mark.parametrize(
    ("id", "frames", "units"),
    [
        ("openai-chat:gpt-5", chat({}, service_tier="priority"), {"tier": "priority"}),
        ("openai-responses:gpt-5", responses(service_tier="flex"), {"tier": "flex"}),
        ("anthropic:claude-opus-5", anthropic({"speed": "fast"}), {"tier": "fast"}),
        ("gemini:gemini-3.8-flash-tts", gemini({"serviceTier": "flex"}), {"tier": "flex"}),
        (
            "gemini:gemini-3.8-flash-tts",
            gemini({"trafficType": "ON_DEMAND_PRIORITY"}),
            {"tier": "priority"},
        ),
        (FLASH, searched("", "tea", "milk", "tea"), {"web_searches": 2}),
        ("gemini:gemini-2.5-flash", searched("tea", "milk"), {"web_searches": 1}),
        (
            "openai-responses:gpt-5",
            responses(web("search"), web("open_page"), web("search", "failed"), web("search")),
            {"web_searches": 2},
        ),
        (
            "openai-responses:gpt-5",
            responses({"type": "file_search_call"}),
            {"storage_searches": 1},
        ),
    ],
)
async def test_tiers_and_searches_are_priced(pointed, id, frames, units):
    assert await cost_of(pointed, id, frames) == approx(listed(id, **units))
    assert listed(id, **units) != approx(listed(id))


async def test_audio_that_must_have_been_cached_is_priced_so(pointed):
    cost = await cost_of(pointed, FLASH, gemini(HEARD | {"cachedContentTokenCount": 500}))
    units = {"input_audio_tokens": 600, "cache_read_tokens": 500, "cache_audio_read_tokens": 100}
    assert cost == approx(listed(FLASH, **units))


async def test_googles_audio_costs_as_text_where_the_list_has_no_other_price(pointed):
    id = "gemini:gemini-2.5-pro"
    assert await cost_of(pointed, id, gemini(HEARD)) == approx(listed(id))


async def test_reasoning_may_have_a_price_of_its_own(pointed):
    id = "openrouter:perplexity/sonar-deep-research"
    cost = await cost_of(pointed, id, chat({"reasoning_tokens": 60}))
    assert cost == approx(listed(id, output_reasoning_tokens=60))


ADVISED = [
    {"type": "message", "input_tokens": 1000, "output_tokens": 100},
    {"type": "advisor_message", "input_tokens": 2000, "output_tokens": 20},
]


@pytest.mark.parametrize(
    ("id", "frames"),
    [
        ("openai-chat:gpt-4o-audio-preview", chat(SPOKEN)),
        ("openai-chat:gpt-4o", chat({"completion_tokens_details": {"image_tokens": 90}})),
        ("openai-responses:gpt-5", responses({"type": "image_generation_call"})),
        (SONNET, anthropic({"iterations": ADVISED})),
    ],
)
async def test_what_the_list_has_no_price_for_does_not_pass_for_text(pointed, id, frames):
    assert listed(id)
    assert await cost_of(pointed, id, frames) is None
    assert await cost_of(pointed, id, frames, Price(1, 10)) == approx(0.002)


async def test_a_compaction_by_the_provider_counts(pointed):
    compaction = {"type": "compaction", "input_tokens": 50_000, "output_tokens": 400}
    cost = await cost_of(pointed, SONNET, anthropic({"iterations": [compaction, ADVISED[0]]}))
    assert cost == approx(listed(SONNET, input_tokens=51_000, output_tokens=500))


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (SPOKEN | {"cost": 0.5, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        ({"cost": 0.1, "is_byok": True}, 0.0035),
        ({"cost": {"total": 9}}, 0.0035),
    ],
)
async def test_openrouter_says_what_a_request_cost(pointed, usage, dollars):
    id = "openrouter:openai/gpt-4o"
    assert await cost_of(pointed, id, chat(usage)) == approx(dollars)
    assert await cost_of(pointed, id, chat(usage), Price(1, 10)) == approx(0.002)


@pytest.mark.parametrize(
    ("name", "tokens", "details"),
    [
        ("anthropic/anthropic_compaction_usage_*", 55_377, None),
        ("anthropic/anthropic_advisor_*", 2411, {"other_models": 1}),
        ("anthropic/pause_turn_web_search_streaming_vcr-0-*", 404_500, {"web_searches": 10}),
        ("gemini/native_output_with_builtin_tools_stream-0-*", 87, {"web_searches": 1}),
    ],
)
async def test_the_details_of_a_real_stream(provider, name, tokens, details):
    if not (path := next(RECORDINGS.glob(f"{name}.sse"), None)):
        pytest.skip("the recordings in ../shared are not here")
    provider.script(Raw([path.read_bytes()]), "Done.")
    async with Agent(provider.model(path.parent.name), store="memory://") as agent:
        charge = (await agent.run("Hi")).usage.charges[0]
    assert (charge.input_tokens, charge.details) == (tokens, details)


async def test_a_plain_request_stores_no_details(pointed):
    pointed.script(
        Raw(chat({"prompt_tokens_details": {"audio_tokens": 0}}, service_tier="default"))
    )
    async with Agent("openai-chat:gpt-5", store="memory://") as agent:
        [charge] = (await agent.run("Hi")).usage.charges
    assert not json.loads(msgspec.json.encode(charge)).keys() & {"details", "tier", "dollars"}


def test_a_sum_of_many_charges_keeps_their_cost():
    def many(id):
        charge = Charge(1000, 100, model=id, at=2e9, details={"input_audio_tokens": 600})
        assert len({charge, charge.replace(details=None), charge.replace()}) == 2
        return charge.cost, Usage.of([charge] * 1001).cost

    one, whole = many("openai:gpt-audio")
    assert whole == approx(1001 * one)
    assert many("openai:gpt-4o-audio-preview") == (None, None)


def attached(mime_type):
    return Message.user("Well?", Media(mime_type, b"data"))


@pytest.mark.parametrize(
    ("id", "message", "extra", "units"),
    [
        (FLASH, attached("audio/wav"), {}, {"input_audio_tokens": 10_000}),
        (FLASH, attached("video/mp4"), {}, {"input_audio_tokens": 10_000}),
        (FLASH, "Hi", {"cachedContent": "talk"}, {"input_audio_tokens": 10_000}),
        (FLASH, attached("application/pdf"), {}, {}),
        ("gemini:gemini-omni-1.1-flash", attached("image/png"), {}, {"output_video_tokens": 100}),
        (
            "gemini:gemini-3-pro-image-preview",
            attached("image/png"),
            {},
            {"output_image_tokens": 100},
        ),
        ("openai:gpt-5", attached("image/png"), {"service_tier": "priority"}, {"tier": "priority"}),
        ("openai:gpt-5", attached("image/png"), {"service_tier": "flex"}, {}),
        (
            SONNET,
            attached("image/png"),
            {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
            {"cache_write_tokens": 10_000, "cache_write_1h_tokens": 10_000},
        ),
    ],
)
async def test_a_budget_reserves_the_dearest_price(id, message, extra, units):
    async def count_tokens(request):
        return 10_000

    async def reason(dollars):
        model = scripted(id=id)
        model.count_tokens, model.context_window = count_tokens, 10_000
        settings = Settings(max_tokens=100, extra=extra)
        async with agent_of(model, dollars, settings=settings) as agent:
            return (await agent.run(message)).reason

    most = listed(id, input_tokens=10_000, **units)
    assert (await reason(most * 0.99), await reason(most * 1.01)) == ("limit", "completed")


async def test_a_budget_refuses_a_model_whose_media_have_no_price():
    async with agent_of(scripted(id="openai:gpt-4o-audio-preview")) as agent:
        with pytest.raises(InvalidSetup, match="no known price"):
            await agent.run("Hi")


@pytest.mark.parametrize(
    ("details", "fees", "units", "added"),
    [
        ({"input_audio_tokens": 600}, 0, {"input_audio_tokens": 600}, 0),
        ({"input_audio_tokens": 600, "web_searches": 1}, 0.1, {"input_audio_tokens": 600}, 0.1),
        ({"web_searches": 20}, 0.1, {"web_searches": 20}, 0),
        ({"other_models": 1}, 0.1, {}, 0.1),
    ],
)
async def test_a_budget_is_charged_the_details_and_fees_only_once(details, fees, units, added):
    model = scripted(reply("Hi", usage=Usage(1000, 100).detailed(**details)), id=FLASH)
    model.context_window = 1000
    settings = Settings(extra={"tools": [{"googleSearch": {}}]})
    agent = agent_of(model, settings=settings, tool_fees=fees)
    await agent.run(attached("audio/wav"))
    assert await has_spent(agent, (listed(FLASH, **units) + added) * 1e5)


async def test_a_broken_stream_is_charged_the_details_that_it_reported(pointed):
    pointed.script(Raw(anthropic(HOUR)[:1], "drop"))
    model = resolve(SONNET)
    model.retry = Retry(attempts=1)
    agent = agent_of(model, settings=Settings(max_tokens=100))
    with pytest.raises(ModelError):
        await agent.run("Hi", session="s")
    cost = listed(SONNET, input_tokens=1900, cache_write_tokens=900, cache_write_1h_tokens=700)
    assert (await agent.usage("s")).cost == approx(cost)
    assert await has_spent(agent, cost * 1e5)


async def test_output_that_was_not_counted_is_charged_as_the_dearest_medium(pointed):
    id = "gemini:gemini-3-pro-image-preview"
    text = {"candidates": [{"content": {"parts": [{"text": "x" * 100}]}}]}
    pointed.script(Raw(sse(text | {"usageMetadata": {"promptTokenCount": 1000}}), "drop"))
    model = resolve(id)
    model.retry = Retry(attempts=1)
    agent = agent_of(model, settings=Settings(max_tokens=100))
    with pytest.raises(ModelError):
        await agent.run("Hi")
    assert await has_spent(agent, listed(id, output_image_tokens=100) * 1e5)
