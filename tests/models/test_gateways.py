"""What gateways, and other hosts that copy a protocol, are reported to do to its replies."""

import json

import pytest

from tests.models.conversation import Heard, answer, ask, error_of
from tests.models.mock import Fail, Raw
from tests.models.streams import chunk, sse

ARGS = '{"n": {"m": 1}}'
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": ARGS}}
CHAT = {
    "error": None,
    "choices": [{"message": {"content": "Hi.", "tool_calls": [CALL]}, "finish_reason": None}],
    "usage": {"prompt_tokens": 7},
}
GEMINI_PARTS = [{"text": "Hi."}, {"functionCall": {"name": "read", "args": json.loads(ARGS)}}]
GEMINI = {
    "candidates": [{"content": {"parts": GEMINI_PARTS}, "finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 7},
}
RESPONSES = {
    "status": "completed",
    "output": [
        {"type": "message", "content": [{"type": "output_text", "text": "Hi."}]},
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": ARGS},
    ],
    "usage": {"input_tokens": 7},
}
ANTHROPIC = {
    "content": [
        {"type": "text", "text": "Hi."},
        {"type": "tool_use", "id": "c", "name": "read", "input": json.loads(ARGS)},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 7},
}


@pytest.mark.parametrize(
    ("protocol", "whole"),
    [
        ("chat", CHAT),
        ("chat", {"success": True, "data": CHAT}),
        ("responses", RESPONSES),
        ("anthropic", ANTHROPIC),
        ("gemini", GEMINI),
        ("gemini", [GEMINI]),
    ],
)
async def test_a_whole_reply_in_place_of_a_stream_is_read(provider, model, whole):
    body, heard = json.dumps(whole, indent=1).encode(), Heard()
    provider.script(Raw([b"\n \n", body[:9], body[9:]]))

    reply = await ask(model, deltas=heard)

    assert (reply.text, heard.said, reply.usage.input_tokens) == ("Hi.", "Hi.", 7)
    assert [(call.name, call.args) for call in reply.calls] == [("read", json.loads(ARGS))]


async def test_a_long_whole_reply_is_read_and_one_cut_short_is_not(provider):
    body = json.dumps({"choices": [{"message": {"content": "x" * 200_000}}]}).encode()
    provider.script(Fail(200, body[:-9]), Fail(200, body))
    assert (await answer(provider.model())).text == "x" * 200_000


async def test_events_may_come_as_lines_of_json(provider):
    lines = [json.dumps(e).encode() + b"\n" for e in (chunk(content="Hi."), chunk("stop"))]
    provider.script(Raw(lines), Raw(lines[:1]))
    assert (await ask(provider.model())).text == "Hi."
    assert (await error_of(ask(provider.model()))).kind == "unavailable"


def arguments(*pieces, **repeated):
    first = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "read"}}])
    function = {"name": "read"} if repeated else {}
    rest = [{"index": 0, "function": function | {"arguments": p}} | repeated for p in pieces]
    return [first, *[chunk(tool_calls=[call]) for call in rest]]


STREAMS = {
    "nested, as it should be": arguments('{"n": ', '{"m": 1}', "}"),
    "all so far, each time": arguments('{"n"', '{"n": {"m"', ARGS),
    "in pieces, then whole": arguments(ARGS[:4], ARGS[4:], ARGS),
    "twice, with its name": arguments(ARGS, ARGS, id="c"),
    "after an empty object": arguments("{}", ARGS[:4], ARGS[4:]),
    "the older form": [chunk(function_call=CALL["function"])],
    "a message beside an empty delta": [{"choices": [CHAT["choices"][0] | {"delta": {}}]}],
    "an index as text": [chunk(tool_calls=[CALL | {"index": "0"}], reasoning={})],
}


@pytest.mark.parametrize("chunks", STREAMS.values(), ids=STREAMS)
async def test_one_call_is_read_as_one(provider, chunks):
    provider.script(Raw(sse(*chunks, chunk("tool_calls"), "[DONE]")))
    reply = await ask(provider.model())
    assert [(call.name, call.arguments) for call in reply.calls] == [("read", ARGS)]


async def test_two_different_sets_of_arguments_are_not_guessed_between(provider):
    provider.script(Raw(sse(*arguments('{"n": 1}', '{"n": 2}'), chunk("tool_calls"))))
    assert [call.args for call in (await ask(provider.model())).calls] == [None]


@pytest.mark.parametrize(
    "usage",
    [
        {"total_tokens": 960, "completion_tokens_details": {"reasoning_tokens": 900}},
        {"total_tokens": 960},
        {"reasoning_tokens": 900},
        {"completion_tokens": 910, "total_tokens": 960, "reasoning_tokens": 900},
    ],
)
@pytest.mark.parametrize("in_choice", [False, True])
async def test_reasoning_tokens_count_once_wherever_they_are_put(provider, usage, in_choice):
    last = chunk("stop", content="Hi.")
    holder = last["choices"][0] if in_choice else last
    holder["usage"] = {"prompt_tokens": 50, "completion_tokens": 10} | usage
    provider.script(Raw(sse(last)))

    counted = (await ask(provider.model())).usage

    assert (counted.total_tokens, counted.reasoning_tokens) == (960, 900)
