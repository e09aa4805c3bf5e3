"""`turnlog usage` and `turnlog report`: what was spent, and how turns went."""

from collections.abc import Callable

import click
from msgspec.structs import asdict

from turnlog import Report, ReportRow
from turnlog.cli.options import (
    any_user_option,
    json_option,
    label_option,
    moment,
    opened_store,
    store_option,
)
from turnlog.cli.progress import counting
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, plain
from turnlog.reports.query import recent_days


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}s"


def _dollars(row: ReportRow) -> str:
    amount = f"${row.known_cost:,.{2 if row.known_cost >= 10 else 4}f}"
    if row.cost is None:
        return f"{amount} + ?" if row.known_cost else "?"
    return f"{amount} + ?" if row.cut_off_requests else amount


_COLUMNS: dict[str, Callable[[ReportRow], str]] = {
    "TURNS": lambda row: f"{row.turns:,}",
    "P50": lambda row: _seconds(row.latency_p50),
    "P95": lambda row: _seconds(row.latency_p95),
    "REQUESTS": lambda row: f"{row.requests:,}",
    "INPUT": lambda row: f"{row.input_tokens:,}",
    "OUTPUT": lambda row: f"{row.output_tokens:,}",
    "COST": _dollars,
    "CALLS": lambda row: f"{row.tool_calls:,}",
    "FAILED": lambda row: f"{row.tool_failures:,}",
    "UP/DOWN": lambda row: f"{row.ratings_up:,}/{row.ratings_down:,}",
    "OUTCOMES": lambda row: ", ".join(f"{n:,} {name}" for name, n in row.outcomes.items()),
}
_ONLY = {  # the columns that mean something in a report by these
    "tool": ("CALLS", "FAILED", "P50", "P95"),
    "purpose": ("REQUESTS", "INPUT", "OUTPUT", "COST"),
}


@click.command()
@click.argument("session", required=False)
@click.option("--since", metavar="7d|TIME", help="Only from this time on.")
@click.option("--until", metavar="7d|TIME", help="Only what came before this.")
@click.option("--user", help="By default everyone; with SESSION, the user `default`.")
@label_option
@store_option
def usage(
    session: str | None,
    since: str | None,
    until: str | None,
    user: str | None,
    labels: dict[str, str],
    store: str | None,
) -> None:
    """Add up the tokens and dollars of SESSION, or of all sessions, as JSON."""
    with opened_store(store) as opened:
        period = {"since": moment(since, opened), "until": moment(until, opened)}
        spent = opened.sync.usage(session, user=user, labels=labels, **period)
    figures = {"cost": spent.cost, "cut_off_requests": spent.cut_off_requests}
    click.echo(json_text(asdict(spent.tokens) | figures, indent=2))


@click.command()
@click.option(
    "--by",
    metavar="WHAT",
    multiple=True,
    default=["day"],
    help="day (the default), model, purpose, tool or label:NAME. It may be repeated.",
)
@click.option("--since", metavar="7d|TIME", help="By default 30 days before the end.")
@click.option("--until", metavar="7d|TIME", help="Only what came before this.")
@any_user_option
@label_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@store_option
def report(
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    user: str | None,
    labels: dict[str, str],
    as_json: bool,
    as_csv: bool,
    store: str | None,
) -> None:
    """Report on turns, latency, tokens, dollars, tools and feedback. Days are UTC's."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    with opened_store(store) as opened, counting("Sessions read") as show:
        end = moment(until, opened)
        start = recent_days(end, opened.sync.now()) if since is None else moment(since, opened)
        found = opened.sync.report(
            ",".join(by),
            user=user,
            labels=labels,
            since=start,
            until=end,
            progress=lambda done, _: show(done),
        )
    if as_json:
        click.echo(json_text(found, indent=2))
    elif as_csv:
        click.echo(plain(found.to_csv()), nl=False)
    elif found.rows:
        _print_table(found)
    else:
        click.echo("Nothing happened in that time.", err=True)


def _print_table(found: Report) -> None:
    names = next((only for by, only in _ONLY.items() if by in found.by), tuple(_COLUMNS))
    rows = [
        ["-" if value is None else value for value in row.group.values()]
        + [_COLUMNS[name](row) for name in names]
        for row in found.rows
    ]
    if len(rows) > 1:  # its latency is that of turns, which a table of tools does not show
        total = (
            found.total.replace(latency_p50=None, latency_p95=None)
            if "tool" in found.by
            else found.total
        )
        rows.append(["total", *[""] * (len(found.by) - 1), *(_COLUMNS[n](total) for n in names)])
    Screen().table([*(by.upper() for by in found.by), *names], rows)
    if unpriced := found.total.unpriced_requests:
        click.echo(f"Requests with no known price: {unpriced:,}. See --by model.", err=True)
    if cut_off := found.total.cut_off_requests:
        click.echo(f"Requests cut off before their tokens were counted: {cut_off:,}.", err=True)
