"""Events as a person reads them, from a running turn or from the log."""

from collections.abc import Iterable
from typing import Any

from turnlog import Answer, Approve, Deny, Media, Message, Pending, Provide, Result
from turnlog import events as ev
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, one_line

BRIEF = 300  # characters of a call's arguments or output

_ANSWERED = {Approve: "approved", Deny: "denied", Provide: "answered"}
_AWAITED = {"approval": "approval", "external": "an external result"}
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
        self._text = ""  # the agent's latest words
        self._streamed: set[str] = set()
        self._drafted: set[str] = set()
        self._held: dict[str, ev.ToolCallEvent] = {}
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
            case ev.MessageEvent():
                self._message(event.message)
            case ev.ToolCallEvent(terminal=True):  # its argument may be the reply itself
                self._held[event.id] = event
            case ev.ToolCallEvent():
                self._call(event)
            case ev.ToolProgress():
                self._progress(event)
            case ev.ToolResultEvent():
                self._result(event)
            case ev.SubagentEvent():
                self._child(event).show(event.event)
            case ev.Suspended() if not self._margin:
                self.waits(event.pending)
            case ev.AnswerEvent(answer=answer) if self._said and not self._margin:
                self._answer(answer)
            case ev.TurnResumed() if event.cause in _RESUMED:
                self._note(f"the turn goes on after {_RESUMED[event.cause]}")
            case ev.CompactionEvent():
                self._note("older messages are now a summary, for the model")
            case ev.RewindEvent():
                self._note(f"rewound to before turn {event.turn}")
            case ev.TurnFinished():
                self._finish(event.result)

    def waits(self, pending: Iterable[Pending]) -> None:
        """Print calls that wait."""
        for wait in pending:
            reason = f": {wait.reason}" if wait.reason else ""
            self._line(one_line(f"? {waiting_call(wait)}"), "bold yellow")
            self._line("  " + one_line(f"{wait.id} waits for {_AWAITED[wait.kind]}{reason}"), "dim")

    def retract_all(self) -> None:
        """Take back whatever has been shown and not committed."""
        for attempt in list(self._drafted):
            self._retract(attempt)

    def _draft(self, delta: ev.Delta, style: str) -> None:
        self._drafted.add(delta.attempt)
        self._screen.draft(delta.attempt, delta.text, style)

    def _retract(self, attempt: str) -> None:
        self._drafted.discard(attempt)
        self._streamed.discard(attempt)
        if not self._screen.erase(attempt):
            self._line("! the unfinished text above is taken back", "yellow")

    def _message(self, message: Message) -> None:
        self._drafted.discard(message.id)
        media = [f"[{m.name or m.mime_type}]" for m in message.content if isinstance(m, Media)]
        text = "" if message.id in self._streamed else message.text
        text = " ".join(filter(None, [text, *media]))
        if message.role == "assistant" and not message.by:
            self._say(message.text, text)
        elif self._said and not (self._margin and message.role == "user"):  # that is its task
            self._line(f"{message.by or message.role}> {text}", "bold")

    def _say(self, text: str, unshown: str) -> None:
        self._text = text
        if unshown:
            self._line(unshown)

    def _call(self, call: ev.ToolCallEvent) -> None:
        self._line(f"→ {self._brief(signature(call.name, call.args))}", "cyan")

    def _progress(self, event: ev.ToolProgress) -> None:
        count = "/".join(f"{n:g}" for n in (event.done, event.total) if n is not None)
        self._note(self._brief(f"{event.name}: {event.message or ''} {count}"))

    def _result(self, event: ev.ToolResultEvent) -> None:
        self._drafted.discard(event.id)
        call = self._held.pop(event.id, None)
        if call and (event.answer is None or event.answer not in (call.args or {}).values()):
            self._call(call)
        if event.answer is not None:
            self._say(event.answer, "" if event.id in self._streamed else event.answer)
            return
        output = event.output if isinstance(event.output, str) else json_text(event.output)
        parts = [
            "" if event.output is None else output,
            "(output withheld)" if event.withheld else "",
            *(f"[{media.name or media.mime_type}]" for media in event.media),
            event.reason,
        ]
        detail = " ".join(filter(None, parts))
        text = f"{event.name} {event.status}" + (f": {detail}" if detail else "")
        self._line(f"← {self._brief(text)}", "green" if event.status == "ok" else "red")

    def _answer(self, answer: Answer) -> None:
        text = f"{answer.id} {_ANSWERED[type(answer)]}" + (
            f" by {answer.by!r}" if answer.by else ""
        )
        if isinstance(answer, Approve) and answer.args is not None:
            text += f", with the arguments {json_text(answer.args)}"
        self._note(text)

    def _child(self, event: ev.SubagentEvent) -> "Printer":
        if call := self._held.pop(event.id, None):
            self._call(call)
        if event.id not in self._children:
            margin = f"{self._margin} │ {event.name} │".replace("│ │", "│")
            self._children[event.id] = Printer(self._screen, full=self._full, margin=margin)
        return self._children[event.id]

    def _finish(self, result: Result[Any]) -> None:
        self._screen.keep()
        if result.text and result.text != self._text:  # a guard's words, or a repeated answer's
            self._say(result.text, result.text)
        self._text = ""
        if result.reason == "terminal_tool":
            self._note(f"ended by {result.tool}")
        elif result.reason not in ("completed", "suspended"):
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
