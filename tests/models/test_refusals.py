"""An optional setting that a provider refuses by name is left out, from then on."""

import asyncio

import pytest

from tests.models.conversation import HELLO, READ, ask, error_of
from tests.models.mock import Fail


def refusal(message, status=400, **fields):
    return Fail(status, {"error": {"message": message, **fields}})


TEMPERATURE = "Unsupported value: 'temperature' does not support 0.5 with this model."
REFUSALS = [
    ("chat", "temperature", TEMPERATURE),
    ("responses", "temperature", "Unsupported parameter: 'temperature' is not supported."),
    ("anthropic", "temperature", "`temperature` is deprecated for this model."),
    ("bedrock", "temperature", "This model doesn't support the temperature field."),
    ("chat", '"max_tokens', "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
    ("chat", "reasoning_effort", "Unrecognized request argument supplied: reasoning_effort"),
    ("chat", "reasoning_effort", "Reasoning is mandatory for this endpoint."),
    ("responses", '"effort', "Unsupported parameter: 'reasoning.effort'."),
    ("gemini", "thinkingConfig", "Thinking level is not supported for this model."),
    ("chat", "tool_choice", "The tool_choice parameter does not support object in thinking mode"),
    ("gemini", "temperature", 'Unknown name "temperature": Cannot find field.'),
    ("chat", "stream_options", "stream_options: Extra inputs are not permitted"),
    ("responses", '"include"', "Encrypted content is not supported with this model."),
    ("anthropic", "eager_input", "tools.0.eager_input_streaming: Extra inputs are not permitted"),
    ("anthropic", "cache_control", "cache_control: Extra inputs are not permitted"),
    ("bedrock", "cachePoint", "This model doesn't support the cachePoint field"),
]
SETTINGS = {"temperature": 0.5, "max_tokens": 99, "tool_choice": "read", "thinking": "off"}


def refusing(mark, message):
    return lambda request: refusal(message) if mark.encode() in request.raw else "Fine."


@pytest.mark.parametrize(("protocol", "mark", "message"), REFUSALS)
async def test_it_is_dropped_remembered_and_logged_once(provider, model, mark, message, caplog):
    provider.default = refusing(mark, message)

    for _ in range(2):
        assert (await ask(model, system="Hi.", tools=[READ], **SETTINGS)).text == "Fine."

    assert [mark.encode() in request.raw for request in provider.requests] == [True, False, False]
    assert b"99" in provider.requests[-1].raw
    assert [message in record.message for record in caplog.records] == [True]


async def test_requests_that_are_refused_together_all_recover(provider, caplog):
    provider.default, model = refusing("temperature", TEMPERATURE), provider.model()
    await asyncio.gather(*[ask(model, temperature=0.5) for _ in range(20)])
    assert len(caplog.records) == 1


async def test_refusals_are_met_one_after_another_and_each_keeps_to_its_level(provider):
    effort = refusal("Unsupported value: 'none'.", param="reasoning_effort")
    provider.script(effort, refusal(TEMPERATURE), "Fine.", "Fine.", "Fine.")
    model = provider.model()

    for thinking in "off", "off", "high":
        await ask(model, thinking=thinking, temperature=0.5)

    efforts = [request.body.get("reasoning_effort") for request in provider.requests]
    assert efforts == ["none", None, None, None, "high"]


@pytest.mark.parametrize("status", [400, 500])
async def test_a_host_that_wants_strict_turns_gets_them(provider, status):
    provider.script(
        refusal("Conversation roles must alternate user/assistant/...", status), "Fine."
    )
    await ask(provider.model(), HELLO, HELLO)
    assert provider.requests[1].messages == [{"role": "user", "content": "Hello\n\nHello"}]


async def test_tools_are_kept_where_chat_refuses_them_with_reasoning(provider, caplog):
    said = (
        "Function tools with reasoning_effort are not supported in /v1/chat/completions. "
        "Use /v1/responses or set reasoning_effort to 'none'."
    )
    provider.script(refusal(said), "Fine.")
    await ask(provider.model(name="gpt-6-luna"), tools=[READ])
    assert provider.requests[1].body["reasoning_effort"] == "none"
    assert "Responses" in caplog.text


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (TEMPERATURE, {}),
        (TEMPERATURE, {"extra": {"temperature": 0.5}}),
        ("Invalid 'temperature': above the maximum of 2.", {"temperature": 5}),
        ("messages.1.content.0: `thinking` blocks cannot be modified", {"thinking": "low"}),
        ("tool_choice is not supported", {"tool_choice": "none"}),
        ("The store parameter is not supported.", {}),
    ],
)
async def test_any_other_refusal_stands(provider, model, message, settings):
    provider.script(refusal(message))
    assert message in str(await error_of(ask(model, tools=[READ], **settings)))


async def test_nothing_is_remembered_unless_it_helped(provider, caplog):
    provider.script(refusal(TEMPERATURE), refusal("No."), "Fine.")
    model = provider.model()

    await error_of(ask(model, temperature=0.5))
    await ask(model, temperature=0.5)

    assert (provider.requests[-1].body["temperature"], caplog.text) == (0.5, "")
