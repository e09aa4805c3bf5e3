"""Durable events as the flat JSON objects that a webhook's receiver gets."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog import Event
from turnlog import events as ev

Json = dict[str, Any]

MAX_CHARACTERS = 65_536

_CONTENT = ("text", "args", "output", "reason", "stop_reason")


def notices_of(event: Event, *, content: bool = True) -> Iterator[Json]:
    """What a receiver is told of an event. An `id` is the same however often its fact is told."""
    path, parent = [], None
    while isinstance(event, ev.SubagentEvent):
        path.append(event.name)
        parent, event = event.id, event.event
    if not isinstance(event, ev.DurableEvent):
        return
    for type, fields in _facts(event, is_child=bool(path)):
        # A wait is listed again whenever its turn suspends again.
        fact = (fields["call_id"], fields["at"]) if type == "wait" else (event.seq, event.at)
        named = msgspec.json.encode([event.user, event.session, parent, type, *fact])
        notice = {
            "id": f"evt_{blake2b(named, digest_size=16).hexdigest()}",
            "type": type,
            "user": event.user,
            "session": event.session,
            "seq": event.seq,
            "at": event.at,
            "path": path,
            "parent_call_id": parent,
            **fields,
        }
        yield _cut(notice) if content else {k: v for k, v in notice.items() if k not in _CONTENT}


def _facts(event: ev.DurableEvent, *, is_child: bool) -> Iterator[tuple[str, Json]]:
    match event:
        case ev.TurnStarted(turn=1) if not is_child:
            yield "session_start", {"agent": event.agent}
        case ev.MessageEvent(message=message) if message.text or message.role == "user":
            yield "message", {"role": message.role, "text": message.text, "by": message.by}
        case ev.ToolCallEvent():
            yield "tool_call", {"call_id": event.id, "name": event.name, "args": event.args}
        case ev.ToolResultEvent(status=status, output=output, reason=reason):
            call: Json = {"call_id": event.id, "name": event.name, "started_at": event.started_at}
            yield "tool_result", call | {"status": status, "output": output, "reason": reason}
            if event.answer:
                yield "message", {"role": "assistant", "text": event.answer, "by": None}
        case ev.Suspended() if not is_child:  # the session's own event lists its sub-agents' waits
            for wait in event.pending:
                call = {"call_id": wait.id, "name": wait.name, "args": wait.args, "path": wait.path}
                times = {"at": wait.created_at, "expires_at": wait.expires_at}
                yield "wait", call | times | {"kind": wait.kind, "reason": wait.reason}
        case ev.TurnFinished(result=result) if result.reason != "suspended":
            ending = {"turn": result.turn, "status": result.reason}
            usage = msgspec.structs.asdict(result.usage)
            yield "turn_end", ending | {"stop_reason": result.stop_reason, "usage": usage}
        case ev.RewindEvent():
            yield "rewind", {"turn": event.turn}


def _cut(notice: Json) -> Json:
    """A value that is too long becomes the start of its text, and `truncated` has its length."""
    for name in _CONTENT:
        value = notice.get(name)
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if len(text) > MAX_CHARACTERS:
            notice[name] = text[:MAX_CHARACTERS]
            notice.setdefault("truncated", {})[name] = len(text)
    return notice
