"""A report as one HTML file. It has no script, loads nothing, and escapes every text."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files

from turnlog.replaying.report import Line, ReplayedTurn, Report, counted

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Replay</title>
"""
_CAPTIONS = {"call": "call ", "result": "result: ", "wait": "waits for ", "ending": "ends as "}


def html_report(report: Report) -> str:
    """Show a replay as a web page, with both sides of each turn that was not the same.

    Args:
        report: What `replay` gave.

    Returns:
        HTML that needs no other file.
    """
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    groups = report.groups
    if varying := [turn for turn in report.turns if turn.varies]:
        groups["The model's own variance, since a further run was the same"] = varying
    parts = [
        f"{_HEAD}<style>{style}</style>",
        f"<h1>{escape(report.headline)}</h1>",
        *(f'<p class="problem">{escape(problem)}</p>' for problem in report.problems),
        _table(report.usage_table),
        *(_group(name, turns) for name, turns in groups.items()),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _table(rows: list[list[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', rows[0])}{''.join(row('td', each) for each in rows[1:])}</table>"


def _group(name: str, turns: list[ReplayedTurn]) -> str:
    pieces = (escape(piece) for piece in name.split("`"))
    title = "".join(f"<code>{piece}</code>" if n % 2 else piece for n, piece in enumerate(pieces))
    shown = "\n".join(_turn(turn, is_open=n == 0) for n, turn in enumerate(turns))
    return f"<section><h2>{title}: {counted(len(turns), 'turn')}</h2>\n{shown}</section>"


def _turn(turn: ReplayedTurn, *, is_open: bool) -> str:
    detail = (turn.difference or "") if turn.varies else turn.detail
    return (
        f"<details{' open' * is_open}><summary><b><bdi>{escape(turn.session)}</bdi>, "
        f"turn {turn.turn}</b> <small>user <bdi>{escape(turn.user)}</bdi></small> "
        f"<bdi>{escape(detail)}</bdi></summary>"
        f'<div class="sides">{_side("Logged", turn.before, turn.after)}'
        f"{_side('Replayed', turn.after, turn.before)}</div></details>"
    )


def _side(title: str, lines: list[Line], other: list[Line]) -> str:
    """One side, with a long run of shared steps folded, and the first call that differs marked."""
    theirs = set(other)
    marked = next((line for line in lines if line.kind == "call" and line not in theirs), None)
    items = [
        f'<li class="{line.kind}{" marked" * (line is marked)}">'
        f"<small>{_CAPTIONS.get(line.kind, '')}{escape(line.label)}</small>"
        f'<p dir="auto">{escape(line.text)}</p></li>'
        for line in lines
    ]
    shared = [*(a == b for a, b in zip(lines, other, strict=False)), False].index(False)
    if len(folded := items[1 : max(shared - 2, 0)]) > 1:
        summary = f"<summary>{len(folded)} steps that are the same</summary>"
        items[1 : shared - 2] = [f"<li><details>{summary}<ul>{''.join(folded)}</ul></details></li>"]
    return f"<div><h3>{title}</h3><ol>{''.join(items)}</ol></div>"
