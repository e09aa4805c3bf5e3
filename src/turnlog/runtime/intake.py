"""Before a run stores anything: its inputs are admitted, and its tools and model made ready."""

from collections.abc import Callable
from typing import NamedTuple

from turnlog.errors import InvalidAnswer, InvalidInput, TakenOver
from turnlog.log.logs import unknown
from turnlog.runtime import setup
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import equip
from turnlog.runtime.handoffs import has_input_guards
from turnlog.runtime.inputs import split_inputs
from turnlog.runtime.jobs import Jobs
from turnlog.runtime.reconciling import reconcile_orphans
from turnlog.runtime.scope import Scope
from turnlog.runtime.vetting import check_answer
from turnlog.runtime.writer import Writer
from turnlog.session.admission import Admission, admit
from turnlog.session.answering import AnswerIndex
from turnlog.session.answers import Answer, Deny, Pending, Resolve, is_implied
from turnlog.session.background import aside_entries, due_entries, handed_down
from turnlog.session.commands import Rewind, Submit
from turnlog.session.entries import TurnSetup
from turnlog.session.originals import marked
from turnlog.session.result import located
from turnlog.session.state import WITHDRAWN, State
from turnlog.session.steps import Restraint


class Intake(NamedTuple):
    """What a run is to do, and why it may call no model, if it may not."""

    admission: Admission
    restraint: Restraint | None = None


def is_withdrawn(scope: Scope) -> bool:
    """Whether the run's message has been withdrawn, and no answer has come with it."""
    if (key := scope.request.key) is None or scope.state.keys.get(key) != WITHDRAWN:
        return False
    return all(is_implied(each) for each in scope.inputs if isinstance(each, Answer))


async def take_in(writer: Writer, ctx: RunContext, jobs: Callable[[], Jobs]) -> Intake:
    """Decide on the scope's inputs and equip it, or raise. What needs no turn is staged here."""
    scope, request, state, where = ctx.scope, ctx.scope.request, writer.state, writer.key[:2]
    messages, answers = split_inputs(scope.inputs, request.by)
    if scope.inputs is not request.inputs:
        messages = marked(messages, request.inputs)
    if not (state.version or messages or answers):
        raise unknown(writer.key)
    if request.rewind is not None and request.key not in state.keys:
        await _rewind(writer, request.rewind, is_an_edit=bool(messages) and not answers)
    if scope.parent:
        writer.journal.stage_all(handed_down(scope.parent.state.turn.calls[writer.key.part], state))
    now = writer.journal.now()
    if request.sent_at is not None:
        now = min(now, request.sent_at)
    if not (messages or answers):
        writer.journal.stage_all(due_entries(state, now))

    def authorize(wait: Pending, answer: Answer) -> None:
        if request.authorize:
            request.authorize(located([wait], *where)[0], answer)

    submit = Submit(
        scope.lead.name, messages, answers, request.key, request.if_pending,
        scope.lead.fingerprint, vouched=scope.parent is not None, due=request.due,
        guarded=has_input_guards(scope.lead), earlier=request.earlier,
    )  # fmt: skip
    admission = admit(state, submit, now, where, authorize)
    if admission.aside or (state.background and not messages):
        await _see_to_the_background(writer, jobs(), admission)
        aside = AnswerIndex(admission.aside)
        rest = [answer for answer in answers if answer not in aside]
        submit = submit.replace(answers=rest, due=submit.due or bool(admission.aside))
        took_answers, admission = admission.aside, admit(state, submit, now, where, lambda *_: None)
        if took_answers and admission.action == "recall":
            admission = admission.replace(turn=0)
    if admission.action in ("recall", "keep", "give_up"):
        return Intake(admission)
    return await _prepare_turn(ctx, admission)


async def _rewind(writer: Writer, turn: int, *, is_an_edit: bool) -> None:
    if not is_an_edit:
        raise InvalidInput("rewind= needs a message, and cannot be used with an answer.")
    if writer.state.operator is not None:
        raise TakenOver(writer.state.operator)
    await writer.apply(Rewind(turn))


async def _see_to_the_background(writer: Writer, jobs: Jobs, admission: Admission) -> None:
    for answer in admission.aside:
        is_denied = isinstance(answer, Resolve) and not answer.happened
        if is_denied and await is_running(writer.logs, answer.id):
            raise InvalidAnswer(
                f"The call {answer.id} still runs, so it may yet happen. When it ends, it resolves "
                "itself. If its worker has died, try again once its lease has run out."
            )
    answers = AnswerIndex(admission.aside)
    for call in answers.named(writer.state.background.values()):
        pairs = [(wait, answer) for wait in call.pending for answer in answers.to(wait)]
        if any(not isinstance(answer, Deny) for _, answer in pairs):
            scope, lacking = await jobs.scope_of(call)
            if lacking:
                raise setup.refusal(lacking)
            for wait, answer in pairs:
                check_answer(scope.toolbox, wait, answer)
    await writer.write(aside_entries(writer.state, admission.aside, admission.now))
    await jobs.tend()


async def _prepare_turn(ctx: RunContext, admission: Admission) -> Intake:
    scope, state = ctx.scope, ctx.scope.state
    if admission.action == "resume" and admission.submit.messages and not admission.answers:
        setup.check_joins(scope.request, state.turn.setup)
    if stored := _stored_setup(state, admission):
        if lacking := setup.missing(scope.request, stored, scope.config.toolbox):
            is_denial = all(isinstance(answer, Deny) for answer in admission.answers)
            if admission.action == "retry" or not is_denial:
                raise setup.refusal(lacking)
            return Intake(admission.replace(setup=stored), Restraint(setup.stop_for(lacking)))
        scope.request = setup.restored(scope.request, stored, scope.config.toolbox)
    await equip(ctx)
    scope.model.check([said.message for said in admission.said])
    if admission.answers:
        answers = AnswerIndex(admission.answers)
        for wait in admission.waits:
            for answer in answers.to(wait):
                check_answer(scope.toolbox, wait, answer)
    if state.turn.status == "running":
        admission = admission.replace(found=await reconcile_orphans(scope, admission))
    if turn_setup := setup.setup_of(scope.request):
        admission = admission.replace(setup=turn_setup)
    return Intake(admission)


def _stored_setup(state: State, admission: Admission) -> TurnSetup | None:
    """The set-up that binds this run: its turn's, or that of what has woken the agent."""
    if admission.action in ("resume", "retry"):
        return state.turn.setup
    return None if admission.submit.messages else state.next_setup
