"""Calls and results: what each format's states mean, and which "results" are none."""

from typing import Any

from turnlog.importing.blocks import block_of
from turnlog.importing.builder import HistoryBuilder, Notes, Outcome
from turnlog.importing.files import Node
from turnlog.importing.injected import marked
from turnlog.session.messages import Media, Opaque, Status, Text, Thinking, ToolCall, new_id
from turnlog.session.text import to_json

PLACEHOLDER = "[Awaiting external execution]"
TRUNCATED = "[The imported history has only this much of the result.]"

_CALL_IDS = ("tool_call_id", "toolCallId", "tool_use_id", "call_id", "id", "name")
_SUSPENDED = "agentscope_suspended"
_ENDING = "agentscope_generate_reason"  # how the reply ended, as TOOL_SUSPENDED
_INTERRUPTED = "The tool call has been interrupted by the user."  # AgentScope 1 has no states
_STATUSES: dict[str, Status | None] = {
    "success": "ok", "error": "error", "denied": "denied", "interrupted": "unknown",
    "running": None, "suspended": None,
}  # fmt: skip


def read_call(node: Node, history: HistoryBuilder) -> None:
    """Add a call. The oldest form in the chat API has no id, and is paired by its name."""
    body = node.child("function", "custom") if node.has("function") or node.has("custom") else node
    name = body.need(str, "name")
    wire_id = node.get(str, "call_id", "toolCallId", "id")
    wire_id = name if wire_id is None else wire_id
    request = ToolCall(new_id("call"), name, _arguments(node, body), wire_id)
    call = history.call(request, node.place)
    state = (node.get(str, "state") or "").strip().lower()
    if state == "asking":
        call.waits_for = "approval"
    elif state == "submitted" and node.value.get("type") == "tool_call":
        call.waits_for = "external"  # only AgentScope Python uses this state, and for just that
    elif call.waits_for == "approval":
        call.waits_for = None  # an earlier copy asked, and this one has its answer
    if node.value.get("type") == "tool_call":  # in Python, an `allowed` call may be running
        call.queued = "surely" if state == "pending" else None
    else:  # Java runs no call of a reply until all that ask have their answers
        call.queued = "if another asks" if state in ("pending", "allowed") else None
    call.truncated = _is_truncated(node, history.notes)
    history.notes.unread(node)


def _arguments(node: Node, body: Node) -> str:
    given = body.child("arguments", "input").value
    raw = body.child("content", "raw_input").value
    if str(node.value.get("type")).startswith("custom"):  # such a tool takes free text
        given = {"input": given}
    if not given and isinstance(raw, str) and raw:
        return raw  # AgentScope could not parse what the model wrote
    return given if isinstance(given, str) else to_json({} if given is None else given).decode()


def read_result(node: Node, history: HistoryBuilder) -> None:
    """Settle a call, or note that it is suspended."""
    if not any(map(node.has, _CALL_IDS)):
        raise node.error("a result must name its call, as in 'tool_call_id'")
    wire_id = node.need(str, *_CALL_IDS)
    node.child("name")  # the call has it
    state = (node.get(str, "state") or "running").strip().lower()
    if state not in _STATUSES:
        raise node.error(f"the state {state!r:.40} is not one of {', '.join(_STATUSES)}")
    output, media = _output(node.child("output", "content"), history.notes)
    text = output if isinstance(output, str) else ""
    if _is_truncated(node, history.notes):
        output = f"{text}\n{TRUNCATED}"
    suspended = state == "suspended" or (state == "running" and marked(node, _SUSPENDED))
    if suspended or text == PLACEHOLDER:
        history.suspend(wire_id, _reason(node.get(dict, "metadata") or {}, text), node.place)
        history.notes.add(node.place, "a suspended call's placeholder is not kept as a result")
    elif node.has("tool_use_id") and node.get(str, "status") == "running":
        history.suspend(wire_id, None, node.place)
        history.notes.add(node.place, "an interim result of a running call is left out")
    elif (status := _STATUSES[state] or _unstated(node)) in ("ok", "error"):
        history.settle(wire_id, Outcome(status, output, media=media), node.place)
    else:
        history.settle(wire_id, Outcome(status, reason=text or None, media=media), node.place)
        if status == "unknown":
            history.notes.add(node.place, "an interrupted call is settled as unknown")
    history.notes.unread(node)


def _is_truncated(node: Node, notes: Notes) -> bool:
    """Java's session log keeps only the start of long arguments and results."""
    if truncated := node.child("truncated").value is True:
        node.child("originalSize")
        notes.add(node.place, "the file has only the start of a call's arguments or result")
    return truncated


def _unstated(node: Node) -> Status:
    """The status of a result whose state says nothing, as its own runtime would read it."""
    if node.get(bool, "is_error") or node.get(str, "status") == "failed":
        return "error"
    if node.has("tool_use_id") or str(node.value.get("type")).lower() != "tool_result":
        return "ok"
    output = node.value.get("output")
    blocks = output if isinstance(output, list) else [output]
    texts = [str(block.get("text") if isinstance(block, dict) else block) for block in blocks]
    if texts and texts[-1].removesuffix("</system-info>").endswith(_INTERRUPTED):
        return "unknown"
    return "error" if any(text.startswith("[ERROR]") for text in texts) else "ok"


def _reason(metadata: dict[str, Any], text: str) -> str | None:
    """Why a call was suspended: a key such as `agentscope_suspend_reason`, or else the text."""
    stated = [metadata[key] for key in metadata if "reason" in key.lower() and key != _ENDING]
    reasons = (reason.strip() for reason in [*stated, text] if isinstance(reason, str))
    return next((reason for reason in reasons if reason not in ("", PLACEHOLDER)), None)


def _output(content: Node, notes: Notes) -> tuple[Any, tuple[Media, ...]]:
    """A result's text and media. JSON that is not a list of blocks stays as it is."""
    value = content.value
    if not isinstance(value, list) or not all(type(b) is dict and "type" in b for b in value):
        return "" if value is None else value, ()
    texts, media = [], []
    for part in content.items():
        match block := block_of(part, notes):
            case Media():
                media.append(block)
            case Text() | Thinking():
                texts.append(block.text)
            case Opaque():
                texts.append(to_json(block.opaque).decode())
    return "\n".join(texts), tuple(media)
