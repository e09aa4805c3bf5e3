"""Reasoning items, and hosts that stream less than OpenAI does."""

import pytest

from tests.models.conversation import HELLO, Heard, ask, stored
from tests.models.mock import Call, Raw, Say, Think
from tests.models.streams import sse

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
