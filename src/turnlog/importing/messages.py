"""One message of any format. Their shapes do not clash, so no format has to be guessed."""

from contextlib import suppress
from datetime import datetime

import msgspec

from turnlog.importing import calls
from turnlog.importing.blocks import content_of, kind_of, parts_of, said
from turnlog.importing.conversation import Conversation
from turnlog.importing.files import Node
from turnlog.session.messages import Media, Role, Text, Thinking, Usage

_ROLES: dict[str, Role] = {
    "user": "user", "assistant": "assistant", "system": "system", "developer": "system",
    "tool": "tool", "function": "tool",
}  # fmt: skip
_BODIES = {"content", "tool_calls", "function_call", "refusal", "audio", "reasoning_content"}
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")


def read_message(node: Node, conversation: Conversation) -> None:
    """Add a message, or an item of the Responses API, to the conversation."""
    node.expect(dict)
    if not node.has("role") and node.has("type") and kind_of(node) != "message":
        conversation.join_reply()
        _read_block(node, "assistant", conversation)
        conversation.end_message()
        return
    name = node.need(str, "role")
    if (role := _ROLES.get(name.strip().lower())) is None:
        raise node.error(f"the role {name!r:.40} is not one of {', '.join(_ROLES)}")
    _read_time(node, conversation)
    if role == "tool" and (node.has("tool_call_id") or not _holds_results(node)):
        calls.read_result(node, conversation)
        return
    if not node.value.keys() & _BODIES:
        raise node.error("the field 'content' is missing")
    if not any(map(node.value.get, _BODIES)):
        conversation.notes.add(node.place, "an empty message is left out")
    if role == "assistant":
        _read_reply(node, conversation)
    else:
        read_content(node.child("content"), "user" if role == "tool" else role, conversation)
    conversation.end_message()
    conversation.notes.unread(node)


def read_content(content: Node, role: Role, conversation: Conversation) -> None:
    """Add text, or a list of blocks, to the message that is being read."""
    for part in parts_of(content):
        _read_block(part, role, conversation)


def _holds_results(message: Node) -> bool:
    match message.value.get("content"):
        case [*blocks]:
            return any(type(b) is dict and str(b.get("type")).lower() in _RESULTS for b in blocks)
    return False


def _read_reply(node: Node, conversation: Conversation) -> None:
    if thought := node.get(str, "reasoning_content", "reasoning"):
        conversation.add("assistant", Thinking(thought))
    read_content(node.child("content"), "assistant", conversation)
    if refusal := node.get(str, "refusal"):
        conversation.add("assistant", Text(refusal))
    if node.has("audio") and (words := (audio := node.child("audio")).get(str, "transcript")):
        conversation.add("assistant", Text(words))
        conversation.notes.add(audio.place, "of a spoken reply, only the transcript is kept")
    elif node.has("audio"):
        conversation.notes.add(node.place, "a spoken reply with no transcript is left out")
    for call in node.child("tool_calls").items():
        calls.read_call(call, conversation)
    if node.has("function_call"):
        calls.read_call(node.child("function_call"), conversation)
    if node.has("usage") and conversation.steps and conversation.steps[-1].role == "assistant":
        conversation.steps[-1].usage += _usage(node.child("usage"))


def _read_block(node: Node, role: Role, conversation: Conversation) -> None:
    kind, notes = kind_of(node), conversation.notes
    if kind in _CALLS:
        if role != "assistant":
            raise node.error(f"a call must be in a message of the assistant, not of the {role}")
        calls.read_call(node, conversation)
    elif kind in _RESULTS:
        calls.read_result(node, conversation)
    elif kind == "hint":
        for hint in content_of(node.child("hint"), notes):
            conversation.add("user" if type(hint) is Media else "system", hint)
        notes.add(node.place, "a hint becomes a system message")
    elif block := said(node, notes):
        if role == "system" and not conversation.steps:
            notes.add(
                node.place, "the system prompt is kept as a message, beside your instructions"
            )
        # A model is shown only the text of a system message.
        conversation.add("user" if role == "system" and type(block) is Media else role, block)


def _read_time(node: Node, conversation: Conversation) -> None:
    """A time with no zone is local, as AgentScope writes it."""
    if (stamp := node.child("timestamp", "created_at")).value is None:
        return
    with suppress(ValueError, TypeError, OverflowError, OSError):
        conversation.set_time(datetime.fromisoformat(stamp.value).timestamp())
        return
    conversation.notes.add(stamp.place, "a time that is not in ISO form is left out")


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
