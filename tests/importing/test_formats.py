"""Every format gives the same session, however it was saved."""

import json

import pytest
from anthropic.types import MessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from tests.importing.histories import FORMATS, anthropic, chat, responses
from tests.kit import results_of
from turnlog import Media, Text, Thinking, ToolCall, ToolResult
from turnlog.importing import import_history

HERE = {"session": "s", "user": "default"}


def as_lines(history):
    messages = history["context"] if isinstance(history, dict) else history
    return "\n\n".join(json.dumps(message, ensure_ascii=False) for message in messages)


def from_windows(text):
    return f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode()


SAVES = {
    "value": lambda history: history,
    "json": lambda history: from_windows(json.dumps(history, indent=2)),
    "lines": lambda history: from_windows(as_lines(history)),
    "wrapped": lambda history: {"state" if isinstance(history, dict) else "messages": history},
}


def gist(block):
    match block:
        case ToolCall():
            return block.wire_id, block.name, block.args
        case ToolResult():
            return block.status, block.output
    return block


async def content(sessions):
    return [(m.role, [gist(block) for block in m.content]) for m in await sessions.history("s")]


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("history", FORMATS)
async def test_the_conversation_is_the_same(sessions, history, save):
    made = await import_history(SAVES[save](history()), sessions, external=["pick_date"], **HERE)
    assert await content(sessions) == [
        ("user", [Text("Where is it?"), Media("image/png", b"hi")]),
        ("assistant", [Thinking("Hm."), ("c0", "lookup", {})]),
        ("tool", [("ok", "已发货")]),
        ("assistant", [Text("Shipped.")]),
        ("user", [Text("Book")]),
        ("assistant", [("c1", "pick_date", {"prompt": "When?"})]),
    ]
    assert [wait.name for wait in made.pending] == ["pick_date"]


def exhaust(value):
    """Pydantic checks the SDKs' `Iterable` fields only as they are read."""
    if not isinstance(value, str) and hasattr(value, "__iter__"):
        for item in value.values() if isinstance(value, dict) else value:
            exhaust(item)


@pytest.mark.parametrize(
    ("history", "kind"),
    [
        (chat, ChatCompletionMessageParam),
        (responses, ResponseInputItemParam),
        (anthropic, MessageParam),
    ],
)
def test_the_samples_have_the_shapes_of_the_vendors_sdks(history, kind):
    adapter = TypeAdapter(list[kind])
    exhaust(adapter.validate_python(history()))


@pytest.mark.parametrize(
    ("block", "media"),
    [
        (
            {"type": "image_url", "image_url": {"url": "https://a.test/b.png?c"}},
            Media("image/png", url="https://a.test/b.png?c"),
        ),
        (
            {"type": "input_audio", "input_audio": {"data": "aGk=", "format": "wav"}},
            Media("audio/wav", b"hi"),
        ),
        (
            {"type": "file", "file": {"file_data": "aGk=", "filename": "a.pdf"}},
            Media("application/pdf", b"hi", name="a.pdf"),
        ),
        (
            {"type": "input_file", "file_url": "https://a.test/b"},
            Media("application/pdf", url="https://a.test/b"),
        ),
        (
            {"type": "document", "title": "T", "source": {"type": "text", "data": "data: 你"}},
            Media("text/plain", "data: 你".encode(), name="T"),
        ),
        (
            {"type": "video", "source": {"type": "url", "url": "/a", "mime_type": "video/webm"}},
            Media("video/webm", url="/a"),
        ),
    ],
)
async def test_media_is_kept_in_a_message_and_in_a_result(sessions, block, media):
    history = anthropic()
    history[0]["content"] = history[2]["content"][0]["content"] = [block]
    await import_history(history, sessions, **HERE)
    assert (await sessions.history("s"))[0].content == (media,)
    assert (await results_of(sessions))[0].media == (media,)


@pytest.mark.parametrize(
    ("fields", "statuses"),
    [
        ({"is_error": True}, ["error"]),
        ({"status": "failed"}, ["error"]),
        ({"content": "[ERROR] is AgentScope's mark"}, ["ok"]),
        ({"status": "running"}, []),
    ],
)
async def test_an_anthropic_result_keeps_its_status(sessions, fields, statuses):
    history = anthropic()[:3]
    history[2]["content"][0] |= fields
    made = await import_history(history, sessions, **HERE)
    assert [result.status for result in await results_of(sessions)] == statuses
    assert len(made.pending) == (not statuses)


def calls(*pairs):
    made = [{"id": id, "function": {"name": name, "arguments": "{}"}} for id, name in pairs]
    return {"role": "assistant", "tool_calls": made}


def answer(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


@pytest.mark.parametrize(
    ("history", "results"),
    [
        ([calls(("1", "a"), ("2", "b")), answer("2", "B"), answer("1", "A")], ["aA", "bB"]),
        ([calls(("0", "a")), answer("0", "A"), calls(("0", "a")), answer("0", "B")], ["aA", "aB"]),
        ([calls(("0", "a"), ("0", "b")), answer("0", "A"), answer("0", "B")], ["aA", "bB"]),
        ([calls(("", "a"), ("", "a")), answer("", "A"), answer("", "B")], ["aA", "aB"]),
        ([calls(("0", "a"), ("0", "a")), answer("0", "A")], ["aA"]),
        ([calls(("0", "a")), calls(("0", "b")), answer("0", "B")], ["aNone", "bB"]),
        ([calls(("1", "a")), {"role": "user", "content": "?"}, answer("1", "A")], ["aA"]),
        (
            [
                {"role": "assistant", "function_call": {"name": "a", "arguments": "{}"}},
                {"role": "function", "name": "a", "content": "A"},
            ],
            ["aA"],
        ),
        (
            [
                {"type": "custom_tool_call", "call_id": "1", "name": "a", "input": "free text"},
                {"type": "function_call", "call_id": "2", "name": "b", "arguments": "{"},
                {"type": "function_call_output", "call_id": "2", "output": "B"},
                {"type": "custom_tool_call_output", "call_id": "1", "output": "A"},
            ],
            ["aA", "bB"],
        ),
    ],
)
async def test_each_result_goes_to_its_own_call(sessions, history, results):
    await import_history(history, sessions, **HERE)
    assert [f"{r.name}{r.output}" for r in await results_of(sessions)] == results


async def test_nothing_is_left_out_without_a_word(sessions):
    history = {
        "system": "Be brief.",
        "temperature": 1,
        "messages": [
            answer("lost", "x"),
            {"role": "user", "name": "Lin", "content": "Hi", "timestamp": "noon"},
            {"role": "assistant", "content": ""},
            {"type": "web_search_call", "id": "ws_1"},
            {"type": "web_search_call", "id": "ws_2"},
        ],
    }
    assert (await import_history(history, sessions, external=["typo"], **HERE)).notes == [
        "system: the system prompt is kept as a message, beside your instructions",
        "messages[0]: a result is left out, since its call 'lost' is nowhere before it",
        "messages[1].timestamp: a time that is not in ISO form is left out",
        "messages[2]: an empty message is left out",
        "messages[3] and 1 more: a 'web_search_call' block is kept in the log, but no model is "
        "sent it",
        "no call of 'typo' is left open in the last step",
        "left out, since a session has no place for these fields: name, temperature",
    ]
    assert b"ws_2" in await sessions.export("s")


async def test_a_spoken_reply_keeps_its_words(sessions):
    audio = {"id": "audio_1", "transcript": "Hello.", "data": "aGk="}
    made = await import_history([{"role": "assistant", "content": None, "audio": audio}], sessions)
    assert [message.text for message in await sessions.history(made.session)] == ["Hello."]
    assert made.notes == ["[0].audio: of a spoken reply, only the transcript is kept"]
