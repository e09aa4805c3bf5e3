"""The commands that only read: `pending`, `unresolved` and `show`."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import click
import msgspec

from turnlog import Pending, Sessions, UnknownSession
from turnlog import events as ev
from turnlog.cli.options import (
    any_user_option,
    json_option,
    opened_store,
    store_option,
    user_option,
)
from turnlog.cli.printer import Printer, signature, waiting_call
from turnlog.cli.requests import print_requests
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_list, json_text, one_line, when
from turnlog.verbs.connected import DEFAULT_USER


@click.command()
@click.argument("session", required=False)
@any_user_option
@json_option
@store_option
def pending(session: str | None, user: str | None, as_json: bool, store: str | None) -> None:
    """List the calls that wait for an answer: in SESSION, or in all sessions."""
    with opened_store(store) as opened:
        if session is None:
            waits = opened.sync.waiting(user=user)
        else:
            waits = opened.sync.pending(session, user=DEFAULT_USER if user is None else user)
    if as_json:
        click.echo(json_list(waits))
    elif waits:
        head = ["SESSION", "USER", "ID", "KIND", "ROLE", "SINCE", "CALL"]
        rows = [
            [w.session, w.user, w.id, _kind(w), w.role or "-", when(w.created_at), _asked(w)]
            for w in waits
        ]
        Screen().table(head, rows)
    else:
        click.echo("Nothing waits.", err=True)


def _kind(wait: Pending) -> str:
    return f"{wait.kind} (background)" if wait.background else wait.kind


def _asked(wait: Pending) -> str:
    return waiting_call(wait) + (f" asks: {wait.reason}" if wait.kind == "input" else "")


@click.command()
@click.argument("session", required=False)
@any_user_option
@json_option
@store_option
def unresolved(session: str | None, user: str | None, as_json: bool, store: str | None) -> None:
    """List the calls that were cut off and may have happened: in SESSION, or in all sessions."""
    with opened_store(store) as opened:
        calls = opened.sync.unresolved(user=user, session=session)
    if as_json:
        click.echo(json_list(calls))
    elif calls:
        rows = [
            [c.session, c.user, c.id, when(c.at), " › ".join([*c.path, signature(c.name, c.args)])]
            for c in calls
        ]
        Screen().table(["SESSION", "USER", "ID", "SINCE", "CALL"], rows)
    else:
        click.echo("No call is unknown.", err=True)


@click.command()
@click.argument("session")
@user_option
@click.option("--requests", is_flag=True, help="Print what the model saw at each step.")
@click.option("--turn", type=click.IntRange(1), help="With --requests: only this turn's.")
@json_option
@store_option
def show(
    session: str, user: str, requests: bool, turn: int | None, as_json: bool, store: str | None
) -> None:
    """Print a session whole, with each sub-agent under the call that ran it."""
    if turn and not requests:
        raise click.UsageError("--turn goes with --requests.")
    with opened_store(store) as opened:
        if requests:
            print_requests(opened.sync.requests(session, user=user, turn=turn), as_json)
            return
        events = list(_with_children(opened, user, session))
        if as_json:
            click.echo(json_text(_document(opened, user, session, events), indent=2))
            return
    screen, running = Screen(), False
    printer = Printer(screen, full=True)
    for event in events:
        if isinstance(event, ev.TurnStarted):
            screen.line(one_line(f"── turn {event.turn}, {when(event.at)} ──"), "dim")
        if isinstance(event, ev.TurnStarted | ev.TurnResumed | ev.TurnFinished):
            running = not isinstance(event, ev.TurnFinished)
        printer.show(event)
    if running:
        screen.line("! the turn has not ended: it still runs, or its process died", "yellow")


def _with_children(
    opened: Sessions, user: str, session: str, child: str | None = None
) -> Iterator[ev.Event]:
    """The events of a log, with those of its sub-agents where a stream would have had them."""
    unshown: dict[str, deque[ev.SubagentEvent]] = {}
    for event in opened.sync.events(session, user=user, child=child):
        for id, inner in list(unshown.items()):
            over = isinstance(event, ev.ToolResultEvent) and event.id == id
            while inner and (over or cast(ev.Durable, inner[0].innermost).at <= event.at):
                yield inner.popleft()
            if not inner:
                del unshown[id]
        yield event
        if isinstance(event, ev.ToolCallEvent):
            with suppress(UnknownSession):  # it is an ordinary tool
                events = _with_children(opened, user, session, event.id)
                unshown[event.id] = deque(ev.SubagentEvent(event.id, event.name, e) for e in events)
    for inner in unshown.values():
        yield from inner


def _document(opened: Sessions, user: str, session: str, events: list[ev.Event]) -> dict[str, Any]:
    children: dict[str, Any] = {}
    for event in events:
        while isinstance(event, ev.SubagentEvent):
            if event.id not in children:
                children[event.id] = opened.sync.history(session, user=user, child=event.id)
            event = event.event
    return {
        "user": user,
        "session": session,
        "messages": opened.sync.history(session, user=user),
        "pending": [msgspec.structs.asdict(w) for w in opened.sync.pending(session, user=user)],
        "state": opened.sync.state(session, user=user),
        "subagents": children,
    }
