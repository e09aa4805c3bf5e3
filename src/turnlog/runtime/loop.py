"""The loop: do what `next_step` says, until it says to finish."""

import asyncio
from collections.abc import Callable
from copy import deepcopy
from typing import Any, assert_never

from turnlog.errors import InvalidInput
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import equip
from turnlog.runtime.holds import held_back, last_check
from turnlog.runtime.jobs import Jobs
from turnlog.runtime.lingering import outlast, report_late
from turnlog.runtime.model_step import ModelStep
from turnlog.runtime.reconciling import reconcile_later
from turnlog.runtime.supervisor import Supervisor
from turnlog.runtime.tool_call import ToolCallRunner
from turnlog.runtime.writer import Writer
from turnlog.session import steps
from turnlog.session.answers import Unresolved
from turnlog.session.background import resolving
from turnlog.session.entries import HandedOff, Settled, Stopped
from turnlog.session.messages import ToolResult
from turnlog.session.state import Call
from turnlog.session.steps import TAKEN_OVER
from turnlog.tools.tool import resolved


class Loop:
    """Takes one run's steps. A commit may bring a cancel or a message, and so a new decision.

    Attributes:
        restraint: Why it may call no model, if its caller lacks the turn's set-up.
        has_answers: This run was given answers, so their calls run even during a takeover.
        returned: A terminal call's id, and the very object that its tool returned.
    """

    restraint: steps.Restraint | None = None
    has_answers = False
    returned: tuple[str, Any] | None = None
    _reviewed = -1  # the step whose results `after_acting` has seen
    _unreconciled: tuple[Unresolved, ...] = ()  # to be looked into before the model is asked

    def __init__(
        self, writer: Writer, supervisor: Supervisor, ctx: RunContext, jobs: Callable[[], Jobs]
    ) -> None:
        self._jobs = jobs
        self._writer, self._supervisor, self._ctx, self._scope = writer, supervisor, ctx, ctx.scope

    async def run(self) -> steps.Finish:
        """Take the turn as far as it goes, and say how it ends. The caller may have to end it."""
        supervisor, scope, state = self._supervisor, self._scope, self._scope.state
        session = scope.root.state  # whose takeover silences its sub-agents too
        if state.unresolved:
            self._unreconciled = tuple(state.unresolved.values())
        while True:
            supervisor.stage_requests()
            turn, restraint = state.turn, self.restraint
            if session.operator is not None and not restraint:
                restraint = steps.Restraint(Stopped("stopped", TAKEN_OVER), self.has_answers)
            reviewed = not scope.hooks.after_acting or self._reviewed == turn.steps
            match step := steps.next_step(turn, scope.config.limits, reviewed, restraint):
                case steps.CallModel() | steps.RunCalls() if scope.speaker != state.speaker:
                    await supervisor.supervise(equip, [self._ctx])
                case steps.CallModel() if scope.speaker and scope.speaker != scope.config.name:
                    self._writer.journal.stage(HandedOff(scope.lead.name, back=True))  # it is gone
                case steps.CallModel() if self._unreconciled:
                    if await supervisor.commit():
                        calls, self._unreconciled = self._unreconciled, ()
                        await supervisor.supervise(self._reconcile, calls)
                case steps.CallModel():
                    if scope.parent and self._out_of_tokens():
                        supervisor.halt(Stopped("limit", "token budget"))
                    elif await supervisor.commit():
                        await supervisor.supervise(self._ask_model, [ModelStep(self._ctx)])
                case steps.RunCalls():
                    await self._run_calls(step.calls)
                case steps.Finish():
                    if turn.stop or await self._ends(step) or await supervisor.read_inbox():
                        return step
                case steps.Write():
                    await self._writer.write(step.entries)
                case steps.Review():
                    if await supervisor.commit():
                        self._reviewed = turn.steps
                        await supervisor.supervise(self._review, [step.results])
                case _:
                    assert_never(step)

    async def _ends(self, finish: steps.Finish) -> bool:
        """Try to end the turn here, unless `on_agent` has yet to have its say."""
        return not self._scope.hooks.agent and await self._supervisor.end_unless_mail(finish)

    def _out_of_tokens(self) -> bool:
        return any(each.config.limits.spent(each.state.turn) for each in self._scope.lineage())

    async def _ask_model(self, step: ModelStep) -> None:
        self._writer.journal.stage_all(await step.run())

    async def _reconcile(self, unknown: Unresolved) -> None:
        entry = await reconcile_later(self._scope, unknown)
        if entry and unknown.id in self._scope.state.unresolved:
            self._writer.journal.stage(resolving(self._scope.state, entry))

    async def _run_calls(self, calls: list[Call]) -> None:
        """With no middleware in between, a reply and the starts of its calls share one append."""
        supervisor, journal, scope = self._supervisor, self._writer.journal, self._scope
        state, turn, is_replay = scope.state, scope.state.turn, scope.logs.logged_hold
        if (scope.hooks.acting or is_replay) and not await supervisor.commit():
            return
        runners = [ToolCallRunner(scope, call) for call in calls]
        begin_at_once = False not in [runner.prepare() for runner in runners]
        has_doubts = state.background or state.unresolved or turn.cut_off or turn.crashes
        if has_doubts or scope.parent or is_replay:
            begin_at_once &= not await self._hold_back(runners)
            if supervisor.halted:
                return
        if begin_at_once:
            journal.stage_all([runner.started() for runner in runners])
            await supervisor.commit(busy=True)
        else:
            check = last_check(scope, journal)
            for runner in runners:
                runner.last_check = check
        if not supervisor.halted:
            await supervisor.supervise(self._run_call, runners)
        for runner in runners if supervisor.halted else ():
            if runner.task:
                outlast(self._scope, runner.call, runner.task)

    async def _hold_back(self, runners: list[ToolCallRunner]) -> bool:
        """Skip the calls that would repeat one that was cut off. Returns whether there are any."""
        attempts = [attempt for runner in runners if (attempt := runner.attempt)]
        held = await held_back(self._scope, self._writer.journal, attempts)
        for runner in runners:
            if why := held.get(runner.call.id):
                runner.skip(why)
        return bool(held)

    async def _run_call(self, runner: ToolCallRunner) -> None:
        call, journal, runner.task = runner.call, self._writer.journal, asyncio.current_task()
        if runner.goes_to_background:
            await self._jobs().defer(call)
        elif (outcome := await runner.run()) is None:
            pass
        elif call.result or journal.closed:  # it outlived a cancel, and was settled without it
            report_late(self._scope, outcome, runner.sequels(outcome))
        elif call.child and isinstance(outcome, Settled) and not runner.has_child:
            await self._writer.write([outcome])  # an earlier run left its sub-agent open
        else:
            try:
                journal.stage(outcome)
            except (InvalidInput, RecursionError) as error:
                journal.stage(outcome := runner.unstorable(error) or outcome)
            journal.stage_all(runner.sequels(outcome))
            if runner.returned:
                self.returned = (call.id, *runner.returned)

    async def _review(self, results: list[ToolResult]) -> None:
        for hook in self._scope.hooks.after_acting:
            await resolved(hook(self._ctx, deepcopy(results)))
