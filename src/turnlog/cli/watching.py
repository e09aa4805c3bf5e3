"""Runs a turn where a person can see it."""

from typing import Any

from turnlog import Agent, Result
from turnlog import events as ev
from turnlog.agent import Input
from turnlog.cli.printer import Printer
from turnlog.cli.screen import Screen


def watch(
    agent: Agent[Any, Any], screen: Screen, *inputs: Input, session: str, user: str
) -> Result[Any]:
    """Run a turn and print it. Ctrl-C cancels it, and is raised again once its end is shown."""
    printer, seen = Printer(screen, said=False), None
    try:
        with agent.sync.stream(*inputs, session=session, user=user) as stream:
            for event in stream:
                if isinstance(event, ev.DurableEvent):
                    seen = event.seq
                printer.show(event)
            result: Result[Any] = stream.result()
            return result
    except KeyboardInterrupt:  # a closed stream gives no more events, so take them from the log
        screen.erase_echo()
        printer.retract_all()
        for event in [] if seen is None else agent.sync.events(session, user=user, after=seen):
            printer.show(event)
        raise
    finally:
        screen.keep()
