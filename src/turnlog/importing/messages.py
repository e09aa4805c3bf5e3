"""One message of any format. Their shapes do not clash, so no format has to be guessed."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec

from turnlog.importing import calls
from turnlog.importing.blocks import content_of, kind_of, parts_of, said
from turnlog.importing.builder import HistoryBuilder
from turnlog.importing.files import Node
from turnlog.importing.injected import Origin, origin_of_hint, origin_of_message
from turnlog.session.messages import Media, Role, Text, Thinking, Usage

REMINDER_NOTE = "a reminder of AgentScope's, such as the time, is out of date and is left out"

_LATEST_SECOND = 1e11  # a greater number is in milliseconds
_ROLES: dict[str, Role] = {
    "user": "user", "assistant": "assistant", "system": "system", "developer": "system",
    "tool": "tool", "function": "tool",
}  # fmt: skip
_BODIES = {"content", "tool_calls", "function_call", "refusal", "audio", "reasoning_content"}
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")


def read_message(node: Node, history: HistoryBuilder) -> None:
    """Add a message, or an item of the Responses API, to the conversation."""
    node.expect(dict)
    _read_time(node, history)
    if not node.has("role") and node.has("type") and kind_of(node) != "message":
        _read_item(node, history)
        return
    name = node.need(str, "role")
    if (role := _ROLES.get(name.strip().lower())) is None:
        raise node.error(f"the role {name!r:.40} is not one of {', '.join(_ROLES)}")
    if role in ("user", "system") and (origin := origin_of_message(node)):
        _read_injected(node.child("content"), origin, history)
        history.end_message()
        return
    if role == "tool" and (node.has("tool_call_id") or not _holds_results(node)):
        calls.read_result(node, history)
        return
    if not node.value.keys() & _BODIES:
        raise node.error("the field 'content' is missing")
    if not any(map(node.value.get, _BODIES)):
        history.notes.add(node.place, "an empty message is left out")
    if role == "assistant":
        _read_reply(node, history)
    else:
        read_content(node.child("content"), "user" if role == "tool" else role, history)
    history.end_message()
    history.notes.unread(node)


def read_content(content: Node, role: Role, history: HistoryBuilder) -> None:
    """Add text, or a list of blocks, to the message that is being read."""
    for part in parts_of(content):
        _read_block(part, role, history)


def _read_item(node: Node, history: HistoryBuilder) -> None:
    """A line with no role: an item of the Responses API, or an entry of Java's session log."""
    kind = kind_of(node)
    if kind == "summary" and not history.drafts:
        read_summary(node.child("summary"), "user", history)
    elif kind == "summary" or node.has("firstKeptEntryId"):
        history.notes.add(node.place, "a compaction is undone, as the file has its messages")
    else:
        history.join_reply()
        _read_block(node, "assistant", history)
        history.end_message()


def read_summary(summary: Node, role: Literal["summary", "user"], history: HistoryBuilder) -> None:
    """Add a summary: as the user's message, if the file lacks those that it stands for."""
    for block in content_of(summary, history.notes):
        history.add(role, block)
    history.end_message()
    if role == "user":
        history.notes.add(summary.place, "the summary becomes a message of the user's")


def _read_injected(content: Node, origin: Origin, history: HistoryBuilder) -> None:
    if origin == "reminder":
        history.notes.add(content.place, REMINDER_NOTE)
        return
    for block in content_of(content, history.notes):
        history.add("user" if origin == "user" or type(block) is Media else "system", block)
    if origin == "notice":
        history.notes.add(content.place, "a notice of AgentScope's becomes a system message")


def _holds_results(message: Node) -> bool:
    match message.value.get("content"):
        case [*blocks]:
            return any(type(b) is dict and str(b.get("type")).lower() in _RESULTS for b in blocks)
    return False


def _read_reply(node: Node, history: HistoryBuilder) -> None:
    if thought := node.get(str, "reasoning_content", "reasoning"):
        history.add("assistant", Thinking(thought))
    read_content(node.child("content"), "assistant", history)
    if refusal := node.get(str, "refusal"):
        history.add("assistant", Text(refusal))
    if node.has("audio") and (words := (audio := node.child("audio")).get(str, "transcript")):
        history.add("assistant", Text(words))
        history.notes.add(audio.place, "of a spoken reply, only the transcript is kept")
    elif node.has("audio"):
        history.notes.add(node.place, "a spoken reply with no transcript is left out")
    for call in node.child("tool_calls").items():
        calls.read_call(call, history)
    if node.has("function_call"):
        calls.read_call(node.child("function_call"), history)
    if node.has("usage") and history.drafts and history.drafts[-1].role == "assistant":
        history.drafts[-1].usage += _usage(node.child("usage"))


def _read_block(node: Node, role: Role, history: HistoryBuilder) -> None:
    kind, notes = kind_of(node), history.notes
    if kind in _CALLS:
        if role != "assistant":
            raise node.error(f"a call must be in a message of the assistant, not of the {role}")
        calls.read_call(node, history)
    elif kind in _RESULTS:
        calls.read_result(node, history)
    elif kind == "hint":
        _read_injected(node.child("hint"), origin_of_hint(node), history)
    elif block := said(node, notes):
        if role == "system" and not history.drafts:
            notes.add(
                node.place, "the system prompt is kept as a message, beside your instructions"
            )
        # A model is shown only the text of a system message.
        history.add("user" if role == "system" and type(block) is Media else role, block)


def _read_time(node: Node, history: HistoryBuilder) -> None:
    """A time with no zone is local, as AgentScope writes it."""
    if (stamp := node.child("timestamp", "created_at")).value is None:
        return
    with suppress(ValueError, TypeError, OverflowError, OSError):
        if type(at := stamp.value) in (int, float):
            moment = datetime.fromtimestamp(at / 1000 if at > _LATEST_SECOND else at, UTC)
        else:
            moment = datetime.fromisoformat(at)
        history.set_time(moment.timestamp())
        return
    history.notes.add(stamp.place, "a time that is not in ISO form is left out")


def _usage(node: Node) -> Usage:
    fields = [
        ("input_tokens", "inputTokens", "prompt_tokens"),
        ("output_tokens", "outputTokens", "completion_tokens"),
        ("cache_input_tokens", "cachedTokens"),
    ]
    return Usage(*(_count(node.child(*names)) for names in fields))


def _count(node: Node) -> int:
    """Some JSON libraries write a whole number as `10.0`, or as text."""
    try:
        return msgspec.convert(node.value or 0, int, strict=False)
    except msgspec.ValidationError:
        return node.expect(int)
