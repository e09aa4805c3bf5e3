"""The steps and questions of a resumable tool, whose body is entered again and again."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, NamedTuple, get_type_hints

from turnlog.errors import InvalidInput
from turnlog.runtime.scope import Control
from turnlog.session.entries import Stepped, TimerChange
from turnlog.session.result import copied
from turnlog.session.state import Call
from turnlog.threads import in_thread
from turnlog.tools.output import as_json
from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import resolved


class RunningStep(NamedTuple):
    """A step whose function runs. Its timers are stored as it ends, since it will not run again."""

    call_id: str
    timers: list[TimerChange]


_running: ContextVar[RunningStep | None] = ContextVar("running_step", default=None)


def running_step(call_id: str | None) -> RunningStep | None:
    """The step of this call that the caller is inside, if any."""
    step = _running.get()
    return step if step and step.call_id == call_id else None


class Question(Suspend):
    """The call waits for a value that fits `schema`. `key` names the question within the call."""

    key: str
    schema: dict[str, Any]
    role: str | None


class Steps:
    """One entry into a body. A name that comes up again, as in a loop, is a further step."""

    def __init__(
        self, call: Call, control: Control, root: Control, timers: list[TimerChange]
    ) -> None:
        self._call, self._control, self._root, self._timers = call, control, root, timers
        self._seen = Counter[tuple[str, str]]()

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        given_up: Callable[[Callable[[], Awaitable[Any]]], object],
    ) -> Any:
        """The step's value: from the log, or else by running it between two commits."""
        if not (isinstance(name, str) and callable(function)):
            raise InvalidInput("ctx.step takes a name, then a function that is not yet called.")
        call, key = self._call, self._key("step", name)
        if key not in call.steps:
            await self._control.record(Stepped(call.id, key))
            token = _running.set(running := RunningStep(call.id, []))
            try:
                if inspect.iscoroutinefunction(function):
                    value = await function(*args)
                else:
                    value = await resolved(await in_thread(lambda: function(*args), given_up))
            except (OutcomeUnknown, asyncio.CancelledError):
                self._timers += running.timers  # the step has no end, so they go with the call's
                raise
            except Exception as error:
                told = str(error) if isinstance(error, ToolError) else None
                failure = told or f"The step {name} failed with {type(error).__name__}."
                await self._end(running, Stepped(call.id, key, True, error=failure))
                raise
            finally:
                _running.reset(token)
            await self._end(running, Stepped(call.id, key, True, as_json(value)))
        step = call.steps[key]
        if step.error is not None:
            raise ToolError(step.error)
        return _as_annotated(function, copied(step.value))

    def input(self, question: Question, kind: Any, role: str | None) -> Any:
        """The answer, if the question has had a valid one. Otherwise the call waits."""
        from turnlog.tools.schema import Shape  # loads pydantic, which `import turnlog` spares

        shape = None if isinstance(kind, dict) else Shape(kind)
        question.key, question.role = self._key("input", _digest(question.reason or "")), role
        question.schema = shape.schema if shape else kind
        if question.key not in self._call.inputs:
            raise question
        answer = copied(self._call.inputs[question.key])
        try:
            return shape.read(answer) if shape else answer
        except ToolError as error:  # a check of the type's own, which its schema cannot state
            question.reason = f"{question.reason} ({error})"
            raise question from None

    async def _end(self, step: RunningStep, entry: Stepped) -> None:
        for timer in step.timers:
            if self._root is self._control:
                self._control.add(timer)
            else:  # a sub-agent's timers belong to the session's own log
                await self._root.record(timer)
        await self._control.record(entry)

    def _key(self, kind: str, name: str) -> str:
        if running_step(self._call.id):
            raise InvalidInput(f"ctx.{kind} cannot be used inside a step, which runs only once.")
        self._seen[kind, name] += 1
        return name if (n := self._seen[kind, name]) == 1 else f"{name} (#{n})"


def _digest(prompt: str) -> str:
    """Names a question without its words, which the guards have yet to see."""
    return blake2b(prompt.encode(errors="replace"), digest_size=8).hexdigest()


def _as_annotated(function: Callable[..., Any], value: Any) -> Any:
    from turnlog.tools.schema import Shape

    with suppress(ToolError, InvalidInput, KeyError, NameError, TypeError):
        return Shape(get_type_hints(function)["return"]).read(value)
    return value
