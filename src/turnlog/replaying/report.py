"""What a replay found."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from turnlog.replaying.matching import cut
from turnlog.session import entries as e
from turnlog.session.history import without_withdrawn
from turnlog.session.messages import Record, Usage
from turnlog.session.prompts import result_text

KEPT = 2000  # characters of each line


class Line(Record, frozen=True):
    """One thing that happened in a turn. `label` is a role, a tool's name or a status."""

    kind: Literal["message", "call", "result", "wait", "ending"]
    label: str
    text: str


class ReplayedTurn(Record, frozen=True, omit_defaults=False):
    """One turn, as it was logged and as it went in the replay.

    Attributes:
        same: Whether it made the same calls, and ended in the same way.
        difference: If not, where it first differed, as a sentence.
        group: The part of that sentence that all turns with such a difference share.
        runs: How often it was run.
        varies: It differed at first, but a further run was the same.
        before: The logged turn; `after` is the replay, up to its difference.
        usage_before: What the logged turn used, without its sub-agents.
        usage_after: What the first run of the replay used.
    """

    user: str
    session: str
    turn: int
    same: bool
    difference: str | None
    group: str | None
    runs: int
    varies: bool
    before: list[Line]
    after: list[Line]
    usage_before: Usage
    usage_after: Usage

    @property
    def detail(self) -> str:
        """The part of `difference` that is this turn's own."""
        return (self.difference or "").removeprefix(self.group or "").removeprefix(": ")


class Report(Record, frozen=True):
    """The result of `replay`. Printing it gives a summary.

    Attributes:
        turns: Latest session first, and in order within each.
        skipped: How many turns had no whole reply to compare with, or were a fork's copies.
        spent: All that the replay used, with repeats and the judge.
        problems: Why something that was asked for was not replayed.
    """

    turns: list[ReplayedTurn]
    skipped: int = 0
    spent: Usage = Usage()
    problems: list[str] = []

    @property
    def different(self) -> list[ReplayedTurn]:
        """The turns that differed in every run."""
        return [turn for turn in self.turns if not (turn.same or turn.varies)]

    @property
    def passed(self) -> bool:
        """Whether turns were replayed, none is `different`, and there is no problem."""
        return bool(self.turns) and not self.different and not self.problems

    @property
    def counts(self) -> dict[str, int]:
        """How many turns are `same`, `different`, `varying` and `skipped`."""
        same, different = sum(turn.same for turn in self.turns), len(self.different)
        varying = len(self.turns) - same - different
        return {"same": same, "different": different, "varying": varying, "skipped": self.skipped}

    @property
    def groups(self) -> dict[str, list[ReplayedTurn]]:
        """The different turns by their kind of difference, the largest group first."""
        sizes = Counter(turn.group or "" for turn in self.different)
        groups: dict[str, list[ReplayedTurn]] = {group: [] for group, _ in sizes.most_common()}
        for turn in self.different:
            groups[turn.group or ""].append(turn)
        return groups

    @property
    def usage(self) -> tuple[Usage, Usage]:
        """Before and after, over the turns that are the same: the others were not finished."""
        same = [turn for turn in self.turns if turn.same]
        return total(t.usage_before for t in same), total(t.usage_after for t in same)

    @property
    def headline(self) -> str:
        """The counts, as one sentence."""
        counts = (f"{n:,} {name}" for name, n in self.counts.items() if n or name == "different")
        return f"Replayed {counted(len(self.turns), 'turn')}: {', '.join(counts)}."

    @property
    def usage_table(self) -> list[list[str]]:
        """`usage` and `spent` as rows of text, under a row of headings."""
        rows = [["", "Input tokens", "Output tokens", "Cost"]]
        names = ("Same turns, as logged", "Same turns, replayed", "The whole replay")
        for name, usage in zip(names, (*self.usage, self.spent), strict=True):
            cost = "unknown" if _cost(usage) is None else f"${usage.cost:,.4f}"
            counts = (usage.input_tokens, usage.output_tokens)
            rows.append([name, *(f"{n:,}" if any(counts) else "-" for n in counts), cost])
        return rows

    def to_json(self) -> str:
        """Write the whole report as JSON.

        Returns:
            The document. It holds users' words.
        """
        before, after = self.usage
        turns = [
            msgspec.structs.asdict(turn)
            | {
                "usage_before": _amounts(turn.usage_before),
                "usage_after": _amounts(turn.usage_after),
            }
            for turn in self.turns
        ]
        document = {
            "passed": self.passed,
            **self.counts,
            "problems": self.problems,
            "groups": [{"group": name, "turns": len(turns)} for name, turns in self.groups.items()],
            "usage_before": _amounts(before),
            "usage_after": _amounts(after),
            "spent": _amounts(self.spent),
            "turns": turns,
        }
        return msgspec.json.format(msgspec.json.encode(document)).decode()

    def __str__(self) -> str:
        found = (f"Session {t.session!r}, turn {t.turn}: {t.difference}" for t in self.different)
        return "\n".join([self.headline, *self.problems, *found])

    __repr__ = __str__  # which is what a failed `assert report.passed, report` shows


def total(usages: Iterable[Usage]) -> Usage:
    """Their sum, in linear time."""
    return Usage.of(charge for usage in usages for charge in usage.itemized())


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in `14 turns`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def lines_of(entries: Iterable[e.Entry]) -> list[Line]:
    """What a person wants to see of a turn's entries."""
    lines = []
    for entry in without_withdrawn(entries):
        match entry:
            case e.Said(message=message) | e.Replied(message=message):
                if message.text or not message.calls:
                    lines.append(Line("message", message.role, cut(message.text, KEPT)))
                lines += [Line("call", c.name, cut(c.arguments, KEPT)) for c in message.calls]
            case e.Settled(result=result):
                lines.append(Line("result", result.status, cut(result_text(result), KEPT)))
            case e.Waited(kind="approval", pending=[wait]):
                lines.append(Line("wait", wait.role or "approval", cut(wait.reason or "", KEPT)))
            case e.Ended(result=result) if result.reason != "suspended":
                lines.append(Line("ending", result.reason, cut(result.stop_reason or "", KEPT)))
    return lines


def _cost(usage: Usage) -> float | None:
    """An imported turn has no usage, which does not make it free."""
    return usage.cost if usage.total_tokens else None


def _amounts(usage: Usage) -> dict[str, Any]:
    names = ("input_tokens", "output_tokens", "cached_tokens", "requests")
    return {name: getattr(usage, name) for name in names} | {"cost": _cost(usage)}
