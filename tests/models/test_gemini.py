"""Thought signatures, generated media and Gemini's own settings."""

import pytest

from tests.models.conversation import HELLO, READ, ask, error_of, stored
from tests.models.mock import Call, Raw, Say
from tests.models.streams import sse
from tests.models.vendor_types import validate
from turnlog.session.messages import Media


@pytest.fixture
def protocol():
    return "gemini"


async def test_parts_go_back_with_each_signature_where_it_came(provider, model):
    parts = [
        {"text": "Hmm.", "thought": True, "thoughtSignature": "AAAA"},
        {"text": "One."},
        {"text": "Two.", "thoughtSignature": "BBBB"},
        {"text": "Three."},
        {"executableCode": {"language": "PYTHON", "code": "1"}},
        {"inlineData": {"mimeType": "image/png", "data": "AQID"}},
        {"functionCall": {"name": "a", "args": {}, "id": "x"}, "thoughtSignature": "CCCC"},
        {"functionCall": {"name": "b", "args": {}}},
    ]
    candidate = {"content": {"parts": parts}, "finishReason": "STOP"}
    provider.script(Raw(sse({"candidates": [candidate]})), "Fine.")

    reply = await ask(model)
    await ask(model, HELLO, *stored(reply))

    assert reply.text == "One.Two.Three."
    assert Media("image/png", b"\1\2\3") in reply.content
    assert provider.requests[1].messages[1]["parts"] == parts


async def test_only_the_end_of_the_stream_ends_a_reply(provider, model):
    frames = sse({"candidates": [{"content": {"parts": [{"text": "a"}]}, "finishReason": "STOP"}]})
    provider.script(Raw(frames * 2), Raw(frames, "drop"))
    assert (await ask(model)).text == "aa"
    assert (await error_of(ask(model))).kind == "unavailable"


async def test_another_models_first_call_is_excused_from_signing(provider, model):
    provider.script(Say(Call("a"), Call("b")), "Fine.")
    await ask(model, HELLO, *stored(await ask(provider.model("chat")), status="error"))

    _, calls, results = (turn["parts"] for turn in provider.requests[1].messages)
    assert [part.get("thoughtSignature") for part in calls] == [
        "skip_thought_signature_validator",
        None,
    ]
    assert results[0]["functionResponse"]["response"] == {"error": "Error: fine"}


async def test_extra_fields_are_merged_into_nested_ones(provider):
    provider.script("Fine.")
    model = provider.model("gemini", "models/gemini-2.5-flash")

    await ask(model, thinking="off", extra={"generationConfig": {"seed": 7}})

    request = provider.requests[0]
    assert request.path.startswith("/v1beta/models/gemini-2.5-flash:")
    assert request.body["generationConfig"] == {"thinkingConfig": {"thinkingBudget": 0}, "seed": 7}


async def test_a_count_that_a_later_chunk_lacks_is_kept(provider, model):
    first = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": None}}
    last = {"usageMetadata": {"candidatesTokenCount": 2}, "candidates": [{"finishReason": "STOP"}]}
    provider.script(Raw(sse(first, last)))
    usage = (await ask(model)).usage
    assert (usage.input_tokens, usage.output_tokens) == (5, 2)


async def test_rarer_reasons_for_a_limit_and_a_filter_are_known(provider, model):
    reasons = "CONTINUATION", "MODEL_ARMOR"
    provider.script(*[Raw(sse({"candidates": [{"finishReason": each}]})) for each in reasons])
    assert (await ask(model)).finish == "length"
    assert (await error_of(ask(model))).kind == "filtered"


@pytest.mark.parametrize(
    ("name", "tools", "wanted"),
    [
        ("gemini-3.8-flash", [READ], True),
        ("gemini-3.8-flash", [], None),
        ("gemini-2.5-pro", [READ], None),
    ],
)
async def test_search_can_stand_beside_functions(provider, name, tools, wanted):
    provider.script("Fine.")
    await ask(provider.model("gemini", name), tools=tools, extra={"tools": [{"googleSearch": {}}]})
    request = provider.requests[0]
    assert request.body.get("toolConfig", {}).get("includeServerSideToolInvocations") is wanted
    validate(request)
