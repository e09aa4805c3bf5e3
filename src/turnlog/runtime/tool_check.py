"""`check_tools`: before anything is stored, middleware sees every tool that a run can reach."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from copy import copy

from turnlog.runtime.config import AgentConfig
from turnlog.runtime.context import RunContext
from turnlog.runtime.handoffs import Handoff, team_of
from turnlog.runtime.subagent import Subagent
from turnlog.tools.tool import Tool, Toolset, resolved

logger = logging.getLogger("turnlog")

MAX_REMEMBERED = 32


async def check_tools(ctx: RunContext, extra: Sequence[Tool | Toolset]) -> None:
    """Have the run's tools checked, unless the same ones have passed. `extra` is the caller's."""
    scope = ctx.scope
    own, passed = tuple(scope.toolbox.tools.values()), scope.config.hooks.checked_tools
    if own in passed:
        return
    tools, prefixes = list(own), _prefixes_of([*scope.config.toolbox.sets, *extra])
    seen, agents = {id(scope.config)}, [*_agents_of(own), *team_of(scope.lead).values()]
    for config in agents:
        if id(config) not in seen:
            seen.add(id(config))
            theirs = await _tools_of(config, ctx)
            tools += theirs
            prefixes += _prefixes_of(config.toolbox.sets)
            agents += _agents_of(theirs)
    if scope.speaker is None and any(isinstance(tool, Handoff) for tool in own):
        tools.append(Handoff.to(scope.lead.name))  # which every receiver has
    for hook in scope.hooks.tool_checks:
        await resolved(hook(tuple(tools), tuple(prefixes)))
    if not scope.parent:  # a sub-agent leaves out the checks that its parent has made
        if len(passed) >= MAX_REMEMBERED:
            passed.clear()
        passed.add(own)


def _agents_of(tools: Iterable[Tool]) -> Iterator[AgentConfig]:
    """The agents that these tools lead to."""
    return (tool.function() for tool in tools if isinstance(tool, Subagent) or _leads_on(tool))


def _leads_on(tool: Tool) -> bool:
    return isinstance(tool, Handoff) and tool.receiver


async def _tools_of(config: AgentConfig, ctx: RunContext) -> list[Tool]:
    """Another agent's tools, as its own run would find them."""
    tools = list(config.toolbox.tools.values())
    if config.toolbox.sets and config.deps:
        ctx = RunContext(copy(ctx.scope))
        ctx.scope.deps = await resolved(config.deps(ctx.user, ctx.session))
    for toolset in config.toolbox.sets:
        try:
            tools += await toolset.tools(ctx)
        except Exception as error:  # this run may never need that agent
            if not toolset.prefixes:
                raise
            logger.warning("The tools of %r could not be listed for a check: %s", toolset, error)
    return tools


def _prefixes_of(items: Iterable[Tool | Toolset]) -> list[str]:
    return [each for item in items if isinstance(item, Toolset) for each in item.prefixes if each]
