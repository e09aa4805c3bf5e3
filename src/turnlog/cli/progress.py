"""How far a long job has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


@contextmanager
def counting(label: str) -> Iterator[Callable[[int], None]]:
    """A function to give the count to. A terminal gets one line, and a log a line now and then."""
    live = sys.stderr.isatty()
    every = 0.2 if live else 5
    due, shown = time.monotonic() + every, False

    def show(count: int) -> None:
        nonlocal due, shown
        if time.monotonic() >= due:
            due, shown = time.monotonic() + every, True
            line = f"{label}: {count:,}"
            click.echo(f"\r{line}" if live else line, nl=not live, err=True)

    try:
        yield show
    finally:
        if live and shown:
            click.echo("\r\x1b[K", nl=False, err=True)
