"""The conversation as the flat JSON objects that a webhook's receiver gets."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from hashlib import blake2b
from typing import Any, assert_never

import msgspec

from turnlog import Event, Pending, Source
from turnlog import events as ev
from turnlog.session import conversation as c

Json = dict[str, Any]
_Log = tuple[str, str, str | None]  # user, session, and for a sub-agent its call

MAX_CHARACTERS = 65_536
MAX_RUNS = 100_000  # that are remembered at once; one that loses its lease tells of no end

_CONTENT = ("text", "comment", "args", "edited_args", "output", "reason", "stop_reason", "sources")


class Notices:
    """Encodes the events of any number of sessions, each of them in order.

    Args:
        content: Whether text, arguments, output and reasons are told.
    """

    def __init__(self, *, content: bool = True) -> None:
        self._content = content
        self._runs: dict[_Log, c.Projection] = {}

    @contextmanager
    def telling(self, events: Sequence[Event | ev.Deleted]) -> Iterator[list[Json]]:
        """The notices for a batch. If the block fails, it can be told again from the same state."""
        logs = {log for event in events if (log := _log_of(event))}
        before = {log: deepcopy(self._runs[log]) for log in logs if log in self._runs}
        cited = {source for event in events for source in _sources_in(event)}
        try:
            yield [notice for event in events for notice in self._of(event, cited)]
        except BaseException:
            for log in logs:
                self._runs.pop(log, None)
            self._runs |= before
            raise

    def _of(self, event: Event | ev.Deleted, cited: set[Source]) -> Iterator[Json]:
        """What a receiver is told of an event. An `id` is the same whenever its fact is told."""
        path, parent = [], None
        while isinstance(event, ev.SubagentEvent):
            path.append(event.name)
            parent, event = event.id, event.event
        if not isinstance(event, ev.DurableEvent):
            return
        for type, fields in self._facts_of(event, parent, cited):
            # A wait is listed again whenever its turn suspends again.
            fact = (fields["wait_id"], fields["at"]) if type == "wait" else (event.seq, event.at)
            if isinstance(event, ev.Deleted):  # whose time is that of each telling
                fact = event.log_id, event.feed_id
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
            yield _cut(notice) if self._content else _bare(notice)

    def _facts_of(
        self, event: ev.Durable | ev.Deleted, parent: str | None, cited: set[Source]
    ) -> Iterable[tuple[str, Json]]:
        if isinstance(event, ev.Deleted):
            self._runs.pop((event.user, event.session, None), None)
            return [("deleted", {})]
        items = [_citing_only(cited, item) for item in self._project(event, parent)]
        return _facts(event, items, is_child=parent is not None)

    def _project(self, event: ev.Durable, parent: str | None) -> list[c.Item]:
        """Each run begins anew, since another process may have had the session meanwhile."""
        log = event.user, event.session, parent
        projection = self._runs.pop(log, None)
        if projection is None or isinstance(event, ev.TurnStarted | ev.TurnResumed):
            projection = c.Projection()
        items = projection.apply(event)
        if projection.turn is not None and not isinstance(event, ev.TurnFinished):
            self._runs[log] = projection
            if len(self._runs) > MAX_RUNS:
                del self._runs[next(iter(self._runs))]
        return items


def _log_of(event: Event | ev.Deleted, parent: str | None = None) -> _Log | None:
    if isinstance(event, ev.SubagentEvent):
        return _log_of(event.event, event.id)
    return (event.user, event.session, parent) if isinstance(event, ev.DurableEvent) else None


def _sources_in(event: Event | ev.Deleted) -> tuple[Source, ...]:
    event = event.innermost if isinstance(event, ev.SubagentEvent) else event
    if isinstance(event, ev.TurnFinished):
        return event.result.sources
    return event.message.sources if isinstance(event, ev.MessageEvent) else ()


def _citing_only(cited: set[Source], item: c.Item) -> c.Item:
    """A source that is only remembered from an earlier batch may have been redacted since."""
    if not (isinstance(item, c.MessageItem) and item.message.sources):
        return item
    sources = tuple(filter(cited.__contains__, item.message.sources))
    return item.replace(message=item.message.replace(sources=sources))


def _facts(event: ev.Durable, items: list[c.Item], *, is_child: bool) -> Iterator[tuple[str, Json]]:
    if isinstance(event, ev.TurnStarted) and event.turn == 1 and not is_child:
        yield "session_start", {"agent": event.agent}
    elif isinstance(event, ev.RewindEvent):
        yield "rewind", {"turn": event.turn}
    elif isinstance(event, ev.RedactionEvent) and not is_child:
        yield "redaction", {"message_id": event.message_id}
    elif isinstance(event, ev.WithdrawnEvent):
        yield "withdrawn", {"message_ids": list(event.message_ids)}
    elif isinstance(event, ev.QueuedEvent):  # its text is told once, when it is said
        yield "queued", {"message_id": event.message.id, "role": event.message.role}
    for item in items:
        # The session's own log lists the waits of its sub-agents.
        if is_child and isinstance(item, c.WaitItem):
            continue
        if c.is_news(item, event) and (fact := _fact(item)):
            yield fact


def _fact(item: c.Item) -> tuple[str, Json] | None:
    match item:
        case c.MessageItem(message=m):
            said = {"message_id": m.id, "role": m.role, "text": m.text, "by": m.by}
            said |= _cited(m.sources)
            marks = {"revised": item.revised, "interrupted": m.interrupted}
            return ("message", said | marks) if m.text or item.revised or m.role == "user" else None
        case c.CallItem(result=None, background=True):
            return "deferred", _fields(item, "call_id", "name")
        case c.CallItem(result=None):
            return "tool_call", _fields(item, "call_id", "name", "args")
        case c.CallItem():
            outcome = _fields(item.result, "status", "output", "reason", "edited_args")
            outcome |= _fields(item.result, "partial", "may_have_run")
            return "tool_result", _fields(item, "call_id", "name", "started_at") | outcome
        case c.WaitItem(wait=wait):
            return (
                ("wait", _wait(wait) | {"at": wait.created_at}) if item.status == "open" else None
            )
        case c.ReminderItem(wait=wait):
            return "reminder", _wait(wait) | {"waiting_since": wait.created_at}
        case c.ResolutionItem():
            fields = _fields(item, "call_id", "name", "happened", "failed", "output", "by")
            return "resolved", fields
        case c.HandoffItem():
            return "handoff", {"agent": item.agent}
        case c.TimerItem():
            return "timer", _fields(item, "key", "status", "text", "due", "unless_reply")
        case c.TakeoverItem(operator=operator):
            return ("handback", {}) if operator is None else ("takeover", {"by": operator})
        case c.RatingItem():
            return "feedback", _fields(item, "message_id", "rating", "comment", "by")
        case c.EndItem(result=ended):
            ending = {"turn": ended.turn, "status": ended.reason, "stop_reason": ended.stop_reason}
            ending |= _cited(ended.sources)
            if cut_off := ended.usage.cut_off_requests:
                ending["cut_off_requests"] = cut_off
            return "turn_end", ending | {"usage": msgspec.structs.asdict(ended.usage.tokens)}
        case c.StartItem() | c.SummaryItem():
            return None
        case _:
            assert_never(item)


def _wait(wait: Pending) -> Json:
    about = _fields(wait, "call_id", "name", "args", "path", "kind", "role", "reason")
    return about | {"wait_id": wait.id} | _fields(wait, "expires_at", "background", "schema")


def _fields(record: object, *names: str) -> Json:
    return {name: getattr(record, name) for name in names}


def _cited(sources: tuple[Source, ...]) -> Json:
    return {"sources": [msgspec.structs.asdict(source) for source in sources]} if sources else {}


def _bare(notice: Json) -> Json:
    return {name: value for name, value in notice.items() if name not in _CONTENT}


def _cut(notice: Json) -> Json:
    """A value that is too long becomes the start of its text, and `truncated` has its length."""
    for name in _CONTENT:
        value = notice.get(name)
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if len(text) > MAX_CHARACTERS:
            notice[name] = text[:MAX_CHARACTERS]
            notice.setdefault("truncated", {})[name] = len(text)
    return notice
