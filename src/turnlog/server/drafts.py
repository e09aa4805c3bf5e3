"""The text that this process's turns have streamed and not yet committed, for their followers."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from turnlog import Event, Key
from turnlog import events as ev

Kind = Literal["text_delta", "thinking_delta"]


@dataclass(eq=False)
class Draft:
    """The text, or the reasoning, of one attempt so far.

    Attributes:
        after: The `seq` of the durable event that it follows.
    """

    kind: Kind
    attempt: str
    after: int
    pieces: list[str] = field(default_factory=list)
    retracted: bool = False

    def delta(self, text: str) -> ev.TextDelta | ev.ThinkingDelta:
        """The event that adds text to it."""
        return (ev.TextDelta if self.kind == "text_delta" else ev.ThinkingDelta)(self.attempt, text)


class RunDrafts:
    """The open drafts of one run. There is one copy of each, however many follow it."""

    def __init__(self) -> None:
        self.open: dict[tuple[Kind, str], Draft] = {}
        self._after = 0

    def note(self, events: Iterable[Event]) -> None:
        """Take in the run's next events."""
        for event in events:
            if type(event) is ev.TextDelta or type(event) is ev.ThinkingDelta:
                name = event.type, event.attempt
                if name not in self.open:
                    self.open[name] = Draft(*name, self._after)
                self.open[name].pieces.append(event.text)
                continue
            if isinstance(event, ev.DurableEvent):
                self._after = event.seq
            if self.open and (attempt := ended_by(event)):
                for name in [name for name in self.open if name[1] == attempt]:
                    self.open.pop(name).retracted = type(event) is ev.Retracted


class Drafts:
    """The drafts of this process's runs, and who follows them.

    Attributes:
        runs: For each session in which this process has a run that has begun, its drafts.
    """

    def __init__(self) -> None:
        self.runs: dict[Key, RunDrafts] = {}
        self._wakeups: dict[Key, set[asyncio.Event]] = {}

    def note(self, key: Key, run: RunDrafts, events: Iterable[Event]) -> None:
        """Take in a run's next events."""
        self.runs[key] = run
        run.note(events)
        for wakeup in self._wakeups.get(key, ()):
            wakeup.set()

    def end(self, key: Key, run: RunDrafts) -> None:
        """Forget a run. The session's next one may have begun already."""
        if self.runs.get(key) is run:
            del self.runs[key]

    @contextmanager
    def watching(self, key: Key, wakeup: asyncio.Event) -> Iterator[None]:
        """Within the block, set `wakeup` whenever the session's drafts may have changed."""
        wakeups = self._wakeups.setdefault(key, set())
        wakeups.add(wakeup)
        try:
            yield
        finally:
            wakeups.remove(wakeup)
            if not wakeups:
                del self._wakeups[key]


def ended_by(event: Event) -> str | None:
    """The attempt whose draft this event replaces or takes back."""
    match event:
        case ev.MessageEvent():
            return event.message.id
        case ev.ToolResultEvent():
            return event.id
        case ev.Retracted():
            return event.attempt
    return None
