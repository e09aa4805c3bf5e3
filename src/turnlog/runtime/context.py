"""The engine's side of `Context`. Its methods that are not async work from a tool's thread too."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from copy import copy, deepcopy
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from turnlog.errors import InvalidInput, LimitReached
from turnlog.log.logs import read_all
from turnlog.log.requests import last_step
from turnlog.log.static import named_in
from turnlog.log.user_logs import UserLog, enlist
from turnlog.models.logged import LoggedRequest
from turnlog.models.protocol import Deltas, Reply, Request
from turnlog.runtime.hooks import Hook, chain
from turnlog.runtime.inputs import labels_of, name_of, notice_of, timer_of
from turnlog.runtime.middleware import Inputs, Next
from turnlog.runtime.recorder import RequestRecorder
from turnlog.runtime.resumable import Question, Steps, running_step
from turnlog.runtime.scope import ChildRun, Scope
from turnlog.session.entries import Compacted, Planned, Stopped, TimerChange, Unscheduled
from turnlog.session.events import ToolProgress
from turnlog.session.history import history
from turnlog.session.messages import Message, Usage
from turnlog.stores.protocol import Key
from turnlog.tools.context import Context
from turnlog.tools.gates import check_role
from turnlog.tools.output import split_output
from turnlog.tools.structured import OutputTool

# The `on_reasoning` hooks inside the one that is running.
_inner_hooks: ContextVar[Sequence[Hook]] = ContextVar("inner_hooks", default=())


class RunContext(Context[Any]):
    """A window on a run.

    Attributes:
        child: The run of the sub-agent that this context's call has begun.
        timers: What its call has set and dropped, to be stored with the call's outcome.
        plans: Each of those is stored at once too, as a plan that outlasts a crash.
        body_lingers: Its call was given up, and a thread of that still runs.
    """

    child: ChildRun | None = None
    plans = True
    body_lingers = False
    _stops_parents = _may_ask = False
    _steps: Steps | None = None

    def __init__(self, scope: Scope, call_id: str | None = None) -> None:
        self.scope, self.call_id = scope, call_id
        self.parent, self.store = scope.caller, scope.logs.store
        self.user, self.session = scope.key.user, scope.key.session
        self.timers: list[TimerChange] = []

    def for_parents(self) -> "RunContext":
        """The context for a parent's middleware, whose stop ends the turns above this one too."""
        ctx = copy(self)
        ctx._stops_parents = True
        return ctx

    @property
    def deps(self) -> Any:
        return self.scope.deps

    @property
    def agent(self) -> str:
        return self.scope.config.name

    @property
    def inputs(self) -> Inputs:
        return self.scope.inputs

    @property
    def replaying(self) -> bool:
        return self.scope.logs.logged_result is not None

    @property
    def state(self) -> dict[str, Any]:
        return self.scope.control.values

    @property
    def labels(self) -> dict[str, str]:
        return self.parent.labels if self.parent else self.scope.control.labels

    @property
    def tenant(self) -> dict[str, str]:
        return self.parent.tenant if self.parent else self.scope.control.tenant.copy()

    async def user_key(self, part: str) -> Key:
        return await enlist(self.store, self.user, UserLog(part, self.tenant))

    def label(self, /, **values: str | int) -> None:
        if self.parent:
            self.parent.label(**values)
        else:
            self.scope.control.label(labels_of(values))

    @property
    def messages(self) -> list[Message]:
        copies: dict[int, tuple[Message, Message]] = self.scope.memo.get(RunContext, {})
        kept, messages = {}, self.scope.state.messages
        for message in messages:  # a copy lasts while it is unchanged, so models encode it once
            pair = copies.get(id(message))
            if pair is None or pair[0] != pair[1]:
                pair = message, _own_copy(message)
            kept[id(message)] = pair
        self.scope.memo[RunContext] = kept
        return [kept[id(message)][1] for message in messages]

    @property
    def tool_names(self) -> list[str]:
        return list(self.scope.toolbox.tools)

    @property
    def terminal_tools(self) -> list[str]:
        tools = self.scope.toolbox.tools.values()
        return [each.name for each in tools if each.terminal and type(each) is not OutputTool]

    @property
    def usage(self) -> Usage:
        return self.scope.state.turn.usage

    @property
    def context_tokens(self) -> int:
        return self.scope.state.context_tokens

    @property
    def guards_stream(self) -> bool:
        hooks = self.scope.hooks
        return bool(hooks.output and self.scope.events.deltas) and hooks.hold != "reply"

    def stop(self, reason: str | None = None) -> None:
        self._end(Stopped("stopped", None if reason is None else str(reason)))

    def limit(self, reason: str, *, owner: object = None) -> NoReturn:
        self._end(Stopped("limit", str(reason), patient=True), owner)
        raise LimitReached(str(reason))

    def _end(self, stop: Stopped, owner: object = None) -> None:
        for scope in self.scope.lineage():
            is_reached = self._stops_parents if owner is None else scope.hooks.include(owner)
            if is_reached or scope is self.scope:
                scope.control.stop = scope.control.stop or stop

    def progress(self, message: Any, done: float | None = None, total: float | None = None) -> None:
        events, call = self.scope.events, self.scope.state.turn.calls.get(self.call_id or "")
        if events.deltas and call and not call.result:
            report = split_output(message)[0]
            events.emit(ToolProgress(call.id, call.id, call.request.name, report, done, total))

    def compact(self, summary: str, upto: int) -> None:
        self.scope.control.add(Compacted(int(upto), str(summary)))

    async def ask(self, request: Request) -> Reply:
        async def generate(request: Request) -> Reply:
            reply, usage = await recorder.generate(request, Deltas())
            self.scope.spend(usage)
            return reply

        async def with_retries(request: Request) -> Reply:
            send = chain(self.scope.hooks.model_call, self, generate)
            return await request.model.answer(request, send)

        recorder = RequestRecorder(self.scope, may_be_edited=True)
        try:
            return await self.reason(_inner_hooks.get(), with_retries, request)
        finally:
            recorder.close("answered")

    async def reason(
        self, hooks: Sequence[Hook], innermost: Next[Request, Reply], request: Request
    ) -> Reply:
        """Pass a request through these `on_reasoning` hooks, as their side requests will pass."""
        token = _inner_hooks.set(hooks[1:])
        try:
            if not hooks:
                return await innermost(request)
            reply: Reply = await hooks[0](self, request, partial(self.reason, hooks[1:], innermost))
            return reply
        finally:
            _inner_hooks.reset(token)

    async def schedule(
        self,
        text: str,
        *,
        after: float | timedelta,
        key: str | None = None,
        unless_reply: bool = False,
    ) -> str:
        if key is None and self.call_id and not running_step(self.call_id):
            key = f"{self.call_id}_{len(self.timers) + 1}"  # the same, should the call run again
        root = self.scope.root
        [notice] = await root.screen(root, [notice_of(text)])
        return await self._set(timer_of(notice, after, key, unless_reply, root.control.now()))

    async def unschedule(self, key: str) -> None:
        await self._set(Unscheduled(name_of("key", key)))

    async def _set(self, change: TimerChange) -> str:
        control = self.scope.root.control
        if not self.call_id:
            control.add(change)
            return change.key
        (running_step(self.call_id) or self).timers.append(change)
        call = self.scope.state.turn.calls.get(self.call_id)
        if self.plans and call and call.phase == "started" and control.commits:
            await control.record(Planned(call.id, change))
        return change.key

    async def step(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        return await self._resumable("ctx.step").step(name, function, args, self._step_lingers)

    async def input(
        self,
        prompt: str,
        type: Any = str,
        *,
        role: str | None = "user",
        expires_in: float | None = None,
        remind_after: float | None = None,
    ) -> Any:
        check_role(role)
        question = Question(str(prompt), expires_in=expires_in, remind_after=remind_after)
        return self._resumable("ctx.input").input(question, type, role)

    def allow_questions(self) -> list[Any]:
        self._may_ask, call = True, self.scope.state.turn.calls.get(self.call_id or "")
        return [deepcopy(step.value) for step in call.steps.values() if step.done] if call else []

    def _resumable(self, what: str) -> Steps:
        call = self.scope.state.turn.calls.get(self.call_id or "")
        is_allowed = call and call.start and (call.start.resumable or self._may_ask)
        if not (call and is_allowed and call.phase == "started"):
            raise InvalidInput(f"{what} works only in the body of a tool with resumable=True.")
        self._steps = self._steps or Steps(
            call, self.scope.control, self.scope.root.control, self.timers
        )
        return self._steps

    def outlived_by(self, thread: Callable[[], Awaitable[Any]], *, is_body: bool = True) -> None:
        if call := self.scope.state.turn.calls.get(self.call_id or ""):
            self.body_lingers = True
            self.scope.linger(self.scope, call, thread, is_body)

    def _step_lingers(self, thread: Callable[[], Awaitable[Any]]) -> None:
        self.outlived_by(thread, is_body=False)

    async def history(self) -> list[Message]:
        version, staged = self.scope.state.version, deepcopy(self.scope.control.staged)
        stored = await read_all(self.store, self.scope.key)
        is_behind = len(stored) == version - len(staged)
        return history([*stored, *staged] if is_behind else stored)

    async def last_request(self) -> LoggedRequest | None:
        entries = await read_all(self.store, self.scope.key)
        return last_step(entries, await named_in(self.store, entries))


def _own_copy(message: Message) -> Message:
    """The message, sharing nothing with the fold that could be changed."""
    is_immutable = message.role != "tool" and not any(
        getattr(block, "opaque", None) for block in message.content
    )
    return message if is_immutable else deepcopy(message)
