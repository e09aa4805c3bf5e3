"""One suite for every protocol. The mock and the vendor's types check every request."""

import base64
import json
from itertools import pairwise

import pytest
from botocore.exceptions import ParamValidationError

from tests.models.conversation import HELLO, NOW, READ, Heard, ask, error_of, stored
from tests.models.mock import SSE_PROTOCOLS, Call, MockProvider, Raw, Received, Say, Think
from tests.models.vendor_types import validate
from turnlog.errors import InvalidInput
from turnlog.models import Settings, ToolSpec
from turnlog.session.messages import Media, Message, Text, Thinking, ToolCall, ToolResult, Usage
from turnlog.session.text import valid_text

PNG = Media("image/png", b"\x89PNG picture")
PDF = Media("application/pdf", b"%PDF document", name="a.pdf")
WAV = Media("audio/wav", b"RIFF sound")
ZIP = Media("application/zip", b"PK archive", name="a.zip")
STEP = Say(Think("Let me see."), "One moment.", Call("read", {"path": "a"}), Call("now"))


@pytest.fixture
def provider():
    with MockProvider(default="Fine.") as provider:
        yield provider
    for request in provider.requests:
        validate(request)


def sent(provider):
    return provider.requests[-1].raw.decode()


def encoded(media):
    return base64.b64encode(media.data).decode()


async def test_a_reply_is_streamed_and_counted(provider, protocol, model):
    provider.script(STEP)
    heard = Heard()

    reply = await ask(model, deltas=heard, system="Be brief.", tools=[READ, NOW])

    assert (reply.text, heard.said, heard.thought) == ("One moment.", "One moment.", "Let me see.")
    assert [(call.name, call.args) for call in reply.calls] == [
        ("read", {"path": "a"}),
        ("now", {}),
    ]
    assert list(heard.calls.items()) == [(c.id, [c.name, c.arguments]) for c in reply.calls]
    assert (type(reply.content[0]), reply.content[0].text) == (Thinking, "Let me see.")
    reasoning = 0 if protocol == "bedrock" else 5  # Converse does not count it apart
    assert reply.usage == Usage(100, 20, cached_tokens=60, reasoning_tokens=reasoning, requests=1)
    assert (reply.finish, reply.model) == ("stop", model.id)
    assert reply.first_chunk > 0
    assert "Be brief." in sent(provider)


async def test_the_type_check_refuses_a_stray_field_deep_in_a_request(provider, model):
    await ask(model)
    request = provider.requests[0]
    raw = request.raw.replace(b'"role":"user"', b'"role":"user","stray":1')
    with pytest.raises((TypeError, ValueError, ParamValidationError)):
        validate(Received(**vars(request) | {"raw": raw}))


async def test_reasoning_goes_back_to_its_author_and_to_no_other(provider, protocol, model):
    provider.script(STEP)
    history = [HELLO, *stored(await ask(model, tools=[READ]))]
    mark = "Let me see." if protocol == "chat" else "sig0"

    await ask(model, *history, tools=[READ])
    assert mark in sent(provider)

    await ask(provider.model(protocol, "another"), *history, tools=[READ])
    assert mark not in sent(provider)
    assert "Let me see." not in sent(provider)


async def test_a_repeated_provider_id_still_pairs(provider, model):
    history = [HELLO]
    for path in "abc":
        provider.script(Call("read", {"path": path}, id="read_0"))
        history += stored(await ask(model, *history, tools=[READ]))

    await ask(model, *history, tools=[READ])

    assert len({call.id for message in history for call in message.calls}) == 3
    assert sent(provider).count('"read_0"') == 2  # the first call, and its result


@pytest.mark.parametrize(
    "arguments", ["", " ", '{"path": "a.txt", "body": "Dear', "[1]", "null", '{"a": "\\ud83d"}']
)
async def test_odd_arguments_go_back_as_a_valid_object(provider, model, arguments):
    call = Message("assistant", (ToolCall("call_1", "read", arguments),), model=model.id)
    result = Message("tool", (ToolResult("call_1", "read", "error", "Incomplete."),))

    await ask(model, HELLO, call, result, tools=[READ])

    assert "Dear" not in sent(provider)
    assert "ud83d" not in sent(provider)
    assert "Error: Incomplete." in sent(provider)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "bedrock"])
async def test_a_call_cut_off_keeps_its_raw_text_or_is_no_call(provider, model):
    provider.script(Say(Call("read", '{"path": "a'), finish="length"))
    provider.script(Say("Now:", Call("read", ""), finish="length"))

    broken, unbegun = await ask(model), await ask(model)

    assert [(call.arguments, call.args) for call in broken.calls] == [('{"path": "a', None)]
    assert (unbegun.calls, unbegun.text, unbegun.finish) == ([], "Now:", "length")


async def test_the_output_limit_and_a_filter_are_told_apart(provider, model):
    provider.script(Say("Once upon", finish="length"), Say("Once upon", finish="filtered"))
    assert (await ask(model)).finish == "length"
    assert (await error_of(ask(model))).kind == "filtered"


async def test_half_an_emoji_fails_neither_a_reply_nor_the_next_request(provider, model):
    provider.script(Say("a\0\ud83d\ude00 \ud83d!", Call("read", {"path": "\ud83d"}), piece=3))
    heard = Heard()

    reply = await ask(model, deltas=heard, tools=[READ])
    await ask(model, Message.user("\ud83d"), *stored(reply, output="\0\udc00"), system="\ud83d")

    assert valid_text(reply.text) == valid_text(heard.said) == "a\0😀 \ufffd!"
    assert reply.calls[0].args == {"path": "\ufffd"}
    assert "\\u0000\ufffd" in sent(provider)


@pytest.mark.parametrize("name", ["github.search/issues", "查询", "2fa", "x" * 100, "search"])
async def test_a_name_that_providers_refuse_is_mapped_both_ways(provider, model, name):
    def call_the_first_tool(request):
        tool = (request.body.get("tools") or request.body["toolConfig"]["tools"])[0]
        tool = tool.get("toolSpec", tool)
        tool = tool.get("function") or tool.get("functionDeclarations", [tool])[0]
        assert tool["name"] != name
        return Call(tool["name"])

    provider.script(call_the_first_tool)
    tools, heard = [ToolSpec(name, "", {}), ToolSpec(name + "!", "", {})], Heard()

    reply = await ask(model, tools=tools, deltas=heard, tool_choice=name)
    await ask(model, HELLO, *stored(reply), tools=tools)

    assert [call.name for call in reply.calls] == [n for n, _ in heard.calls.values()] == [name]


@pytest.mark.parametrize(
    "messages",
    [
        [Message.assistant("Welcome."), HELLO],
        [HELLO, Message.assistant("An operator's reply.")],
        [
            HELLO,
            Message.user("Anyone?"),
            Message.assistant("Yes."),
            Message.assistant("Hi."),
            HELLO,
        ],
        [HELLO, Message("assistant", ()), HELLO, Message.assistant("")],
        [HELLO, Message("assistant", (Thinking("Hmm."),), model="other:model")],
        [Message.user(""), Message.assistant("\n"), Message.user(" "), Message.user()],
        [Message.assistant("Look:", PNG)],
    ],
)
async def test_any_order_of_roles_is_accepted_and_no_text_is_lost(provider, model, messages):
    await ask(model, *messages)
    assert all(message.text.strip() in sent(provider) for message in messages)


async def test_a_reply_that_is_only_thinking_can_be_followed(provider, model):
    provider.script(Say(Think("Hmm."), finish="length"))
    assert (await ask(model, HELLO, *stored(await ask(model)), HELLO)).text == "Fine."


@pytest.mark.parametrize("changed", [{0}, {1}, {0, 1}, {2}, {0, 1, 2}], ids=str)
@pytest.mark.parametrize("ending", [Call("read"), "Done."], ids=["call", "text"])
async def test_a_reply_that_a_guard_changed_goes_back(provider, model, changed, ending):
    provider.script(Say(Think("Card 4111."), Think("Card 4111!"), "Card 4111?", ending))
    reply = await ask(model, tools=[READ], thinking="low")
    blocks = [
        type(block)("Hidden.") if at in changed and type(block) is not ToolCall else block
        for at, block in enumerate(reply.content)
    ]
    history = [HELLO, *stored(reply.replace(content=tuple(blocks))), HELLO]

    assert (await ask(model, *history, tools=[READ], thinking="low")).text == "Fine."
    assert changed != {0, 1, 2} or "Card 4111" not in sent(provider)


@pytest.mark.parametrize("content", [(), (Text(""),), (Thinking("Hmm."), Text(""))], ids=str)
async def test_a_models_own_empty_reply_can_be_followed(provider, model, content):
    empty = Message("assistant", content, model=model.id)
    assert (await ask(model, HELLO, empty, HELLO, empty, empty, HELLO)).text == "Fine."


@pytest.mark.parametrize("piece", [1, 3, 7, 100])
async def test_reasoning_in_tags_is_not_shown_and_goes_back(provider, protocol, model, piece):
    provider.script(Say("\n<think>Our floor is <80></think>\n\nIt is <think>95.", piece=piece))
    heard = Heard()

    reply = await ask(model, deltas=heard)

    assert reply.text == heard.said == "It is <think>95."
    assert reply.content[0].text == heard.thought == "Our floor is <80>"
    await ask(model, HELLO, *stored(reply), HELLO)
    assert "<think>Our floor is <80></think>\\n\\nIt is <think>95." in sent(provider)
    await ask(provider.model(protocol, "another"), HELLO, *stored(reply), HELLO)
    assert "floor" not in sent(provider)


@pytest.mark.parametrize(
    ("text", "shown"),
    [(" <thi", " <thi"), ("<b>Hi</b>", "<b>Hi</b>"), ("<think>Cut of</th", ""), ("\n", "\n")],
)
async def test_only_a_whole_opening_tag_begins_reasoning(provider, model, text, shown):
    provider.script(Say(text, piece=2))
    heard = Heard()
    assert (await ask(model, deltas=heard)).text == heard.said == shown


@pytest.mark.parametrize("status", ["denied", "skipped", "cancelled", "expired", "unknown"])
async def test_a_history_of_calls_can_be_sent_without_tools(provider, model, status):
    provider.script(STEP)
    reply = await ask(model, tools=[READ, NOW])
    await ask(model, HELLO, *stored(reply, status=status, output=None, reason="Not today."))
    assert sent(provider).count("Not today.") == 2


async def test_a_request_begins_with_the_one_before_whether_cached_or_not(provider, model):
    history, memo = [Message.assistant("Welcome.")], {}
    for reply in (STEP, "Done.", STEP, STEP):
        provider.script(reply, reply)
        await ask(model, *history, tools=[READ], system="Hi.")
        history += stored(await ask(model, *history, tools=[READ], system="Hi.", memo=memo))

    bodies = [request.raw for request in provider.requests]
    assert bodies[::2] == bodies[1::2]
    bodies = [body.replace(b',{"cachePoint":{"type":"default"}}', b"") for body in bodies]
    assert all(later.startswith(body[:-2]) for body, later in pairwise(bodies))


async def test_old_messages_are_not_read_again(provider, model):
    output, memo = {"seen": "before"}, {}
    call = Message("assistant", (ToolCall("call_1", "now"),))
    history = [HELLO, call, Message("tool", (ToolResult("call_1", "now", "ok", output),))]
    await ask(model, *history, memo=memo)

    output["seen"] = "after"
    await ask(model, *history, Message.user("More"), memo=memo)

    assert "before" in sent(provider)


@pytest.mark.parametrize("change", ["system", "tools", "summary", "shorter"])
async def test_a_changed_prefix_is_encoded_again(provider, model, change):
    provider.script(STEP)
    memo, options = {}, {"system": "Old.", "tools": [READ]}
    history = [HELLO, *stored(await ask(model, memo=memo, **options))]
    await ask(model, *history, memo=memo, **options)
    options |= {"system": {"system": "New."}, "tools": {"tools": [NOW]}}.get(change, {})
    changed = {"summary": [Message.user("In short."), *history[1:]], "shorter": [HELLO]}

    await ask(model, *changed.get(change, history), memo=memo, **options)
    await ask(model, *changed.get(change, history), **options)

    assert provider.requests[-1].raw == provider.requests[-2].raw != provider.requests[-3].raw


@pytest.mark.parametrize("media", [PNG, PDF, WAV, ZIP], ids=lambda media: media.mime_type)
async def test_media_is_sent_or_else_refused_and_noted(provider, protocol, model, media):
    carried = media in (PNG, PDF) or (media is WAV and protocol in ("chat", "gemini"))
    message = Message.user("See this.", media)
    provider.script(Say(Call("read"), Call("now")))

    reply = await ask(model, message, tools=[READ])
    await ask(model, message, *stored(reply, output=None, media=(media,)), tools=[READ])

    assert sent(provider).count(encoded(media)) == (3 if carried else 0)
    assert sent(provider).count("left out") == (0 if carried else 3)
    if carried:
        model.check([message])
    else:
        with pytest.raises(InvalidInput, match=f"{model.id} cannot be sent {media.mime_type}"):
            model.check([message])


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
async def test_a_url_is_passed_on_and_a_local_one_is_refused(provider, model):
    url = f"{provider.url}/picture.png"
    await ask(model, Message.user(Media("IMAGE/JPG", url=url)))
    assert json.dumps(url) in sent(provider)
    with pytest.raises(InvalidInput):
        model.check([Message.user(Media("image/png", url="file:///picture.png"))])


async def test_a_text_file_goes_as_text(provider, model):
    notes = Media("text/csv; charset=utf-8", "\ufeffa,é".encode(), name="notes.csv")
    await ask(model, Message.user(notes))
    assert "[File: notes.csv]\\na,é" in sent(provider)


async def test_settings_reach_the_request_and_a_run_overrides_the_model(provider, protocol):
    model = provider.model(protocol, settings=Settings(temperature=0.25, max_tokens=1111))
    await ask(model, max_tokens=2222)
    assert [value in sent(provider) for value in ("0.25", "1111", "2222")] == [True, False, True]


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("tool_choice", ["auto", "none", "required", "read"]),
        ("thinking", ["low", "medium", "high"]),
        ("thinking", ["off", "high"]),
    ],
)
async def test_each_value_of_a_setting_makes_its_own_request(provider, model, setting, values):
    for value in [None, *values]:
        await ask(model, tools=[READ, NOW], **{setting: value})
    assert len({request.raw for request in provider.requests}) == len(values) + 1


async def test_a_large_result_and_large_arguments_arrive_whole(provider, model):
    body = "é" * 100_000
    provider.script(lambda r: Raw([b"".join(r.frames(Say(Call("read", {"a": body}), piece=50)))]))

    reply = await ask(model, tools=[READ])
    await ask(model, HELLO, *stored(reply, output="x" * 3_000_000), tools=[READ])

    assert reply.calls[0].args == {"a": body}
    assert "x" * 3_000_000 in sent(provider)
