"""What a run is given: an agent's configuration, and one caller's request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.errors import InvalidInput
from turnlog.log.static import Static, digest_of
from turnlog.models.protocol import Model, Settings, ToolSpec
from turnlog.runtime.hooks import Hooks, Stack
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.models import Models
from turnlog.runtime.tasks import Tasks
from turnlog.session.answering import Vet
from turnlog.session.commands import IfPending
from turnlog.session.labels import Labels
from turnlog.session.steps import TurnLimits
from turnlog.session.text import to_json, valid_text
from turnlog.stores.protocol import Key
from turnlog.streaming.deltas import Emit
from turnlog.tools.context import Context
from turnlog.tools.tool import Tool, Toolset

Reader = Callable[[Key, asyncio.Future[Any]], Emit | None]


class Toolbox:
    """Tools by name, and the sets that will add more when a run begins.

    Attributes:
        instructions: What those sets have added to the system prompt.
    """

    def __init__(self, items: Iterable[Tool | Toolset], instructions: str = "") -> None:
        self.tools: dict[str, Tool] = {}
        self.sets: list[Toolset] = []
        self.instructions = instructions
        for item in items:
            if isinstance(item, Toolset):
                self.sets.append(item)
            elif self.tools.setdefault(item.name, item) is not item:
                raise InvalidInput(f"Two tools are named {item.name!r}. Give one another name=.")

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        """What the model is told. Raises if a tool cannot be described."""
        return tuple(tool.spec for tool in self.tools.values())

    async def opened(self, ctx: Context[Any], extra: Sequence[Tool | Toolset]) -> "Toolbox":
        """The tools of one run: these, the caller's `extra`, and what the sets hold now."""
        tools, notes = list(self.tools.values()), []
        for item in (*self.sets, *extra):
            if isinstance(item, Toolset):
                tools += await item.tools(ctx)
                notes.append(await item.instructions(ctx))
            else:
                tools.append(item)
        return Toolbox(tools, "\n\n".join(filter(None, notes)))


def fingerprint_of(toolbox: Toolbox, middleware: Stack) -> str:
    """Equal, in any process, for agents with the same tools, gates and middleware."""
    tools = [(name, [g.role for g in tool.gates]) for name, tool in toolbox.tools.items()]
    parts = sorted(map(ascii, tools)), len(toolbox.sets), [each.fingerprint for each in middleware]
    return blake2b(ascii(parts).encode(), digest_size=6).hexdigest()


@dataclass(frozen=True)
class AgentConfig:
    """An agent's configuration. `Agent` describes the fields.

    Attributes:
        fingerprint: Tells an agent that has no name from others.
        tasks: Its runs and background calls in this process.
        readers: The last of them gets the events of the runs that no caller streams.
        team: A cache: each agent that it has handed off to, alone and as it runs under this one.
    """

    name: str
    fingerprint: str | None
    model: Model
    models: Models
    instructions: str | Callable[[Context[Any]], Any]
    toolbox: Toolbox
    hooks: Hooks
    limits: TurnLimits
    settings: Settings
    deps: Callable[[str, str], Any] | None
    time_budget: float | None
    expires_in: float | None
    aclose: Callable[[], Awaitable[None]]
    erase: Callable[[str, Sequence[Labels] | None], Awaitable[None]]
    tasks: Tasks
    hands_off: bool
    readers: list[Reader] = field(default_factory=list)
    team: dict[str, tuple["AgentConfig", "AgentConfig"]] = field(default_factory=dict, init=False)

    @cached_property
    def static(self) -> Static:
        """What it tells the model whoever the user is: not what a function or a toolset gives."""
        instructions = self.instructions if isinstance(self.instructions, str) else ""
        return Static(valid_text(instructions), tuple(map(as_stored, self.toolbox.specs)))

    @cached_property
    def static_digest(self) -> str:
        """The name of `static` in a store; empty if there is nothing to store."""
        return "" if self.static == Static() else digest_of(self.static)


def as_stored(record: ToolSpec | Settings) -> dict[str, Any]:
    """A record as a log gives it back."""
    return msgspec.json.decode(to_json(record), type=dict[str, Any])


@dataclass(slots=True)
class RunRequest:
    """What one caller asks for. `RunOptions` describes the fields.

    Attributes:
        wait_limits: For a sub-agent, the `expires_in` of each call and agent above it.
        queues: If a turn runs, store the messages at once instead of waiting for it.
        due: It has no inputs, and does only what has come due, as a sweep does.
        earlier: By id, the keys of leading messages that another request may have brought. Each
            is dropped on its own if the session has had it, or if `on_input` blocks it.
        name: By which a cancel can reach this run and no other.
    """

    inputs: Inputs = ()
    key: str | None = None
    if_pending: IfPending = "raise"
    by: str | None = None
    deps: Any = None
    tools: Sequence[Tool | Toolset] = ()
    model: str | Model | None = None
    settings: Settings | None = None
    rewind: int | None = None
    authorize: Vet | None = None
    wait_limits: tuple[float | None, ...] = ()
    labels: dict[str, str] | None = None
    sent_at: float | None = None
    queues: bool = False
    due: bool = False
    earlier: Mapping[str, str] | None = None
    name: str | None = None
