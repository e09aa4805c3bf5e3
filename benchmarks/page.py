"""Writing results into the manual's page, between its markers."""

import datetime
import os
import platform
import re
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")


def number(value: float) -> str:
    """A figure with about three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]], align: str = "--:") -> str:
    """A Markdown table. `align` is for every column but the first."""
    lines = [head, ["---", *[align] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    """Where and when this run took place."""
    cpus = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else []
    return (
        f"Measured on {datetime.date.today()}, on {os.cpu_count()} cores of "
        f"{models[0] if models else platform.machine()}, with {platform.system()}, "
        f"Python {platform.python_version()} and SQLite {sqlite3.sqlite_version}. "
        f"{load()}"
    )


def load() -> str:
    """How busy the machine has been, the benchmark itself included."""
    return f"The load average was {os.getloadavg()[0]:.1f}."


def verdict(ratio: float, target: float | None) -> str:
    """A ratio, and how it stands to its target."""
    if target is None:
        return f"**{ratio:.1f}x**"
    return f"**{ratio:.1f}x** (target {target}x, {'met' if ratio >= target else '**missed**'})"


def profiles(by_name: Mapping[str, str]) -> str:
    """Profiles as Markdown."""
    return "".join(
        f"\n\nThe profile of `{name}`:\n\n```text\n{text}\n```" for name, text in by_name.items()
    )


def write(section: str, text: str) -> None:
    """Replace what stands between `<!-- section -->` and `<!-- /section -->`."""
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, rest = PAGE.read_text(encoding="utf-8").split(opening)
    _, after = rest.split(closing)
    PAGE.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}", encoding="utf-8")
