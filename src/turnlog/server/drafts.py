"""The text that this process's turns have streamed and not yet committed, for their followers."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from turnlog import Event, Key
from turnlog import events as ev

Kind = type[ev.TextDelta] | type[ev.ThinkingDelta]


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


class Drafts:
    """One copy of each draft, however many follow it: a follower keeps only its place."""

    def __init__(self) -> None:
        self._open: dict[Key, dict[tuple[Kind, str], Draft]] = {}
        self._wakeups: dict[Key, set[asyncio.Event]] = {}

    def of(self, key: Key) -> Iterable[Draft]:
        """The session's open drafts."""
        return self._open.get(key, {}).values()

    def note(self, key: Key, events: Iterable[Event], after: int) -> int:
        """Take in a run's next events. Returns the `after` to give with the ones that follow."""
        drafts = self._open.setdefault(key, {})
        for event in events:
            if type(event) is ev.TextDelta or type(event) is ev.ThinkingDelta:
                name = type(event), event.attempt
                if name not in drafts:
                    drafts[name] = Draft(*name, after)
                drafts[name].pieces.append(event.text)
                continue
            if isinstance(event, ev.DurableEvent):
                after = event.seq
            if attempt := ended_by(event):
                for name in [name for name in drafts if name[1] == attempt]:
                    drafts.pop(name).retracted = type(event) is ev.Retracted
        if not drafts:
            del self._open[key]
        for wakeup in self._wakeups.get(key, ()):
            wakeup.set()
        return after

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
