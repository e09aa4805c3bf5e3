"""The conversation as a person reads them, from a running turn or from the log."""

from collections.abc import Iterable
from typing import Any, assert_never

from turnlog import Answer, Approve, Deny, Media, Pending, Provide, Result, Source, ToolResult
from turnlog import events as ev
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, one_line, when
from turnlog.session import conversation as c

BRIEF = 300  # characters of a call's arguments or output

_ANSWERED = {Approve: "approved", Deny: "denied", Provide: "answered"}
_AWAITED = {"approval": "approval", "external": "an external result", "input": "an answer"}
_RESUMED = {"crash": "its process died", "retry": "it failed", "deadline": "a deadline passed"}


def signature(name: str, args: dict[str, Any] | None) -> str:
    """A call as it would be written in Python."""
    if args is None:
        return f"{name}(arguments that are not valid JSON)"
    shown = (f"{k if k.isidentifier() else json_text(k)}={json_text(v)}" for k, v in args.items())
    return f"{name}({', '.join(shown)})"


def waiting_call(wait: Pending) -> str:
    """A waiting call in full, since nobody should approve what they cannot see."""
    return " › ".join([*wait.path, signature(wait.name, wait.args)])


def _citation(source: Source) -> str:
    label = source.title or ("" if source.url else one_line(source.text, BRIEF))
    return " ".join(
        filter(None, [f"[^{source.id}]" if source.id else "source:", label, source.url])
    )


class Printer:
    """Prints events. Where text cannot be erased, it prints only what has been committed.

    Args:
        full: Whether to print arguments and outputs whole.
        said: Whether to print the user's messages, which a chat already has on the screen.
    """

    def __init__(
        self, screen: Screen, *, full: bool = False, said: bool = True, margin: str = ""
    ) -> None:
        self._screen, self._full, self._said, self._margin = screen, full, said, margin
        self._live = screen.live and not margin  # sub-agents run at once, and would mix their words
        self._projection = c.Projection()
        self._last: str | None = None  # the id of the agent's latest words
        self._streamed: set[str] = set()
        self._drafted: set[str] = set()
        self._held: dict[str, c.CallItem] = {}
        self._children: dict[str, Printer] = {}

    def show(self, event: ev.Event) -> None:
        """Print one event."""
        match event:
            case ev.TextDelta() if self._live:
                self._streamed.add(event.attempt)
                self._draft(event, "")
            case ev.ThinkingDelta() if self._live:
                self._draft(event, "dim italic")
            case ev.Retracted() if event.attempt in self._drafted:
                self._retract(event.attempt)
            case ev.ToolProgress():
                self._progress(event)
            case ev.SubagentEvent():
                self._child(event).show(event.event)
            case ev.DurableEvent():
                self._commit(event)

    def waits(self, pending: Iterable[Pending]) -> None:
        """Print calls that wait."""
        for wait in pending:
            awaited = _AWAITED[wait.kind] + (f" by the role {wait.role!r}" if wait.role else "")
            awaited += " in the background" if wait.background else ""
            reason = f": {wait.reason}" if wait.reason else ""
            self._line(one_line(f"? {waiting_call(wait)}"), "bold yellow")
            self._line("  " + one_line(f"{wait.id} waits for {awaited}{reason}"), "dim")

    def retract_all(self) -> None:
        """Take back whatever has been shown and not committed."""
        for attempt in list(self._drafted):
            self._retract(attempt)

    def _commit(self, event: ev.Durable) -> None:
        items = self._projection.apply(event)
        if isinstance(event, ev.RewindEvent):
            self._note(f"rewound to before turn {event.turn}")
        elif isinstance(event, ev.RedactionEvent):
            self._note(f"redacted {event.message_id}")
        elif isinstance(event, ev.WithdrawnEvent):
            self._note(f"withdrawn before the model had replied: {', '.join(event.message_ids)}")
        elif isinstance(event, ev.TurnFinished):
            self._screen.keep()
            if event.result.text and not self._projection.reply:  # a repeat's, or a guard's
                self._line(event.result.text)
        elif isinstance(event, ev.QueuedEvent):
            self._note(f"a {event.message.role} message is queued behind the running turn")
        for item in items:
            if c.is_news(item, event):
                self._item(item)

    def _item(self, item: c.Item) -> None:
        match item:
            case c.MessageItem():
                self._message(item)
            case c.CallItem(result=result):
                if result:
                    self._result(result)
                elif item.background:
                    self._note(f"{item.name} goes on in the background, as {item.call_id}")
                elif item.terminal:  # its argument may be the reply itself
                    self._held[item.call_id] = item
                else:
                    self._call(item)
            case c.WaitItem():
                if item.status == "open" and not self._margin:
                    self.waits([item.wait])
                elif item.answer and self._said and not self._margin:
                    self._answer(item.answer)
            case c.StartItem():
                if item.cause in _RESUMED:
                    self._note(f"the turn goes on after {_RESUMED[item.cause]}")
            case c.SummaryItem():
                self._note("older messages are now a summary, for the model")
            case c.TakeoverItem(operator=by):
                self._note("handed back to the agent" if by is None else f"taken over by {by!r}")
            case c.RatingItem():
                who = "the user" if item.by is None else repr(item.by)
                opinion = ", ".join(filter(None, (item.rating, item.comment))) or "withdrawn"
                self._note(f"feedback from {who} on {item.message_id}: {opinion}")
            case c.HandoffItem():
                self._note(f"handed off to {item.agent!r}")
            case c.TimerItem(due=due):
                status = item.status if due is None else f"set for {when(due)}: {item.text}"
                self._note(self._brief(f"timer {item.key!r} {status}"))
            case c.ReminderItem(wait=wait):
                self._note(f"reminder: {wait.name} ({wait.id}) still waits")
            case c.ResolutionItem():
                self._resolution(item)
            case c.EndItem():
                self._finish(item.result)
            case _:
                assert_never(item)

    def _draft(self, delta: ev.Delta, style: str) -> None:
        self._drafted.add(delta.attempt)
        self._screen.draft(delta.attempt, delta.text, style)

    def _retract(self, attempt: str) -> None:
        self._drafted.discard(attempt)
        self._streamed.discard(attempt)
        if not self._screen.erase(attempt):
            self._line("! the unfinished text above is taken back", "yellow")

    def _message(self, item: c.MessageItem) -> None:
        message = item.message
        if item.revised and message.id == self._last:
            self._line("! the reply above is taken back", "yellow")
        self._drafted.discard(message.id)
        media = [f"[{m.name or m.mime_type}]" for m in message.content if isinstance(m, Media)]
        text = "" if message.id in self._streamed and not item.revised else message.text
        text = " ".join(filter(None, [text, *media]))
        is_task = self._margin and message.role == "user"
        if message.role == "assistant" and not message.by:
            self._last = message.id
            if text:
                self._line(text)
            for source in message.sources if message.text else ():
                self._note(_citation(source))
            if message.interrupted:
                self._line("! the reply was interrupted", "yellow")
        elif message.role == "assistant" or (self._said and not is_task):
            self._line(f"{message.by or message.role}> {text}", "bold")

    def _call(self, call: c.CallItem) -> None:
        self._line(f"→ {self._brief(signature(call.name, call.args))}", "cyan")

    def _progress(self, event: ev.ToolProgress) -> None:
        count = "/".join(f"{n:g}" for n in (event.done, event.total) if n is not None)
        self._note(self._brief(f"{event.name}: {event.message or ''} {count}"))

    def _result(self, result: ToolResult) -> None:
        self._drafted.discard(result.id)
        call = self._held.pop(result.id, None)
        if call and (result.answer is None or result.answer not in (call.args or {}).values()):
            self._call(call)
        if result.answer is not None:
            return
        output = result.output if isinstance(result.output, str) else json_text(result.output)
        parts = [
            "" if result.output is None else output,
            "(output withheld)" if result.withheld else "",
            "(it had begun, and what it did stands)" if result.partial else "",
            "(it was handed out, and may have run)" if result.may_have_run else "",
            *(f"[{media.name or media.mime_type}]" for media in result.media),
            result.reason,
        ]
        detail = " ".join(filter(None, parts))
        text = f"{result.name} {result.status}" + (f": {detail}" if detail else "")
        self._line(f"← {self._brief(text)}", "green" if result.status == "ok" else "red")

    def _answer(self, answer: Answer) -> None:
        text = f"{answer.id} {_ANSWERED[type(answer)]}" + (
            f" by {answer.by!r}" if answer.by else ""
        )
        if isinstance(answer, Approve) and answer.args is not None:
            text += f", with the arguments {json_text(answer.args)}"
        self._note(text)

    def _resolution(self, item: c.ResolutionItem) -> None:
        found = "failed" if item.failed else "happened" if item.happened else "did not happen"
        found += f", says {item.by!r}" if item.by else ""
        found += "" if item.output is None else f": {json_text(item.output)}"
        self._note(self._brief(f"{item.name} ({item.call_id}) {found}"))

    def _child(self, event: ev.SubagentEvent) -> "Printer":
        if call := self._held.pop(event.id, None):
            self._call(call)
        if event.id not in self._children:
            margin = f"{self._margin} │ {event.name} │".replace("│ │", "│")
            self._children[event.id] = Printer(self._screen, full=self._full, margin=margin)
        return self._children[event.id]

    def _finish(self, result: Result[Any]) -> None:
        if result.reason == "terminal_tool":
            self._note(f"ended by {result.tool}")
        elif result.reason == "taken_over":
            self._note("an operator has this session, and will read the message")
        elif result.reason not in ("completed", "accepted"):
            # In a running turn a failure is raised next, and that says why.
            detail = result.stop_reason if self._said or result.reason != "failed" else None
            text = f"! the turn ended: {result.reason}" + (f" ({detail})" if detail else "")
            self._line(one_line(text), "yellow")

    def _brief(self, text: str) -> str:
        return text.replace("\n", "\n  ") if self._full else one_line(text, BRIEF)

    def _note(self, text: str) -> None:
        self._line(one_line(f"· {text}"), "dim")

    def _line(self, text: str, style: str = "") -> None:
        self._screen.line(text, style, self._margin)
