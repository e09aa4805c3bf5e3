"""What a run is given: an agent's configuration, and one caller's order."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.models.protocol import Model, Settings, ToolSpec
from turnlog.runtime.middleware import Hooks, Inputs
from turnlog.session.admission import IfPending
from turnlog.session.steps import Rules
from turnlog.tools.context import Context
from turnlog.tools.tool import Tool, Toolset


class Toolbox:
    """Tools by name, and the sets that will add more when a run begins."""

    def __init__(self, items: Iterable[Tool | Toolset]) -> None:
        self.tools: dict[str, Tool] = {}
        self.sets: list[Toolset] = []
        for item in items:
            if isinstance(item, Toolset):
                self.sets.append(item)
            elif self.tools.setdefault(item.name, item) is not item:
                raise InvalidInput(f"Two tools are named {item.name!r}. Give one another name=.")

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self.tools.values())

    def check(self) -> None:
        """Raise if a tool cannot be described to a model."""
        _ = self.specs

    async def opened(self, ctx: Context[Any], extra: Sequence[Tool | Toolset]) -> "Toolbox":
        """The tools of one run: these, the caller's `extra`, and what the sets hold now."""
        if not extra and not self.sets:
            return self
        tools = list(self.tools.values())
        for item in (*self.sets, *extra):
            tools += await item.tools(ctx) if isinstance(item, Toolset) else [item]
        return Toolbox(tools)


@dataclass(frozen=True)
class Setup:
    """An agent's configuration. `Agent` describes the fields."""

    name: str
    model: Model
    instructions: str | Callable[[Context[Any]], Any]
    toolbox: Toolbox
    hooks: Hooks
    rules: Rules
    settings: Settings
    deps: Callable[[str, str], Any] | None
    time_budget: float | None
    expires_in: float | None
    aclose: Callable[[], Awaitable[None]]


@dataclass(slots=True)
class Order:
    """What one caller asks for. `Agent.run` describes the fields."""

    inputs: Inputs = ()
    key: str | None = None
    if_pending: IfPending = "raise"
    by: str | None = None
    deps: Any = None
    tools: Sequence[Tool | Toolset] = ()
    model: Model | None = None
    settings: Settings | None = None
    rewind: int | None = None
    wait_limits: tuple[float | None, ...] = ()
