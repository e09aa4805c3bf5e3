"""What one client is shown in one run, kept equal to what the log says."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from turnlog import Event, Message, Result, Usage
from turnlog import events as ev
from turnlog.server.agui.encoder import EventEncoder, FrameBuffer
from turnlog.server.agui.frames import error_frame, messages_json
from turnlog.server.agui.request import RunInput
from turnlog.server.agui.waits import STATUS, Waits, interrupt_id
from turnlog.server.errors import HTTPError
from turnlog.server.policy import View
from turnlog.server.thread import Line, Thread, line_of
from turnlog.server.wire import Json, frame, present
from turnlog.session.conversation import Item, is_news
from turnlog.session.originals import differs

# A snapshot with this takes down the statuses, and leaves the client's other activities alone.
_OWNS_STATUSES = {"@ag-ui/client": {"authoritativeActivityTypes": [STATUS]}}


class ClientState:
    """Collects the frames of one run.

    Attributes:
        seq: How far in the log the client has been taken.
        last: The latest message of the log that it has been shown.
        sent: The messages that its request adds, by id, until the run has told of them.
        watched: The calls whose waits it shows as statuses.
        queued: The ids of the queued messages that it shows, and that have yet to be said.
        has_background: Whether the run has told of a background call.
        is_turned_away: Whether the run's reply is to something that was not taken.
        began: Whether a turn has started or resumed.
        finished: The end of the latest run that it has been shown.
    """

    def __init__(self, request: RunInput) -> None:
        self._request = request
        self.buffer = FrameBuffer({message.id for message in request.messages})
        self.encoder = EventEncoder(self.buffer)
        self.seq = 0
        self.last: Line | None = None
        self.sent: dict[str, Message] = {}
        self.watched: set[str] = set()
        self.queued: set[str] = set()
        self.began = self.has_background = self.is_turned_away = False
        self.finished: ev.TurnFinished[Any] | None = None
        self._marked = request.state.get("turnlog") if isinstance(request.state, dict) else None
        self._output = None
        self._misplaced: set[str] = set()  # shown while queued, so before what was said meanwhile
        self._ids = {"threadId": request.thread_id, "runId": request.run_id}
        self.buffer.out.append(frame("RUN_STARTED", **self._ids, protocolVersion="1.0"))

    def flush(self) -> bytes:
        """The frames since the last flush."""
        chunk = b"".join(self.buffer.out)
        self.buffer.out.clear()
        return chunk

    def show(self, events: Iterable[Event], view: View) -> None:
        """Show events, as far as the view allows."""
        for event in events:
            if isinstance(event, ev.DurableEvent):
                self.seq = max(self.seq, event.seq)
                if logged := view.durable(event):
                    self._note(logged, self.encoder.commit(logged))
                continue
            shown = view.event(event)
            if isinstance(event, ev.SubagentEvent):
                child = self.encoder.child(event.id, event.name)
                if shown is None and isinstance(event.event, ev.Suspended):
                    child.take(event.event)
            if shown:
                self.encoder.take(shown)

    def snapshot(self, log: Thread) -> None:
        """Replace the client's messages with the log's, and those that are still being written."""
        messages = [each for message in log.messages for each in messages_json(message)]
        messages += self.encoder.unlogged()
        messages += [each for message in log.queued for each in messages_json(message)]
        self.queued = {message.id for message in log.queued}
        # A result that the client made has an id of its choosing. Under another it would move.
        given = {m.tool_call_id: m.id for m in self._request.conversation if m.role == "tool"}
        for message in messages:
            if message["role"] == "tool":
                message["id"] = given.get(message["toolCallId"], message["id"])
        # A client keeps its own order and puts what it lacks last, so first cut it back to the gap.
        held = self.buffer.held - self._misplaced
        start = list(takewhile(lambda m: m["id"] in held, messages))
        if any(message["id"] in self.buffer.held for message in messages[len(start) :]):
            self.buffer.out.append(frame("MESSAGES_SNAPSHOT", messages=start))
        self.buffer.out.append(
            frame("MESSAGES_SNAPSHOT", messages=messages, metadata=_OWNS_STATUSES)
        )
        self.buffer.held, self.buffer.stale = {message["id"] for message in messages}, False
        self.last, self._misplaced = log.last, set()

    def show_statuses(self, waits: Waits) -> None:
        """Show the waits that are no interrupts. A snapshot takes them down."""
        self.buffer.out.append(waits.status_frames())

    def mark(self) -> None:
        """Note in the client's state how far it has been shown, which it will send back."""
        if (last := self.last) is None:
            return
        seq = last.seq if last.message.role == "user" else None
        mark = present(seen=last.message.id, seq=seq, turnedAway=self.is_turned_away or None)
        if mark == self._marked:
            return
        self._marked = mark
        if isinstance(self._request.state, dict):
            patch = [{"op": "add", "path": "/turnlog", "value": mark}]
            self.buffer.out.append(frame("STATE_DELTA", delta=patch))
        elif self._request.state is None:
            self.buffer.out.append(frame("STATE_SNAPSHOT", snapshot={"turnlog": mark}))

    def finish(self, result: Result[Any] | None, waits: Waits, usage: Usage | None) -> None:
        """End the run."""
        self.encoder.close([interrupt_id(wait) for wait in waits.interrupts])
        self.show_statuses(waits)
        self.mark()
        cancelled = result is not None and result.reason == "cancelled"
        self.buffer.out.append(
            frame(
                "RUN_FINISHED",
                **self._ids,
                outcome={"type": "cancelled"} if cancelled else waits.outcome(self.buffer.owners),
                result=self._output if result and result.tool else None,
                usage=usage and [_tokens(usage)],
                metadata=result and present(reason=result.reason, stopReason=result.stop_reason),
            )
        )

    def fail(self, refusal: HTTPError) -> None:
        """End the run with an error."""
        self.encoder.close(error=refusal.message)
        if self.began:
            self.mark()
        self.buffer.out.append(error_frame(refusal))

    def _note(self, event: ev.Durable, items: list[Item]) -> None:
        for item in items:
            if is_news(item, event) and (line := line_of(item)):
                self.last = line
                if line.message.role == "user":  # someone else's, or one that a middleware changed
                    sent = self.sent.pop(line.message.id, None)
                    self.buffer.stale |= sent is None or differs(sent, line.message)
        match event:
            case ev.TurnStarted() | ev.TurnResumed():
                self.began = True
            case ev.MessageEvent(message=message) if message.id in self.queued:
                self.queued.remove(message.id)
                self.finished = None  # its reply is yet to come
                self.buffer.stale = True
                self._misplaced.add(message.id)
            case ev.TakeoverEvent():
                self.queued.clear()
            case ev.WithdrawnEvent():
                self.queued.difference_update(event.message_ids)
                self.buffer.stale = True
            case ev.DeferredEvent() | ev.BackgroundWait():
                self.has_background = True
            case ev.ToolResultEvent():
                self.buffer.stale |= event.id in self.watched
                self._output = event.output if event.status == "ok" else self._output
            case ev.TurnFinished():
                self.finished = event
                self.buffer.stale |= bool(self.sent)  # a guard has blocked one of several
                # The reply came before this run did, so it may be one that the result revises.
                self.buffer.stale |= bool(event.result.text) and not self.encoder.projection.reply


def _tokens(usage: Usage) -> Json:
    return {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "cachedInputTokens": usage.cached_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
