"""The shapes that hosts of Chat Completions give their streams."""

import pytest

from tests.models.conversation import HELLO, Heard, ask, stored
from tests.models.mock import Raw
from tests.models.streams import chunk, sse
from turnlog import Media, ModelError


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def replayed(provider, *chunks):
    """The reply to a stream, and the message that stands for it in the next request."""
    provider.script(Raw(sse(*chunks, chunk("stop"), "[DONE]")), "Fine.")
    model, heard = provider.model(), Heard()
    reply = await ask(model, deltas=heard)
    assert list(heard.calls.items()) == [(c.id, [c.name, c.arguments]) for c in reply.calls]
    await ask(model, HELLO, *stored(reply), HELLO)
    return reply, provider.requests[1].messages[1]


A, B = '{"n": 1}', '{"n": 2}'
SHAPES = {
    "interleaved": [
        piece("a", index=0, id="x"),
        piece("b", index=1, id="y"),
        piece(None, B[:3], index=1),
        piece(None, A, index=0),
        piece(None, B[3:], index=1),
    ],
    "no index": [piece("a", A[:3], id="x"), piece(None, A[3:]), piece("b", B, id="y")],
    "no index, by id": [
        piece("a", id="x"),
        piece("b", id="y"),
        piece(None, A, id="x"),
        piece(None, B, id="y"),
    ],
    "no index or id": [piece("a", A), piece("b"), piece(None, B)],
    "one index": [piece("a", A, index=0, id="x"), piece("b", B, index=0, id="y")],
    "one id": [piece("a", A, index=0, id="x"), piece("b", B, index=1, id="x")],
    "one id and no index": [piece("a", A, id="x"), piece("b", B, id="x")],
    "name repeated": [
        piece("a", A[:3], index=0, id="x"),
        piece("a", A[3:], index=0, id="x"),
        piece("a", "", index=0, id="x"),
        piece("b", B, index=1, id=""),
    ],
    "name last": [piece("", A, index=0), piece("a", index=0), piece("b", B, index=1)],
    "parsed": [piece("a", {"n": 1}, index=0), piece("b", {"n": 2}, index=1)],
    "empty extra": [piece("a", A, index=0), piece("b", B, index=1), piece("", "", index=2)],
}


@pytest.mark.parametrize("chunks", SHAPES.values(), ids=SHAPES)
async def test_two_calls_are_told_apart(provider, chunks):
    reply, _ = await replayed(provider, *chunks)
    assert [(call.name, call.args) for call in reply.calls] == [("a", {"n": 1}), ("b", {"n": 2})]


async def test_the_same_tool_twice_with_nothing_to_tell_by(provider):
    reply, _ = await replayed(provider, piece("a", A), piece("a", B))
    assert [call.arguments for call in reply.calls] == [A, B]


async def test_a_name_may_come_in_pieces(provider):
    reply, _ = await replayed(provider, piece("get_", index=0), piece("time", A, index=0))
    assert [call.name for call in reply.calls] == ["get_time"]


SIGNED = {"extra_content": {"google": {"thought_signature": "abc"}}}


@pytest.mark.parametrize(
    "delta", [{"tool_calls": [SIGNED]}, {"tool_calls": [SIGNED | {"index": 0}]}, SIGNED]
)
async def test_a_signature_in_a_chunk_of_its_own_goes_back_on_its_call(provider, delta):
    chunks = piece("a", A[:3], id="read:0"), piece(None, A[3:]), chunk(**delta)

    _, message = await replayed(provider, *chunks)

    function = {"name": "a", "arguments": A}
    assert message["tool_calls"] == [
        {"id": "read:0", "type": "function", "function": function} | SIGNED
    ]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(provider, field):
    chunks = chunk(**{field: "Hm"}), chunk(**{field: "m."}), chunk(content="Hi.")
    _, message = await replayed(provider, *chunks)
    assert message == {"role": "assistant", "content": "Hi.", field: "Hmm."}


async def test_signed_reasoning_details_go_back_whole(provider):
    text, hidden = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "data": "z"},
    )
    _, message = await replayed(
        provider,
        chunk(reasoning="Hm", reasoning_details=[text | {"text": "Hm", "signature": ""}]),
        chunk(reasoning="m.", reasoning_details=[text | {"text": "m."}]),
        chunk(reasoning_details=[text | {"signature": "abc"}, hidden]),
        chunk(content="Hi."),
    )
    assert message["reasoning_details"] == [text | {"text": "Hmm.", "signature": "abc"}, hidden]


async def test_mistrals_thinking_chunks_are_not_shown_and_go_back(provider):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}
    reply, message = await replayed(provider, chunk(content=[thought]), chunk(content="Hi."))
    assert reply.text == "Hi."
    assert message["content"] == [thought, {"type": "text", "text": "Hi."}]


async def test_text_around_a_call_keeps_its_place(provider):
    reply, _ = await replayed(provider, chunk(content="A"), piece("a", A), chunk(content="B"))
    assert [type(block).__name__ for block in reply.content] == ["Text", "ToolCall", "Text"]


async def test_a_refusal_is_shown_and_a_second_choice_is_not(provider):
    second = {"choices": [{"index": 1, "delta": {"content": "Sure."}}]}
    reply, _ = await replayed(provider, chunk(refusal="I cannot."), second)
    assert reply.text == "I cannot."


async def test_a_whole_message_in_place_of_a_delta_is_read(provider):
    reply, _ = await replayed(provider, "null", {"choices": [{"message": {"content": "Hi."}}]})
    assert reply.text == "Hi."


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (sse({"object": "error", "message": "Out of memory.", "code": 500}), "unavailable"),
        (sse({"code": "DataInspectionFailed", "message": "Not allowed."}), "filtered"),
        ([b'error: {"code": 400, "type": "exceed_context_size_error"}\n\n'], "overflow"),
        ([b'{\n  "error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}\n}\n\n'], "rate"),
        (sse(chunk("content_filter: RECITATION")), "filtered"),
        (sse(chunk("function_call_filter: MALFORMED_FUNCTION_CALL")), "unavailable"),
    ],
)
async def test_a_failure_before_the_done_marker_is_not_a_reply(provider, ending, kind):
    provider.default = Raw(sse(chunk(content="Half a")) + ending + sse("[DONE]"))
    with pytest.raises(ModelError) as raised:
        await ask(provider.model())
    assert raised.value.kind == kind


@pytest.mark.parametrize(
    ("name", "pieces", "finish", "said"),
    [
        ("Qwen/QwQ-32B", ["Our floor is 80.\n</th", "ink>\n\nIt is", " 95."], "stop", "It is 95."),
        ("deepseek-r1", ["<thi", "nk>Our floor is 80.</think>It is 95."], "stop", "It is 95."),
        ("Qwen/Qwen3.5-27B", ["Our floor", " is 80."], "length", ""),
        ("deepseek-r1", ["It is", " 95."], "stop", "It is 95."),
        ("llama-4", ["End it with </think>."], "stop", "End it with </think>."),
    ],
)
async def test_reasoning_that_the_template_opened_is_not_said(provider, name, pieces, finish, said):
    provider.script(Raw(sse(*(chunk(content=each) for each in pieces), chunk(finish), "[DONE]")))
    heard = Heard()
    reply = await ask(provider.model(name=name), deltas=heard)
    assert reply.text == heard.said == said
    assert ("Our floor is 80." in repr(reply.content)) == ("floor" in "".join(pieces))


async def test_text_after_reasoning_that_the_server_set_apart_is_all_said(provider):
    chunks = chunk(reasoning_content="Hmm."), chunk(content="Write </think>"), chunk("length")
    provider.script(Raw(sse(*chunks, "[DONE]")))
    assert (await ask(provider.model(name="deepseek-r1"))).text == "Write </think>"


@pytest.mark.parametrize("field", ["images", "content"])
async def test_an_image_that_the_model_made_is_media(provider, field):
    image = {"type": "image_url", "image_url": {"url": "data:image/webp;base64,UklGRg=="}}
    reply, again = await replayed(provider, chunk(content="Here."), chunk(**{field: [image]}))
    assert reply.content[1:] == (Media("image/webp", b"RIFF"),)
    assert again["content"].startswith("Here.") and "image/webp" in again["content"]
