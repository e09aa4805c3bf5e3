"""The commands that find sessions, and that label them to be found."""

import base64
from collections.abc import Callable
from functools import reduce
from typing import Any, get_args

import click
import msgspec

from turnlog import InvalidInput, SessionInfo
from turnlog.cli.options import (
    any_user_option,
    json_option,
    label_option,
    moment,
    opened_store,
    store_option,
    user_option,
)
from turnlog.cli.progress import counting
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_list, one_line, when
from turnlog.runtime.inputs import parse_labels
from turnlog.session.result import Reason
from turnlog.sessions import Sessions
from turnlog.stores.protocol import SessionStatus

TITLE = 50  # characters

_OPTIONS = (
    any_user_option,
    label_option,
    click.option(
        "--state", "status", type=click.Choice(get_args(SessionStatus), case_sensitive=False)
    ),
    click.option("--reason", type=click.Choice(get_args(Reason)), help="How the last turn ended."),
    click.option(
        "--since", metavar="7d|DATE", help="Last written then or later, as 2027-01-31 (UTC)."
    ),
    click.option("--until", metavar="7d|DATE", help="Last written before then."),
    click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True),
    click.option("--after", metavar="CURSOR", help="The next page; the page before prints this."),
    json_option,
    store_option,
)


def _with_filters(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda inner, option: option(inner), reversed(_OPTIONS), command)


@click.command()
@_with_filters
def sessions(as_json: bool, store: str | None, **options: Any) -> None:
    """List a page of sessions, latest first."""
    with opened_store(store) as opened:
        filters = _filters(opened, **options)
        _print_page(opened.sync.sessions(**filters), options["limit"], as_json)


@click.command()
@click.argument("words", nargs=-1, required=True)
@_with_filters
def search(words: tuple[str, ...], as_json: bool, store: str | None, **options: Any) -> None:
    """List a page of the sessions that hold every word, latest first."""
    with opened_store(store) as opened, counting("Sessions indexed") as show:
        filters = _filters(opened, **options)
        found = opened.sync.search(" ".join(words), progress=lambda done, _: show(done), **filters)
    _print_page(found, options["limit"], as_json)


@click.command()
@click.option("--resume", is_flag=True, help="Go on after an interruption, and discard nothing.")
@store_option
def reindex(resume: bool, store: str | None) -> None:
    """Build the search index and the tables of reports anew, from the logs."""
    with opened_store(store) as opened, counting("Sessions indexed") as show:
        opened.sync.reindex(resume=resume, progress=lambda done, _: show(done))
    click.echo("The index is up to date.", err=True)


@click.command()
@click.argument("session")
@click.argument("labels", metavar="NAME:VALUE...", nargs=-1, required=True)
@user_option
@store_option
def label(session: str, labels: tuple[str, ...], user: str, store: str | None) -> None:
    """Add labels to SESSION, or change them."""
    with opened_store(store) as opened:
        opened.sync.label(parse_labels(labels), session=session, user=user)


def _filters(opened: Sessions, after: str | None, limit: int, **others: Any) -> dict[str, Any]:
    """The filters, for one session more than the page holds."""
    others |= {name: moment(others[name], opened) for name in ("since", "until")}
    return {**others, "after": None if after is None else _from_cursor(after), "limit": limit + 1}


def _print_page(found: list[SessionInfo], limit: int, as_json: bool) -> None:
    page = found[:limit]
    if as_json:
        click.echo(json_list(page))
    elif page:
        head = ["SESSION", "USER", "STATE", "TURNS", "UPDATED", "TITLE"]
        rows = [
            [
                i.session,
                i.user,
                i.status,
                str(i.turns),
                when(i.updated_at),
                one_line(i.title, TITLE),
            ]
            for i in page
        ]
        Screen().table(head, rows)
    else:
        click.echo("No sessions.", err=True)
    if len(found) > limit:
        click.echo(f"There are more. Add: --after {_cursor(page[-1])}", err=True)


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
