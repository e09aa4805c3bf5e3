"""Before a run stores anything: its inputs are admitted, and its tools and model made ready."""

from typing import NamedTuple

from turnlog.errors import InvalidInput, TakenOver
from turnlog.log.logs import unknown
from turnlog.runtime import setup
from turnlog.runtime.config import RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.inputs import split_inputs
from turnlog.runtime.models import ChosenModel
from turnlog.runtime.subagent import check_approval
from turnlog.runtime.tool_check import check_tools
from turnlog.runtime.writer import Writer
from turnlog.session.admission import Admission, admit
from turnlog.session.answers import Answer, Approve, Deny, Pending
from turnlog.session.commands import Rewind, Submit
from turnlog.session.entries import Stopped
from turnlog.session.steps import Restraint


class Intake(NamedTuple):
    """What a run is to do, and why it may call no model, if it may not."""

    admission: Admission
    restraint: Restraint | None = None


async def take_in(writer: Writer, ctx: RunContext, request: RunRequest) -> Intake:
    """Decide on the scope's inputs and equip it, or raise. Nothing but a rewind is staged."""
    scope, state = ctx.scope, writer.state
    messages, answers = split_inputs(scope.inputs, request.by)
    if not (state.version or messages or answers):
        raise unknown(writer.key)
    if request.rewind is not None and request.key not in state.keys:
        if answers or not messages:
            raise InvalidInput("rewind= goes with a message, and with no answer.")
        if state.operator is not None:
            raise TakenOver(state.operator)
        await writer.apply(Rewind(request.rewind))
    approvals: list[tuple[Pending, Approve]] = []

    def vet(wait: Pending, answer: Answer) -> None:
        if request.authorize:
            request.authorize(wait, answer)
        if isinstance(answer, Approve):
            approvals.append((wait, answer))

    config = scope.config
    submit = Submit(
        config.name, messages, answers, request.key, request.if_pending, config.fingerprint,
        vouched=scope.parent is not None,
    )  # fmt: skip
    admission = admit(state, submit, writer.journal.now(), writer.key[:2], vet)
    if admission.action in ("recall", "keep", "give_up"):
        return Intake(admission)
    if admission.action in ("resume", "retry") and (stored := state.turn.setup):
        if lacking := setup.missing(request, stored, config.toolbox):
            return Intake(admission, _restraint(admission, lacking))
        request = setup.restored(request, stored, config.toolbox)
    await _equip(ctx, request)
    scope.model.check(admission.news.messages)
    for wait, approval in approvals:
        check_approval(scope.toolbox, wait, approval)
    if turn_setup := setup.setup_of(request):
        admission = admission.replace(setup=turn_setup)
    return Intake(admission)


def _restraint(admission: Admission, lacking: list[str]) -> Restraint:
    """Without the turn's set-up, waits may be denied or expire, but nothing may run."""
    answers = admission.news.answers
    if admission.action == "retry" or not all(isinstance(answer, Deny) for answer in answers):
        raise setup.refusal(lacking)
    return Restraint(Stopped("failed", f"its set-up is missing: {setup.described(lacking)}"))


async def _equip(ctx: RunContext, request: RunRequest) -> None:
    scope, config = ctx.scope, ctx.scope.config
    if request.model is not None:
        scope.model = config.models.get(request.model)
    if type(scope.model) is ChosenModel:
        scope.model = await config.models.chosen(scope.model, ctx)
    if request.settings:
        scope.settings |= request.settings
    if request.tools or config.toolbox.sets:
        scope.toolbox = await config.toolbox.opened(ctx, request.tools)
    _ = scope.toolbox.specs  # a tool that cannot be described is refused before anything is stored
    if scope.hooks.tool_checks:
        await check_tools(ctx, request.tools)
