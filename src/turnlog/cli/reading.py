"""The commands that only read: `sessions`, `pending` and `show`."""

import base64
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast, get_args

import click
import msgspec

from turnlog import InvalidInput, SessionInfo, Sessions, UnknownSession
from turnlog import events as ev
from turnlog.cli.options import (
    any_user_option,
    json_option,
    opened_store,
    store_option,
    user_option,
)
from turnlog.cli.printer import Printer, waiting_call
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, one_line
from turnlog.stores.protocol import SessionStatus
from turnlog.verbs.connected import DEFAULT_USER

TITLE = 50  # characters


@click.command()
@any_user_option
@click.option("--state", type=click.Choice(get_args(SessionStatus), case_sensitive=False))
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True)
@click.option("--after", metavar="CURSOR", help="The next page; the page before prints this.")
@json_option
@store_option
def sessions(
    user: str | None,
    state: SessionStatus | None,
    limit: int,
    after: str | None,
    as_json: bool,
    store: str | None,
) -> None:
    """List a page of sessions, latest first."""
    last = None if after is None else _from_cursor(after)
    with opened_store(store) as opened:
        found = opened.sync.sessions(user=user, status=state, after=last, limit=limit + 1)
    page: list[SessionInfo] = found[:limit]
    if as_json:
        click.echo(json_text([msgspec.structs.asdict(info) for info in page], indent=2))
    elif page:
        head = ["SESSION", "USER", "STATE", "TURNS", "UPDATED", "TITLE"]
        rows = [
            [
                i.session,
                i.user,
                i.status,
                str(i.turns),
                _when(i.updated_at),
                one_line(i.title, TITLE),
            ]
            for i in page
        ]
        Screen().table(head, rows)
    else:
        click.echo("No sessions.", err=True)
    if len(found) > limit:
        click.echo(f"There are more. Add: --after {_cursor(page[-1])}", err=True)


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
        click.echo(json_text([msgspec.structs.asdict(wait) for wait in waits], indent=2))
    elif waits:
        head = ["SESSION", "USER", "ID", "KIND", "ROLE", "SINCE", "CALL"]
        rows = [
            [w.session, w.user, w.id, w.kind, w.role or "-", _when(w.created_at), waiting_call(w)]
            for w in waits
        ]
        Screen().table(head, rows)
    else:
        click.echo("Nothing waits.", err=True)


@click.command()
@click.argument("session")
@user_option
@json_option
@store_option
def show(session: str, user: str, as_json: bool, store: str | None) -> None:
    """Print a session whole, with each sub-agent under the call that ran it."""
    with opened_store(store) as opened:
        events = list(_with_children(opened, user, session))
        if as_json:
            click.echo(json_text(_document(opened, user, session, events), indent=2))
            return
    screen, running = Screen(), False
    printer = Printer(screen, full=True)
    for event in events:
        if isinstance(event, ev.TurnStarted):
            screen.line(one_line(f"── turn {event.turn}, {_when(event.at)} ──"), "dim")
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


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def _cursor(last: SessionInfo) -> str:
    place = msgspec.json.encode((last.user, last.session, last.updated_at))
    return base64.urlsafe_b64encode(place).decode()


def _from_cursor(cursor: str) -> SessionInfo:
    try:
        place = base64.urlsafe_b64decode(cursor)
        user, session, updated_at = msgspec.json.decode(place, type=tuple[str, str, float])
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidInput(
            f"--after takes the cursor that the page before printed, not {cursor!r:.80}."
        ) from error
    return SessionInfo(user, session, "idle", updated_at, updated_at)
