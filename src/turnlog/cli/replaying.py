"""The commands that try new code on a store before it is deployed: `replay` and `check`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from turnlog import InvalidInput, testing
from turnlog.cli.options import (
    json_option,
    label_option,
    model_option,
    moment,
    opened_agent,
    store_option,
    target_argument,
)
from turnlog.cli.screen import Screen
from turnlog.cli.target import load_agent
from turnlog.cli.text import json_text, one_line, plain
from turnlog.replaying.report import Report, counted
from turnlog.sync import block_on

EXAMPLES = 3  # turns that are named under each group


@click.command()
@target_argument
@click.option("--session", help="Only this session.")
@click.option("--user", help="Only this user's. By default everyone's.")
@label_option
@click.option("--since", metavar="7d|DATE", help="Only turns that began since then.")
@click.option("--limit", type=click.IntRange(1), help="Only so many sessions, latest first.")
@model_option
@click.option("--ignore", metavar="TOOL[.ARGUMENT]", multiple=True, help="Do not compare this.")
@click.option("--judge", metavar="PROVIDER:NAME", help="A model that compares the replies' text.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Runs of a turn that differs.")
@click.option("--max-cost", type=float, metavar="DOLLARS", help="Begin no turn beyond this.")
@click.option("--concurrency", type=click.IntRange(1), default=8, show_default=True)
@click.option("--html", type=click.Path(dir_okay=False), help="Also write a page to this file.")
@json_option
@store_option
def replay(
    target: str,
    since: str | None,
    model: str | None,
    html: str | None,
    as_json: bool,
    store: str | None,
    **options: Any,
) -> None:
    """Run stored turns again under the agent, and report which differ. No tool runs.

    The exit status is 1 if a turn differs, or if not all could be replayed.
    """
    with ExitStack() as stack:
        agent = stack.enter_context(opened_agent(load_agent(target), store, model))
        page = stack.enter_context(_page_file(html)) if html else None  # before any money is spent
        options["since"] = moment(since, agent)
        with _progress_bar() as options["progress"]:
            report = block_on(lambda: testing.replay(agent, agent, **options))
        if page:
            page.truncate(0)
            page.write(testing.html_report(report))
    if as_json:
        click.echo(plain(report.to_json()))
    else:
        _print(report)
    sys.exit(0 if report.passed else 1)


@click.command()
@click.argument("targets", metavar="MODULE:AGENT...", nargs=-1, required=True)
@json_option
@store_option
def check(targets: tuple[str, ...], as_json: bool, store: str | None) -> None:
    """List the waits, timers and background calls in the store that this code cannot finish.

    Name every agent that uses the store. The exit status is 1 if anything cannot be finished.
    """
    with ExitStack() as stack:
        first, *others = map(load_agent, targets)
        stack.enter_context(opened_agent(first, store, None))
        for other in others:
            stack.callback(other.sync.aclose)
        obstacles = block_on(lambda: testing.check(first, *others))
    if as_json:
        click.echo(json_text(obstacles, indent=2))
    elif obstacles:
        rows = [
            [o.session, o.user, o.what, ("" if o.blocks else "Note: ") + o.why] for o in obstacles
        ]
        Screen().table(["SESSION", "USER", "WHAT", "WHY"], rows)
    stuck = {(each.user, each.session) for each in obstacles if each.blocks}
    verdict = (
        f"cannot finish {counted(len(stuck), 'session')}" if stuck else "can finish everything"
    )
    click.echo(f"This code {verdict}.", err=True)
    sys.exit(1 if stuck else 0)


@contextmanager
def _page_file(path: str) -> Iterator[TextIO]:
    """A new file is private, since it holds users' words. An old one keeps its text for now."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None
    with open(descriptor, "w", encoding="utf-8") as file:
        yield file


@contextmanager
def _progress_bar() -> Iterator[Any]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Replaying sessions", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print(report: Report) -> None:
    screen = Screen()
    screen.line(report.headline, "bold")
    for problem in report.problems:
        screen.line(one_line(f"! {problem}"), "yellow")
    for group, turns in report.groups.items():
        screen.line()
        screen.line(one_line(f"{group}: {counted(len(turns), 'turn')}"), "bold")
        for turn in turns[:EXAMPLES]:
            where = f"{turn.session} (user {turn.user}), turn {turn.turn}"
            screen.line("  " + one_line(": ".join(filter(None, [where, turn.detail]))))
        if len(turns) > EXAMPLES:
            screen.line(f"  and {len(turns) - EXAMPLES:,} more", "dim")
    if report.turns:
        screen.line()
        head, *rows = report.usage_table
        screen.table(head, rows)
