"""The chunks that bring one reply, as a client holds it, into line with the transcript."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode

from turnlog import Event, Result
from turnlog import events as ev
from turnlog.server.ai_sdk.parts import asked_again, askings_of, asks, is_handed_over, key_of, prose
from turnlog.server.ai_sdk.transcript import Part, Transcript, UIMessage
from turnlog.server.errors import HTTPError
from turnlog.server.wire import Json, delta_frame, frame, present
from turnlog.session.conversation import Projection

DONE = b"data: [DONE]\n\n"

# Version 6 has no `reset-step`. It fails the response, with an error that quotes the chunk.
_TAKEN_BACK = "Text that was shown has been taken back. Load the chat's messages again."
_MOST_ASKINGS = 3
_FINISH_REASONS = {
    "completed": "stop",
    "terminal_tool": "stop",
    "suspended": "tool-calls",
    "max_steps": "length",
    "limit": "length",
}


@dataclass(slots=True)
class _Draft:
    """A part that the client has some of, and the log none.

    Attributes:
        id: What its chunks call it.
        attempt: Who is writing it. With none it was retracted, and is left for a retry to take up.
        ahead: The end of what the client has, which that retry has yet to say again.
    """

    id: str
    attempt: str | None
    part: Part
    template: bytes
    pieces: list[str] = field(default_factory=list)
    ahead: str = ""

    @property
    def shown(self) -> str:
        return "".join(self.pieces)

    @property
    def said(self) -> str:
        """What its present attempt has written."""
        return self.shown.removesuffix(self.ahead)


class ChunkEncoder:
    """Writes one response. It only ever sends the difference from what the client has.

    Args:
        projection: Has had the events that the transcript's items came from.
        is_pages: Whether a tool of this name is one that a page may be handed.
    """

    def __init__(
        self, transcript: Transcript, projection: Projection, is_pages: Callable[[str], bool]
    ) -> None:
        self.transcript, self._projection, self._is_pages = transcript, projection, is_pages
        self._early: dict[str, Part] = {}  # a page's calls that do not wait yet
        self._held: dict[str, Part] = {}  # a part that asks the page something, and all after it
        self._out: list[bytes] = []
        self._shown: dict[str, Part] = {}
        self._drafts: dict[str, _Draft] = {}
        self._step: int | None = None
        self._reply_id: str | None = None
        self._started = self._is_false = False

    def flush(self) -> bytes:
        """The chunks since the last flush."""
        chunk = b"".join(self._out)
        self._out.clear()
        return chunk

    def adopt(self, held: list[Json]) -> None:
        """Go on with a reply that the client has sent back, which has these parts."""
        self._start(None)
        homes, unlogged = self.transcript.homes, []
        for json in held:
            key = key_of(json)
            if key and key in homes:
                self._step = homes[key].parts[key].step
                self._shown[key] = Part(key, self._step, json)
            elif key and json.get("text") != "":  # it was streaming when the connection was lost
                unlogged.append(key)
            elif json.get("type") == "step-start":
                self._step, unlogged = None, []
        if unlogged:
            self._reset(unlogged)

    def empty(self, message_id: str) -> None:
        """Clear an earlier reply. A client puts what it has of this one, nothing, in its place."""
        if not self._started:
            self._send("start", messageId=message_id)

    def show(self, message: UIMessage) -> None:
        """Send what the client lacks of a message. With nothing to send, it gets no empty one."""
        for part in message.parts.values():
            self._reply_id = self._reply_id or message.id
            self._offer(part)

    @property
    def is_holding(self) -> bool:
        """Whether parts wait for `release`."""
        return bool(self._held)

    @property
    def handing(self) -> list[str]:
        """The ids of the waits that are held, if the client would run a tool for any of them."""
        held = [part.json for part in self._held.values() if asks(part.json)]
        waits = [json["id"] for json in held if json["type"] == "data-wait"]
        return waits if any(map(is_handed_over, held)) else []

    def release(self, *, may_ask: bool) -> None:
        """Send the parts that were held. Those that ask something may be left to a later stream."""
        held, self._held = self._held, {}
        for part in held.values():
            if may_ask or not asks(part.json):
                self._put(part)
            else:
                self._shown.pop(part.key, None)  # so that no `refresh` sends it

    def refresh(self, but: Collection[str] = ()) -> None:
        """Send what has changed in the parts that the client has."""
        for key in [key for key in self._shown if key not in but]:
            home = self.transcript.homes.get(key)
            if home and home.parts[key] is not self._shown.get(key):
                self._put(home.parts[key])

    def refuse(self, *, for_good: bool) -> None:
        """Open again what the client has marked as answered, since its answers were not taken.

        Handing a call over makes a client run it. So only a question is handed over again, and
        only a few times, as a program may be answering it. A tool's result stays with the client,
        to come with its next request, unless it is the result that is refused, and `for_good`.
        """
        given = [part for part in self._shown.values() if self._is_unlogged_output(part)]
        questions = [part for part in given if askings_of(part.json)]
        for part in questions or (given if for_good else ()):
            if 0 < askings_of(part.json) < _MOST_ASKINGS:
                self._put(self._logged(part, **asked_again(part.json)))
            else:
                self._put(self._logged(part, providerExecuted=True))
        self.refresh(but={part.key for part in given})

    def _is_unlogged_output(self, part: Part) -> bool:
        is_output = str(part.json.get("state")).startswith("output-")
        return is_output and self._logged(part).json.get("state") == "input-available"

    def _logged(self, part: Part, **changes: Any) -> Part:
        logged = self.transcript.homes[part.key].parts[part.key]
        return logged._replace(json=logged.json | changes)

    def take(self, event: Event) -> None:
        """Say what an event that is not in the log says. Of a sub-agent, only the call is shown."""
        if self._held and type(event) is not ev.ToolProgress:
            self.release(may_ask=True)  # the model goes on, so the turn's waits are over
        match event:
            case ev.TextDelta():
                self._say("text", event.attempt, event.text)
            case ev.ThinkingDelta():
                self._say("reasoning", event.attempt, event.text)
            case ev.ArgsDelta():
                self._argue(event)
            case ev.Retracted():
                self._abandon({event.attempt})
            case ev.ToolProgress(id=id, message=report, done=done, total=total):
                data = present(toolCallId=id, message=report, done=done, total=total)
                self._send("data-progress", data=data, transient=True)

    def reply(self, text: str) -> None:
        """Say something in place of a turn."""
        self._start(None)
        self._put(Part("text:", 0, prose("text", "", text)))

    def finish(self, result: Result[Any] | None) -> bytes:
        """End the response. `result` is how the reply's run ended, if it had one."""
        self._put_early_calls()
        self._reset(list(self._drafts))
        if self._is_false:
            return self.fail(HTTPError(409, "taken_back", _TAKEN_BACK))
        is_seen = self._started  # metadata alone would leave the client an empty message
        self._start(None)
        if self._step is not None:
            self._send("finish-step")
        if result and result.reason == "cancelled":
            self._send("abort")
        ending = None
        if is_seen and result and result.reason != "suspended":
            ending = {"turn": result.turn, "reason": result.reason}
        reason = _FINISH_REASONS.get(result.reason, "other") if result else "other"
        self._send("finish", finishReason=reason, messageMetadata=ending)
        return self.flush() + DONE

    def fail(self, error: HTTPError) -> bytes:
        """End the response with an error."""
        self.release(may_ask=False)
        self._put_early_calls()
        self._reset(list(self._drafts))
        self._send("error", errorText=error.message, code=error.code)
        return self.flush() + DONE

    # From the log

    def commit(self, event: ev.Durable) -> None:
        """Say what a durable event does to the reply."""
        transcript = self.transcript
        if self._drafts and type(event) is ev.MessageEvent and event.usage is not None:
            own = {event.message.id, *(call.id for call in event.message.calls)}
            self._abandon({draft.attempt for draft in self._drafts.values()} - own)
        changed = [part for item in self._projection.apply(event) for part in transcript.add(item)]
        for part in sorted(changed, key=lambda part: part.step):
            home = transcript.homes.get(part.key)
            if part.key not in self._shown and not (home and home.id == transcript.reply_id):
                continue  # it is in an earlier reply, which no stream can reach
            self._early.pop(part.key, None)
            if type(event) is ev.ToolCallEvent and self._is_early(event, part):
                self._early[part.key] = part
            elif type(event) is ev.BackgroundWait and not self._held:
                self._put(part)  # no later stream would ask it
            else:
                self._offer(part)

    def _offer(self, part: Part) -> None:
        old = self._shown.get(part.key)
        if self._held or (asks(part.json) and not (old and asks(old.json))):
            self._held[part.key] = part
        else:
            self._put(part)

    def _is_early(self, call: ev.ToolCallEvent, part: Part) -> bool:
        """A page's call is shown with its wait, which may come in a later reply.

        The page would put its result in the first copy of the call, and then not send it.
        """
        is_call = part.key == f"tool:{call.id}"
        return is_call and part.key not in self._drafts and self._is_pages(call.name)

    def _put_early_calls(self) -> None:
        early, self._early = self._early, {}
        for part in early.values():
            self._put(part)

    def _put(self, part: Part) -> None:
        if self._drafts and "text" not in part.json:
            self._drop_abandoned()
        old = self._shown.get(part.key)
        if "toolCallId" in part.json:
            self._put_tool(part, old.json if old else {})
        elif "text" in part.json:
            self._put_prose(part, old)
        elif old is None or old.json.get("data") != part.json.get("data"):
            if old is None:
                self._enter(part.step)
            self._send(**part.json)
        self._shown[part.key] = part

    def _put_prose(self, part: Part, old: Part | None) -> None:
        text = part.json["text"]
        if old and (old.json.get("text"), old.json.get("state")) == (text, "done"):
            return
        draft = None if old else self._take_up("", part)
        if old or (draft and not text.startswith(draft.shown)):
            self._reset([part.key])
        if text and not self._is_false:
            draft = self._drafts.get(part.key) or self._open("", part)
            if rest := text[sum(map(len, draft.pieces)) :]:
                self._out.append(draft.template % encode(rest))
            self._close(draft)

    def _put_tool(self, part: Part, old: Json) -> None:
        new = part.json
        id, state, ours = new["toolCallId"], new["state"], new["providerExecuted"]
        if not old:
            self._enter(part.step)
            self._drafts.pop(part.key, None)
        is_moved = (old.get("state"), old.get("providerExecuted")) != (state, ours)
        restates = old.get("input") != new["input"] or (is_moved and state == "input-available")
        restates &= part.step == self._step  # or else the client would add a second part
        if restates:
            name, args = new["type"].removeprefix("tool-"), new["input"]
            fields = {"toolCallId": id, "toolName": name, "input": args, "providerExecuted": ours}
            tag = new.get("callProviderMetadata")
            self._send("tool-input-available", **fields, providerMetadata=tag)
        is_asked = state == "approval-requested" and (restates or is_moved)
        if is_asked or (state == "output-denied" and not old):
            id_asked, reason = new["approval"]["id"], new["approval"].get("requestReason")
            self._send("tool-approval-request", toolCallId=id, approvalId=id_asked, reason=reason)
        outcome = {name: new[name] for name in ("output", "errorText") if name in new}
        is_other = any(old.get(name) != value for name, value in outcome.items())
        if (restates or is_moved or is_other) and state.startswith("output-"):
            chunk = {"type": f"tool-{state}", "toolCallId": id, "providerExecuted": True}
            self._out.append(b"data: %b\n\n" % encode(chunk | outcome))  # an output may be null

    # Ahead of the log

    def _say(self, type: str, attempt: str, text: str) -> None:
        key = f"{type}:{attempt}"
        draft = self._drafts.get(key)
        if draft is None or draft.attempt is None:
            is_answer = f"tool:{attempt}" in self.transcript.homes  # of a call that is logged
            part = Part(key, self.transcript.step + (not is_answer), prose(type, attempt, ""))
            draft = self._take_up(attempt, part) or self._open(attempt, part)
        if ahead := draft.ahead:
            if ahead.startswith(text[: len(ahead)]):
                text, draft.ahead = text[len(ahead) :], ahead[len(text) :]
            else:
                self._reset([key])
                text, draft = draft.said + text, self._open(attempt, draft.part)
        self._write(draft, text)

    def _argue(self, event: ev.ArgsDelta) -> None:
        key = f"tool:{event.id}"
        draft = self._drafts.get(key)
        if draft is None:
            call = {"toolCallId": event.id, "toolName": event.name, "providerExecuted": True}
            draft = self._open(event.attempt, Part(key, self.transcript.step + 1, call))
        self._write(draft, event.text)

    def _write(self, draft: _Draft, text: str) -> None:
        if text:
            draft.pieces.append(text)
            self._out.append(draft.template % encode(text))

    def _open(self, attempt: str, part: Part) -> _Draft:
        self._drop_abandoned()
        self._enter(part.step)
        json = part.json
        if id := json.get("toolCallId"):
            self._send("tool-input-start", **json)
            template = delta_frame("tool-input-delta", "inputTextDelta", toolCallId=id)
        else:
            self._send(
                f"{json['type']}-start", id=part.key, providerMetadata=json["providerMetadata"]
            )
            template = delta_frame(f"{json['type']}-delta", id=part.key)
        self._drafts[part.key] = _Draft(part.key, attempt, part, template)
        return self._drafts[part.key]

    def _close(self, draft: _Draft) -> None:
        json = self._drafts.pop(draft.part.key).part.json
        tag = None if draft.id == draft.part.key else json["providerMetadata"]
        self._send(f"{json['type']}-end", id=draft.id, providerMetadata=tag)

    # Taking back, which is put off for as long as a retry may say the same

    def _abandon(self, attempts: Collection[str | None]) -> None:
        for draft in self._drafts.values():
            if draft.attempt in attempts:
                draft.attempt = None

    def _take_up(self, attempt: str, part: Part) -> _Draft | None:
        """The draft of this text or reasoning: its own, or else one that was abandoned."""
        alike = (
            draft
            for draft in self._drafts.values()
            if draft.attempt is None
            and (draft.part.step, draft.part.json.get("type")) == (part.step, part.json["type"])
        )
        draft = self._drafts.get(part.key) or next(alike, None)
        if draft and draft.attempt is None:
            self._drafts[part.key] = self._drafts.pop(draft.part.key)
            draft.attempt, draft.part, draft.ahead = attempt, part, draft.shown
        return draft

    def _drop_abandoned(self) -> None:
        self._reset([key for key, draft in self._drafts.items() if draft.attempt is None])

    def _reset(self, keys: Collection[str]) -> None:
        """Take parts back. A client can only empty its last step, so the rest of it is resent."""
        if all(key in self._drafts and not self._drafts[key].pieces for key in keys):
            for key in keys:  # they show nothing
                self._close(self._drafts[key])
            return
        if any(self._shown[key].step != self._step for key in keys if key in self._shown):
            self._is_false = True
            return
        self._send("reset-step", reason=_TAKEN_BACK)
        logged = [part for part in self._shown.values() if part.step == self._step]
        drafts, self._drafts = self._drafts, {}
        for part in logged:
            del self._shown[part.key]
        for part in self._as_logged(part.key for part in logged if part.key not in keys):
            self._put(part)
        for key, draft in drafts.items():
            if key not in keys and draft.attempt is not None:
                self._write(self._open(draft.attempt, draft.part), draft.said)

    def _as_logged(self, keys: Iterable[str]) -> list[Part]:
        homes = self.transcript.homes
        return [homes[key].parts[key] for key in keys if key in homes]

    def _enter(self, step: int) -> None:
        """Make room for a new part."""
        self._start(self._reply_id or self.transcript.reply_id)
        if self._early and any(part.step < step for part in self._early.values()):
            self._put_early_calls()
        if self._step is None or step > self._step:
            self._reset(list(self._drafts))
            if self._step is not None:
                self._send("finish-step")
            self._send("start-step")
            self._step = step

    def _start(self, message_id: str | None) -> None:
        if not self._started:
            self._started = True
            self._send("start", messageId=message_id)

    def _send(self, type: str, **fields: Any) -> None:
        self._out.append(frame(type, **fields))
