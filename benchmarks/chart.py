"""The comparison as an SVG picture: a small bar chart for each workload."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.compare import Standing
from benchmarks.contenders import FLOOR, TURNLOG

COLUMNS, WIDTH, LABEL, BAR, LINE, HEAD = 3, 320, 104, 150, 19, 52
COLOURS = {TURNLOG: "#0b7a62", FLOOR: "#c9ced6"}
PEER = "#7d8796"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _panel(standing: Standing) -> Iterator[str]:
    yield _text(12, 24, f"{standing.row.title} ({standing.row.unit})", 'font-weight="600"')
    longest = max(map(standing.median, standing.samples))
    for index, who in enumerate(sorted(standing.samples, key=standing.median)):
        y, length = 36 + index * LINE, max(1, BAR * standing.median(who) / longest)
        weight = 'font-weight="600"' if who == TURNLOG else ""
        colour = COLOURS.get(who, PEER)
        yield _text(LABEL - 6, y + 11, who.title, f'text-anchor="end" {weight}')
        yield f'<rect x="{LABEL}" y="{y}" width="{length:.1f}" height="14" fill="{colour}"/>'
        yield _text(LABEL + length + 5, y + 11, standing.shown(who), weight)


def draw(standings: Sequence[Standing]) -> str:
    """Draw the rows that have a target. Each panel has its own linear scale."""
    panels = [standing for standing in standings if standing.row.target]
    tall = HEAD + LINE * len(panels[0].samples)
    width, height = COLUMNS * WIDTH, tall * -(-len(panels) // COLUMNS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#1f2530">',
        "<title>The cost of each runtime in each workload. Shorter is better.</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for index, standing in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        lines += [f'<g transform="translate({column * WIDTH} {row * tall})">']
        lines += [*_panel(standing), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
