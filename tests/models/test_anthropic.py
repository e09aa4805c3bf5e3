"""Signed thinking, paused turns, caching, and what each generation of Claude accepts."""

import pytest

from tests.models.conversation import HELLO, READ, ask, error_of, stored
from tests.models.mock import Call, Raw, Say, Think
from tests.models.streams import anthropic_events
from turnlog.session.messages import Message

SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"q": "a"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
TEXT = {"type": "text", "text": "Looking."}
STEP = Say(Think("Hmm."), Call("read"))


def whole(*blocks, stop="end_turn"):
    return Raw(anthropic_events([(block, []) for block in blocks], stop))


def thoughts(request):
    return [b["thinking"] for m in request.messages for b in m["content"] if "thinking" in b]


@pytest.fixture
def protocol():
    return "anthropic"


async def test_blocks_go_back_unchanged_and_in_order(provider, model):
    blocks = [
        {"type": "thinking", "thinking": "First.", "signature": "one"},
        {"type": "thinking", "thinking": "", "signature": "two"},
        TEXT,
        {"type": "redacted_thinking", "data": "three"},
        {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a"}},
    ]
    provider.script(whole(*blocks, stop="tool_use"), "Fine.")

    await ask(model, HELLO, *stored(await ask(model, tools=[READ])), tools=[READ])

    assert provider.requests[1].messages[1]["content"] == blocks


@pytest.mark.parametrize(
    ("name", "kept"), [("claude-opus-5-6", ["Later."]), ("claude-haiku-4-5", ["Hmm.", "Later."])]
)
async def test_only_thinking_bound_to_an_old_prefix_is_left_out(provider, name, kept):
    model = provider.model("anthropic", name)
    provider.script(STEP, Say(Think("Later."), Call("read")), "Fine.")
    history = [Message.user("A summary."), *stored(await ask(model, tools=[READ]))]

    history += stored(await ask(model, *history, tools=[READ]))
    await ask(model, *history, tools=[READ])

    assert thoughts(provider.requests[-1]) == kept


async def test_a_paused_turn_is_handed_back_to_be_finished(provider, model):
    deltas = [{"type": "input_json_delta", "partial_json": part} for part in ('{"q"', ': "a"}')]
    blocks = [(TEXT, []), (SEARCH | {"input": {}}, deltas)]
    provider.script(Raw(anthropic_events(blocks, "pause_turn")), whole(FOUND, TEXT), "Fine.")

    paused = await ask(model)
    finished = await ask(model, HELLO, *stored(paused))
    await ask(model, HELLO, *stored(paused), *stored(finished), HELLO)

    assert (paused.finish, paused.calls) == ("pause", [])
    assert provider.requests[1].messages[-1]["content"] == [TEXT, SEARCH]
    assert provider.requests[2].messages[1]["content"] == [TEXT, SEARCH, FOUND, TEXT]


async def test_a_paused_turn_may_be_abandoned(provider, model):
    provider.script(whole(TEXT, SEARCH, stop="pause_turn"), "Fine.", "Fine.")
    history, memo = [HELLO, *stored(await ask(model))], {}
    await ask(model, *history, memo=memo)
    await ask(model, *history, Message.user("Never mind."), memo=memo)
    assert provider.requests[-1].messages[1]["content"] == [TEXT]


async def test_caching_is_on_and_a_providers_tool_joins_ours(provider, model):
    provider.script("Fine.")
    search = {"type": "web_search_20250305", "name": "web_search"}

    await ask(model, system="Be brief.", tools=[READ], extra={"tools": [search]})

    body = provider.requests[0].body
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert [tool["name"] for tool in body["tools"]] == ["read", "web_search"]


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


@pytest.mark.parametrize(
    ("name", "settings", "fields"),
    [
        ("claude-haiku-4-5", {"thinking": "low"}, {"thinking": budget(2048)}),
        ("claude-sonnet-4-20250514", {"thinking": "high"}, {"thinking": budget(24576)}),
        ("claude-haiku-4-5", {"thinking": "high", "max_tokens": 4000}, {"thinking": budget(2000)}),
        ("claude-haiku-4-5", {"thinking": "low", "max_tokens": 100}, {"thinking": None}),
        ("claude-haiku-4-5", {"thinking": "low", "temperature": 0}, {"temperature": None}),
        ("claude-haiku-4-5", {"thinking": "low", "tool_choice": "read"}, {"tool_choice": None}),
        ("claude-haiku-4-5", {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ("claude-opus-4-7", {"thinking": "low"}, {"output_config": {"effort": "low"}}),
        ("claude-opus-4-7", {"temperature": 0}, {"temperature": None}),
        ("claude-opus-5-6", {"thinking": "off"}, {"thinking": None}),
        ("claude-opus-5-6", {"tool_choice": "required"}, {"tool_choice": None}),
        ("claude-opus-4-7", {"thinking": "high"}, {"max_tokens": 128000}),
        ("claude-opus-4-7", {"thinking": "high", "max_tokens": 900}, {"max_tokens": 900}),
        ("claude-opus-5-6", {}, {"max_tokens": 64000}),
        ("claude-haiku-4-5", {"thinking": "high"}, {"max_tokens": 24576 + 16384}),
        ("claude-3-5-haiku-latest", {}, {"max_tokens": 4096}),
    ],
)
async def test_settings_take_a_form_that_the_model_accepts(provider, name, settings, fields):
    provider.script("Fine.")
    await ask(provider.model("anthropic", name), tools=[READ], **settings)
    assert {key: provider.requests[0].body.get(key) for key in fields} == fields


async def test_a_budget_waits_until_another_models_reply_is_finished(provider):
    provider.script(STEP, "Done.", "Fine.")
    model, options = provider.model("anthropic", "claude-haiku-4-5"), {"thinking": "low"}
    history = [HELLO, *stored(await ask(provider.model("chat")))]

    history += stored(await ask(model, *history, **options))
    await ask(model, *history, HELLO, **options)

    assert ["thinking" in request.body for request in provider.requests[1:]] == [False, True]


async def test_a_reply_that_the_server_timed_out_is_not_finished(provider, model):
    provider.script(whole(TEXT, stop="server_timeout"))
    assert (await error_of(ask(model))).kind == "unavailable"
