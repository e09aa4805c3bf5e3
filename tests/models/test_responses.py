"""Reasoning items, and hosts that stream less than OpenAI does."""

import pytest

from tests.models.conversation import HELLO, Heard, ask, stored
from tests.models.mock import Call, Raw, Say, Think
from tests.models.streams import sse
from turnlog import Media, ModelError

CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "read", "arguments": "{}"}
SAID = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "Hi."}]}


@pytest.fixture
def protocol():
    return "responses"


def done(*items):
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    return Raw(sse(*events, {"type": "response.completed"}))


async def test_reasoning_goes_back_with_the_items_that_followed_it(provider, model):
    provider.script(Say(Think("Hmm."), "Wait.", Call("read")), "Fine.")

    await ask(model, HELLO, *stored(await ask(model)))

    request = provider.requests[1]
    assert [item.get("id") for item in request.messages[1:4]] == ["rs_0_0", "msg_0_1", "fc_0_2"]
    assert request.messages[1]["summary"] == [{"type": "summary_text", "text": "Hmm."}]
    assert request.messages[2]["phase"] == "commentary"
    assert request.body["store"] is False


async def test_reasoning_that_only_the_server_kept_is_left_out_with_its_ties(provider, model):
    provider.script(done({"type": "reasoning", "id": "rs_1", "summary": []}, SAID, CALL), "Fine.")
    await ask(model, HELLO, *stored(await ask(model)))
    assert [item.get("id") for item in provider.requests[1].messages] == [None] * 4


@pytest.mark.parametrize(
    "stream",
    [
        done(SAID, CALL),
        Raw(sse({"type": "response.completed", "response": {"output": [SAID, CALL]}})),
    ],
)
async def test_items_that_arrive_whole_are_streamed_once(provider, model, stream):
    provider.script(stream)
    heard = Heard()

    reply = await ask(model, deltas=heard)

    assert reply.text == heard.said == "Hi."
    assert list(heard.calls.values()) == [["read", "{}"]]


async def test_a_reply_that_used_the_whole_limit_was_cut_whatever_the_host_says(provider, model):
    provider.default = "Twenty tokens."
    assert [(await ask(model, max_tokens=n)).finish for n in (20, 21)] == ["length", "stop"]


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


READ = CALL | {"arguments": '{"n": 1}'}
BEGUN = event("output_item.added", output_index=1, item=CALL | {"arguments": ""})
HI = event("output_text.delta", output_index=0, delta="Hi.")
END = event("completed")
SPARSE = {
    "arguments only when they are done": [
        HI,
        BEGUN,
        event("function_call_arguments.done", output_index=1, arguments=READ["arguments"]),
        END,
    ],
    "arguments only at the start": [HI, event("output_item.added", item=READ), END],
    "arguments only at the end": [HI, BEGUN, event("completed", response={"output": [READ]})],
    "parsed arguments": [HI, event("output_item.done", item=CALL | {"arguments": {"n": 1}}), END],
    "a call only at the end": [HI, event("completed", response={"output": [SAID, READ]})],
    "text only when it is done": [
        event("output_text.done", text="Hi."),
        event("completed", response={"output": [READ]}),
    ],
    "a number only on the delta": [
        HI,
        *[event("output_item.done", item=item) for item in (SAID, READ)],
        END,
    ],
    "a number only on the item": [
        event("output_text.delta", delta="Hi."),
        event("output_item.done", output_index=0, item=SAID),
        event("completed", response={"output": [SAID, READ]}),
    ],
    "one number for all": [
        event("reasoning_text.delta", output_index=0, delta="Hmm."),
        HI,
        event("output_item.done", output_index=0, item=READ),
        END,
    ],
}


@pytest.mark.parametrize("events", SPARSE.values(), ids=SPARSE)
async def test_a_sparse_stream_loses_and_doubles_nothing(provider, model, events):
    provider.script(Raw(sse(*events)))
    heard = Heard()

    reply = await ask(model, deltas=heard)

    assert reply.text == heard.said == "Hi."
    assert [(call.name, call.args) for call in reply.calls] == [("read", {"n": 1})]


async def test_two_calls_under_one_number_are_both_kept(provider, model):
    calls = CALL, READ | {"call_id": "c2"}
    events = [event("output_item.done", output_index=0, item=call) for call in calls]
    provider.script(Raw(sse(*events, END)))
    assert [call.args for call in (await ask(model)).calls] == [{}, {"n": 1}]


async def test_a_done_marker_does_not_stand_for_the_final_event(provider, model):
    provider.default = Raw(sse(HI, "[DONE]"))
    with pytest.raises(ModelError, match="ended before the reply did"):
        await ask(model)


async def test_the_providers_own_call_is_kept_only_with_its_output(provider, model):
    pair = [{"type": kind, "call_id": "s1"} for kind in ("shell_call", "shell_call_output")]
    provider.script(done(*pair, {"type": "shell_call", "call_id": "s2"}, SAID))
    assert [block.opaque for block in (await ask(model)).content[:-1]] == pair


async def test_an_image_that_the_model_made_is_media(provider, model):
    made = {"type": "image_generation_call", "id": "ig_1", "status": "completed"}
    made |= {"output_format": "webp", "result": "UklGRg=="}
    provider.script(done(made, SAID), "Fine.")

    reply = await ask(model)
    await ask(model, HELLO, *stored(reply), HELLO)

    assert Media("image/webp", b"RIFF") in reply.content
    assert provider.requests[1].messages[1] == made
