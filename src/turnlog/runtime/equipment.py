"""Giving a scope what its agent works with: deps, a model, settings and tools."""

from turnlog.log.logs import read_back_to
from turnlog.runtime.context import RunContext
from turnlog.runtime.handoffs import member_of, team_of
from turnlog.runtime.models import ChosenModel
from turnlog.runtime.scope import Scope
from turnlog.runtime.tool_check import check_tools
from turnlog.tools.tool import resolved


async def put_in_charge(scope: Scope, speaker: str | None) -> None:
    """Give the scope to the first agent, or to the one that has been handed the session."""
    if speaker != scope.speaker:
        scope.speaker = speaker
        scope.become(member_of(scope.lead, speaker))
    scope.deps, deps = scope.request.deps, scope.config.deps or scope.lead.deps
    if scope.deps is None and deps:
        scope.deps = await resolved(deps(scope.key.user, scope.key.session))
    elif scope.deps is None and scope.caller:
        scope.deps = scope.caller.deps


async def put_back_in_charge(scope: Scope, turn: int) -> None:
    """Give the scope to the agent that a rewind restores, whose guards must see the new message."""
    past, _ = await read_back_to(scope.logs.unscoped.store, scope.key, scope.memo, turn)
    await put_in_charge(scope, past.state.turn.in_charge)


async def equip(ctx: RunContext) -> None:
    """Make the scope ready for the next step, with all that its request has set."""
    scope, request = ctx.scope, ctx.scope.request
    if scope.lead.hands_off and not scope.lead.team:
        team_of(scope.lead)  # which refuses a team that is not whole
    if scope.speaker != scope.state.speaker:
        await put_in_charge(scope, scope.state.speaker)
    if request.model is not None:
        scope.model = scope.lead.models.get(request.model)
    if type(scope.model) is ChosenModel:
        scope.model = await scope.config.models.chosen(scope.model, ctx)
    if request.settings:
        scope.settings = scope.config.settings | request.settings
    await open_tools(ctx)


async def open_tools(ctx: RunContext) -> None:
    """Ask the toolsets for their tools. Raises if a tool is unusable, or a middleware objects."""
    scope, extra = ctx.scope, ctx.scope.request.tools
    for check in scope.hooks.session_checks:
        await resolved(check(ctx))
    if extra or scope.config.toolbox.sets:
        scope.toolbox = await scope.config.toolbox.opened(ctx, extra)
    _ = scope.toolbox.specs
    if scope.hooks.tool_checks:
        await check_tools(ctx, extra)
