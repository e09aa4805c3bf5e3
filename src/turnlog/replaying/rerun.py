"""One stored turn, run again: the log stands in for the tools, the approvers and the user."""

import asyncio
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from turnlog.errors import ModelError
from turnlog.log.cache import Folded, digest
from turnlog.replaying.matching import Difference, Matcher, cut, spelled
from turnlog.replaying.recording import RecordedCall, Recording
from turnlog.replaying.scratch import LOG_ID, Scratch, ScratchLogs, StoredSession
from turnlog.runtime import setup
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.holds import was_held_back
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.turn import TurnRunner
from turnlog.runtime.writer import writing
from turnlog.session import entries as e
from turnlog.session.answers import Answer, Pending, Provide
from turnlog.session.messages import ToolResult
from turnlog.session.prompts import result_text
from turnlog.session.result import Result, copied
from turnlog.tools.context import Context
from turnlog.tools.signals import Suspend

LEASE_SECONDS = 3600.0  # nobody else has the scratch store

_RAN = ("ok", "error", "unknown")


class Rerun:
    """Runs a recording under an agent's configuration, up to its first difference.

    Attributes:
        entries: What the replay has written, up to there.
        spending: All of its entries that hold usage.
        text: What the agent said in the end.
    """

    difference: Difference | None = None
    text = ""
    _runner: TurnRunner
    _is_over = False

    def __init__(
        self,
        config: AgentConfig,
        source: StoredSession,
        recording: Recording,
        ignored: Collection[str],
    ) -> None:
        self.entries: list[e.Entry] = []
        self.spending: list[e.Entry] = []
        self._config, self._key, self._recording = config, source.key, recording
        self._matcher = Matcher(recording.calls.values(), ignored)
        self._open: dict[str, RecordedCall] = {}  # by the ids that the replay gave them
        self._ids: dict[str, str] = {}  # those ids, by the logged ones
        self._deferred: dict[str, RecordedCall] = {}  # until their first move
        self._served: set[str] = set()
        self._answers = {call: deque(call.answers) for call in recording.calls.values()}
        self._unsaid = deque(recording.interjections)
        self._labels = recording.labels.copy()
        self._written_at: dict[str, int] = {}  # for each name in `ctx.state`, a place in the turn
        self._store = Scratch(source, recording.position, self._committed)
        self._logs = logs = ScratchLogs(self._store, LEASE_SECONDS, 0, 0)
        logs.logged_result, logs.logged_hold = self._logged_result, self._logged_hold
        if recording.position:
            last = digest(source.entries[recording.position - 1])
            self._logs.cache.put(self._key, Folded(LOG_ID, recording.past(), last=last))

    async def run(self) -> None:
        """Replay the turn.

        Raises:
            ModelError: The provider refuses the key, as it would in every other turn.
        """
        inputs: Inputs | None = self._recording.inputs
        try:
            while inputs is not None:
                result = await self._run(inputs)
                inputs = None if self._is_over else await self._next_inputs(result)
        except Exception as error:
            if isinstance(error, ModelError) and error.kind in ("auth", "quota"):
                raise
            cause = error.kind if isinstance(error, ModelError) else type(error).__name__
            detail = error.message if isinstance(error, ModelError) else str(error)
            self._end(Difference(f"The turn fails ({cause})", cut(detail, 300)))
        else:
            self.text = result.text
            if not self._is_over:
                self._end(self._other_ending(result))

    async def _run(self, inputs: Inputs) -> Result[Any]:
        request = RunRequest(inputs, if_pending="queue")
        if stored := self._recording.began.setup:  # the model is the new agent's, whatever it was
            request = replace(setup.restored(request, stored, self._config.toolbox), model=None)
        replies = sum(isinstance(entry, e.Replied) for entry in self.entries)
        self._logs.labels = self._labels.pop(replies, ())
        self._runner = runner = TurnRunner(self._config, self._logs, self._key, request)
        try:
            return await asyncio.shield(runner.outcome)
        except asyncio.CancelledError:
            await runner.cancelled()
            raise

    def _end(self, difference: Difference | None) -> None:
        if not self._is_over:
            self._is_over, self.difference = True, difference
            self._runner.cancel()

    # Following what the replay writes

    def _committed(self, entries: list[e.Entry]) -> None:
        self.spending += entries
        for entry in entries:
            if self._is_over:
                return
            self.entries.append(entry)
            if isinstance(entry, e.Replied):
                self._match(entry)
            elif isinstance(entry, e.Settled):
                self._compare(entry.result)
            elif isinstance(entry, e.Deferred):
                self._defer(entry)
            elif isinstance(entry, e.Started | e.Waited) and entry.id in self._deferred:
                self._compare_gates(entry)
        if not self._is_over and self._logs.journal.state.turn.status == "running":
            self._interject()

    def _interject(self) -> None:
        """Stage what came from outside, once the replay has got as far as the log had then."""
        made = len(self._ids)
        settled = made - len(self._open)
        while self._unsaid and not (due := self._unsaid[0]).follows_ending:
            if due.calls > made or due.results > settled:
                return
            self._stage(self._unsaid.popleft().entry)

    def _stage(self, entry: e.Said | e.Resolved) -> None:
        journal = self._logs.journal
        if isinstance(entry, e.Said):
            journal.stage(entry.replace(key=None, resolved=None))
        elif (id := self._ids.get(entry.answer.id, entry.answer.id)) in journal.state.unresolved:
            journal.stage(entry.replace(answer=entry.answer.replace(id=id)))

    def _match(self, reply: e.Replied) -> None:
        for call in reply.message.calls:
            match self._matcher.match(call, self._runner.tools):
                case Difference() as difference:
                    return self._end(difference)
                case logged:
                    self._open[call.id], self._ids[logged.request.id] = logged, call.id
        return None

    def _compare(self, result: ToolResult) -> None:
        """A call may be settled without the log: by a gate, a middleware or a changed schema."""
        logged = self._open.pop(result.id)
        before = logged.result
        is_as_before = before and before.status == result.status and not logged.passed
        if not (result.id in self._served or is_as_before or self._was_cut_short(logged)):
            fate = "now fails" if result.status == "error" else f"is now {result.status}"
            self._end(Difference(f"`{result.name}` {fate}", cut(result_text(result), 300)))
        self._end_with_the_log()

    def _defer(self, entry: e.Deferred) -> None:
        self._deferred[entry.id] = logged = self._open.pop(entry.id)
        if not (logged.deferred or self._was_cut_short(logged)):
            how = "now runs in the background" if logged.passed else "would now run"
            self._end(Difference(f"`{entry.name}` {how}", spelled(logged.request)))

    def _compare_gates(self, entry: e.Started | e.Waited) -> None:
        """A background call is followed as far as its first gate. The rest is a later turn's."""
        logged = self._deferred.pop(entry.id)
        call, was_asked = logged.request, logged.at_gate or bool(logged.answers)
        is_asked = isinstance(entry, e.Waited) and entry.kind == "approval"
        if is_asked != was_asked and logged.deferred:
            how = "now waits for approval" if is_asked else "no longer waits for approval"
            self._end(Difference(f"`{call.name}` {how}", spelled(call)))
        self._end_with_the_log()

    def _end_with_the_log(self) -> None:
        """Where a turn was cut short, there is nothing more to compare with."""
        recording = self._recording
        is_last = (
            not (self._open or self._deferred or self._matcher.left)
            and recording.replies[-1].message.calls
        )
        if is_last and recording.ending is None:
            self._end(None)

    def _was_cut_short(self, logged: RecordedCall) -> bool:
        is_last = logged.request in self._recording.replies[-1].message.calls
        is_open = logged.result is None or logged.result.status in ("cancelled", "skipped")
        return self._recording.ending is None and is_last and is_open and not logged.deferred

    # In place of the tools

    def _logged_result(self, ctx: Context[Any]) -> ToolResult:
        """The one way by which a call gets a result. It waits if the log has none from a body."""
        logged = self._open[ctx.call_id or ""]
        self._repeat_effects(ctx, logged)
        if not (logged.passed and logged.result and logged.result.status in _RAN):
            raise Suspend
        self._served.add(ctx.call_id or "")
        return logged.result

    def _logged_hold(self, id: str) -> str | None:
        """Background work does not run here, so only the log knows which calls it held back."""
        logged = self._open.get(id)
        if logged and logged.result and was_held_back(logged.result) and not self._answers[logged]:
            return logged.result.reason
        return None

    def _repeat_effects(self, ctx: Context[Any], logged: RecordedCall) -> None:
        for place, effect in logged.effects:
            if isinstance(effect, e.Stopped):
                ctx.stop(effect.detail)
            elif isinstance(effect, e.Labeled):
                ctx.label(**effect.values)
            else:
                for name in (*effect.values, *effect.removed):
                    if self._written_at.get(name, -1) < place:  # calls may come in another order
                        self._written_at[name] = place
                        ctx.state.pop(name, None)
                        if name in effect.values:
                            ctx.state[name] = copied(effect.values[name])

    # In place of the people

    async def _next_inputs(self, result: Result[Any]) -> Inputs | None:
        """What came from outside after a run that ended so, or `None` if nothing did."""
        if result.reason == "suspended":
            return await self._answers_to([w for w in result.pending if not w.background])
        unsaid, has_ended = self._unsaid, result.reason in ("completed", "terminal_tool")
        if not (has_ended and unsaid and unsaid[0].follows_ending):
            return None
        if (replies := unsaid[0].replies) == len(self._recording.replies):
            return None
        async with writing(self._logs, self._key):  # the rest is a turn of its own here
            while unsaid and unsaid[0].replies == replies:
                self._stage(unsaid.popleft().entry)
        return ()

    async def _answers_to(self, waits: list[Pending]) -> list[Answer] | None:
        answers: list[Answer] = []
        results: list[ToolResult] = []
        for wait in waits:
            match self._outcome_of(wait, self._open[wait.call_id]):
                case Difference() as difference:
                    self._end(difference)
                    return None
                case ToolResult() as result:
                    results.append(result.replace(id=wait.call_id))
                case answer if answer:
                    answers.append(answer.replace(id=wait.id))
        if results:  # no answer gives these, such as `expired`
            async with writing(self._logs, self._key) as writer:
                writer.journal.stage_all(map(e.Settled, results))
        return answers if (answers or results) and not self._is_over else None

    def _outcome_of(
        self, wait: Pending, logged: RecordedCall
    ) -> Answer | ToolResult | Difference | None:
        """How a wait ended in the log; `None` if it never did."""
        call = logged.request
        if logged.deferred:
            return Difference(f"`{call.name}` no longer runs in the background", spelled(call))
        if wait.kind == "approval":
            if answers := self._answers[logged]:
                return answers.popleft()
            if logged.passed or not (logged.at_gate or self._was_cut_short(logged)):
                return Difference(f"`{call.name}` now waits for approval", spelled(call))
        elif not (logged.passed or self._was_cut_short(logged)):
            why = logged.result.status if logged.result else "waiting for approval"
            return Difference(f"`{call.name}` would now run", f"{spelled(call)} was {why}")
        self._served.add(wait.call_id)
        if (result := logged.result) and result.status in ("ok", "error"):
            return Provide(wait.id, result.output, result.status == "error", media=result.media)
        return result

    def _other_ending(self, result: Result[Any]) -> Difference | None:
        if left := self._matcher.left:
            call = left[0].request
            how = (
                "is called less often" if call.name in self._matcher.made else "is no longer called"
            )
            return Difference(f"`{call.name}` {how}", spelled(call))
        before = self._recording.ending
        if before and before.reason != result.reason:
            group = f"The turn ends as `{result.reason}`, not `{before.reason}`"
            return Difference(group, result.stop_reason or "")
        return None
