"""Shows a session to a person: the turns that they run, and what comes between and after those."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import click

from turnlog import Agent, Result, TurnlogError, UnknownSession
from turnlog import events as ev
from turnlog.agent import Input
from turnlog.cli.printer import Printer
from turnlog.cli.screen import Screen
from turnlog.cli.text import one_line

LOOK_SECONDS = 0.25


class Watcher:
    """Prints each event of a session once, from now on.

    Attributes:
        late_waits: The ids of the background waits that began between its own turns.
    """

    def __init__(self, agent: Agent[Any, Any], screen: Screen, session: str, user: str) -> None:
        self._agent, self._screen = agent, screen
        self._where = {"session": session, "user": user}
        self._printer, self._seen = Printer(screen, said=False), 0
        self.late_waits: set[str] = set()
        with suppress(UnknownSession):
            self._seen = agent.sync.head(**self._where)

    def run(self, *inputs: Input) -> Result[Any]:
        """Run a turn and print it. Ctrl-C cancels it, and is raised again once its end is shown."""
        printer = Printer(self._screen, said=False)
        try:
            with self._agent.sync.stream(*inputs, **self._where) as stream:
                for event in stream:
                    if isinstance(event, ev.DurableEvent):
                        if self._printer is not printer:  # another turn may have come first
                            self._show([each for each in self._unseen() if each.seq < event.seq])
                        self._printer, self._seen = printer, max(self._seen, event.seq)
                    printer.show(event)
                result: Result[Any] = stream.result()
                return result
        except KeyboardInterrupt:  # a closed stream gives no more events, so take them from the log
            self._screen.erase_echo()
            printer.retract_all()
            self.catch_up()
            raise
        finally:
            self._screen.keep()

    def catch_up(self, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Print what has happened meanwhile, if anything has, within `around`."""
        if events := self._unseen():
            with around():
                self._show(events)

    def finish(self) -> None:
        """Wait for this process's background calls and for the replies to them, and print those."""
        with suppress(UnknownSession):
            turn = self._agent.sync.latest_turn(**self._where)
            waiting = {wait.call_id for wait in turn.background_pending}
            if names := [name for id, name in turn.background.items() if id not in waiting]:
                hint = f"Waiting for {', '.join(names)} in the background. Ctrl-C leaves."
                click.secho(one_line(hint), dim=True, err=True)
        try:
            self._agent.sync.aclose()
        except KeyboardInterrupt:  # they are left as a crash leaves them, for `recover`
            self._agent.sync.aclose(timeout=0)
            raise
        self.catch_up()

    @contextmanager
    def meanwhile(self, around: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """While the block waits for a person, fire the session's timers and print what happens."""
        done = threading.Event()

        def attend() -> None:
            while not done.wait(LOOK_SECONDS):
                with suppress(TurnlogError):  # it is new or busy, or the next turn will say why
                    turn = self._agent.sync.latest_turn(**self._where)
                    if turn.owes_turn or (turn.deadline and turn.deadline <= time.time()):
                        self._agent.sync.recover(**self._where)
                with suppress(TurnlogError):
                    self.catch_up(around)

        thread = threading.Thread(target=attend, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _unseen(self) -> list[ev.Durable]:
        with suppress(UnknownSession):
            return list(self._agent.sync.events(**self._where, after=self._seen))
        return []

    def _show(self, events: list[ev.Durable]) -> None:
        for event in events:
            self._seen = event.seq
            self._printer.show(event)
            if isinstance(event, ev.BackgroundWait):
                self.late_waits |= {wait.id for wait in event.pending}
