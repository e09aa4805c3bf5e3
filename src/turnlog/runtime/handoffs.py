"""Hand-offs: the tool that puts another agent in charge, and how that agent then runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from turnlog.errors import InvalidInput
from turnlog.runtime.config import AgentConfig, Toolbox
from turnlog.runtime.context import RunContext
from turnlog.runtime.scope import Scope
from turnlog.session.entries import HandedOff
from turnlog.tools.context import Context
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool, Toolset, tool

_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True, eq=False)
class Handoff(Tool[..., Any]):
    """Hands the conversation to `agent`. If it has a `receiver`, `function` gives its config."""

    agent: str = ""
    receiver: bool = False

    @staticmethod
    def to(
        agent: str, about: str | None = None, config: Callable[[], AgentConfig] | None = None
    ) -> Handoff:
        description = f"Hand the conversation to the agent {agent!r}. {about or ''}".strip()
        return Handoff(
            config or (lambda: None), f"transfer_to_{agent}", description, idempotent=True,
            alone=True, schema=_NO_ARGUMENTS, agent=agent, receiver=config is not None,
        )  # fmt: skip

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        state = cast(RunContext, ctx).scope.state
        if state.turn.in_charge != state.turn.speaker:
            raise ToolError("This reply has already handed the conversation to another agent.")
        return f"You are now the agent {self.agent!r}. Go on with the user's request."

    def entry(self, scope: Scope) -> HandedOff:
        """What the log says once the call has succeeded."""
        return HandedOff(self.agent, back=self.agent == scope.lead.name)


def team_of(lead: AgentConfig) -> dict[str, AgentConfig]:
    """Every agent that the conversation can reach from this one, by name."""
    team, unvisited, wanted = {lead.name: lead}, [lead], set()
    while unvisited:
        tools = unvisited.pop().toolbox.tools.values()
        for handoff in (each for each in tools if isinstance(each, Handoff)):
            wanted.add(handoff.agent)
            member = handoff.function() if handoff.receiver else None
            if member and handoff.agent not in team:
                team[handoff.agent] = member
                unvisited.append(member)
            elif member and member.tasks is not team[handoff.agent].tasks:
                raise InvalidInput(f"Two agents of one team are named {handoff.agent!r}.")
    if strangers := wanted - team.keys():
        raise InvalidInput(f"handoffs names {min(strangers)!r}, and the team has no such agent.")
    return team


def has_input_guards(lead: AgentConfig) -> bool:
    """Whether any agent of the team has to see a message before it is stored."""
    if lead.hands_off:
        return any(member.hooks.sees_input for member in team_of(lead).values())
    return lead.hooks.sees_input


def member_of(lead: AgentConfig, name: str | None) -> AgentConfig:
    """An agent as it runs under the first one. One that a deploy has removed has no tools."""
    if name is None:
        return lead
    if (own := team_of(lead).get(name)) is None:
        return replace(lead, toolbox=Toolbox([]))
    if own is lead:
        return lead
    cached = lead.team.get(own.name)
    if cached is None or cached[0] is not own:
        cached = lead.team[own.name] = own, _under(lead, own)
    return cached[1]


def _under(lead: AgentConfig, own: AgentConfig) -> AgentConfig:
    items: list[Tool | Toolset] = [*own.toolbox.tools.values(), *own.toolbox.sets]
    for item in (Handoff.to(lead.name), *lead.hooks.reasoning_tools):
        extra = item if isinstance(item, Tool | Toolset) else tool(item)
        if not (isinstance(extra, Tool) and extra.name in own.toolbox.tools):
            items.append(extra)
    limits = lead.limits.replace(require_terminal=own.limits.require_terminal)
    hooks = own.hooks.handed_by(lead.hooks)
    return replace(own, toolbox=Toolbox(items), hooks=hooks, limits=limits)
