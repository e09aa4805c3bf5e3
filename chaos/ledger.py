"""What happened outside the store, in a file that outlives every process that writes to it."""

from pathlib import Path

import msgspec


class Effect(msgspec.Struct, tag=True):
    """A tool's body ran, or one of its steps."""

    session: str
    job: str
    tool: str
    call: str
    step: str = ""


class Acknowledged(msgspec.Struct, tag=True):
    """A caller was given a result: for the message `job`, or for an answer to the call `call`."""

    session: str
    turn: int
    reason: str
    text: str
    job: str | None = None
    call: str | None = None
    answer: str | None = None


class Steered(msgspec.Struct, tag=True):
    """A caller was told that this message or notice is kept."""

    session: str
    text: str


class TimerSet(msgspec.Struct, tag=True):
    """A caller was told that this timer is set."""

    session: str
    text: str


class Attempt(msgspec.Struct, tag=True):
    """A caller was at work on a message for a session, or on an answer to a call."""

    kind: str
    target: str
    pid: int
    began: float
    ended: float


class Refused(msgspec.Struct, tag=True):
    """A caller got an error that faults and races may cause."""

    error: str


class Abandoned(msgspec.Struct, tag=True):
    """A live worker gave up these calls, or took them from itself, while the lease was its own."""

    calls: list[str]
    how: str = ""


class Lagged(msgspec.Struct, tag=True):
    """A promoted replica lacked these entries of one of a session's logs."""

    session: str
    part: str
    entries: list[str]


class Wrong(msgspec.Struct, tag=True):
    """A worker saw something that must never happen."""

    rule: str
    detail: str


Line = Effect | Acknowledged | Steered | TimerSet | Attempt | Refused | Abandoned | Lagged | Wrong


class Ledger:
    """JSON Lines. Each line is one write to a file in append mode, so lines never mix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def note(self, line: Line) -> None:
        with self.path.open("ab", buffering=0) as file:
            # The newline comes first, to end any line that a kill cut short.
            file.write(b"\n" + msgspec.json.encode(line))

    def lines(self) -> list[Line]:
        decode = msgspec.json.Decoder(Line).decode
        return [decode(line) for line in self.path.read_bytes().splitlines() if line[-1:] == b"}"]
