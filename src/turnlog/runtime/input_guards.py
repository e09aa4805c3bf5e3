"""`on_input`: a message or an answer passes it before it is stored anywhere."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from turnlog.errors import InvalidAnswer, InvalidInput, TurnlogError
from turnlog.runtime.atoms import Atom, atoms_in, each_atom, text_of
from turnlog.runtime.context import RunContext
from turnlog.runtime.hooks import chain
from turnlog.runtime.inputs import message_of, split_inputs
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.scope import Control, Scope
from turnlog.session.answers import Answer, Deny, Provide, answers_to, is_implied
from turnlog.session.calls import fingerprint
from turnlog.session.messages import Message, Text, with_text
from turnlog.session.originals import with_output
from turnlog.session.state import State
from turnlog.tools.output import as_json
from turnlog.tools.tool import resolved

logger = logging.getLogger("turnlog")


# The session whose `on_agent` is running. What that appends or steers there is its own doing.
within_on_agent: ContextVar[tuple[str, str] | None] = ContextVar("on_agent", default=None)


async def guard_inputs(ctx: RunContext, inputs: Inputs) -> Inputs:
    """A run's inputs as `on_input` leaves them. If it has stopped the run, none."""
    guarded: list[Any] = []
    for item in inputs:
        if not isinstance(item, Answer):
            before = message_of(item)
            if (after := await _guard_message(ctx, before)) is None:
                if _goes_on_without(ctx, before):
                    continue
                return ()
            if after != before:
                is_text = isinstance(item, str) and after.content == (Text(after.text),)
                item = after.text if is_text else after
        elif isinstance(item, Provide) and _may_answer_a_question(ctx.scope.state, item):
            item = await _guard_answer(ctx, item.replace(output=as_json(item.output)))
            if ctx.scope.control.stop:
                return ()
        elif isinstance(item, Deny) and item.reason and not is_implied(item):
            item = item.replace(reason=await _reason_for_denial(ctx.scope, str(item.reason)))
        guarded.append(item)
    return tuple(guarded)


def _goes_on_without(ctx: RunContext, message: Message) -> bool:
    """Lift a guard's stop if it is only for a message that came along with a later one."""
    control = ctx.scope.control
    is_earlier = message.id in (ctx.scope.request.earlier or ())
    if is_earlier and control.stop and control.stop.reason == "stopped":
        control.stop = None
    return control.stop is None


async def _reason_for_denial(scope: Scope, reason: str) -> str | None:
    """A denial always settles its wait, so it goes without a reason that does not pass."""
    with _apart(scope) as ctx:
        try:
            return await _said(ctx, reason) or None
        except Exception:
            logger.exception("A guard failed on the reason for a denial, which is left out")
            return None


def _may_answer_a_question(state: State, answer: Provide) -> bool:
    """With no wait to go by, it may repeat an answer that the guards had changed."""
    kinds = [wait.kind for wait in state.pending if answers_to(wait, answer)]
    if kinds:
        return kinds == ["input"]
    return fingerprint(split_inputs([answer], None)[1][0]) not in state.answers


async def _said(ctx: RunContext, text: str) -> str:
    guarded = None if ctx.scope.control.stop else await _guard_message(ctx, message_of(text))
    return guarded.text if guarded else ""


async def _guard_answer(ctx: RunContext, answer: Provide) -> Provide:
    """What the question itself offers passes as it is. No label can stand for a key or a number."""
    schemas = [wait.schema for wait in ctx.scope.state.pending if answers_to(wait, answer)]
    offered = set(atoms_in(schemas))

    async def guard(atom: Atom, is_text: bool) -> Atom:
        if atom in offered:
            return atom
        if is_text:
            return await _said(ctx, text_of(atom))
        text = text_of(atom)  # with no question that waits, nothing will be stored
        if schemas and text not in await _said(ctx, text) and not ctx.scope.control.stop:
            raise InvalidAnswer(
                "A guard would change a number or a key in this answer, so the answer was not "
                "stored. The question still waits."
            )
        return atom

    return with_output(answer, await each_atom(answer.output, guard))


class Blocked(InvalidInput):
    """A guard has blocked a message that begins no turn, for this `reason`."""

    def __init__(self, reason: str | None) -> None:
        super().__init__(f"A guard blocked the message{f': {reason}' if reason else '.'}")
        self.reason = reason


async def screen(scope: Scope, messages: list[Message]) -> list[Message]:
    """Messages that begin no turn, as the guards leave them. A stop blocks them, and no turn."""
    if not scope.hooks.sees_input:
        return messages
    passed: list[Message] = []
    with _apart(scope) as ctx:
        for message in messages:
            guarded = await _guard_message(ctx, message)
            passed += await _shown_to_on_agent(ctx, guarded) if guarded else []
            if (stop := ctx.scope.control.stop) and not _goes_on_without(ctx, message):
                raise Blocked(stop.detail)
    return passed


@contextmanager
def _apart(scope: Scope) -> Iterator[RunContext]:
    """A context for guards in which a stop ends no turn. What they spend still counts."""
    control = Control(scope.state)
    control.tenant = scope.control.tenant  # which a first turn has yet to store
    try:
        yield RunContext(scope.detached(scope.state, control))
    finally:
        if control.unbooked:
            scope.spend(control.unbooked)


async def _guard_message(ctx: RunContext, message: Message) -> Message | None:
    for hook in ctx.scope.hooks.input:
        given = await resolved(hook(ctx, message))
        if ctx.scope.control.stop:
            return None
        if isinstance(given, str):
            given = message.replace(content=with_text(message.content, given))
        if not isinstance(given, Message):
            raise TurnlogError(
                f"on_input returned a {type(given).__name__}. Return the message, or call "
                "ctx.stop() to block it."
            )
        if given.role != message.role:
            raise InvalidInput(f"A guard cannot make a {message.role}'s message a {given.role}'s.")
        message = message_of(given.replace(id=message.id, by=message.by))
    return message


class _Reached(BaseException):
    """Unwinds `on_agent` from its `next`, since no turn follows."""


async def _shown_to_on_agent(ctx: RunContext, message: Message) -> list[Message]:
    guards, reached = ctx.scope.hooks.input_guards, []
    if not guards or message.role == "assistant" or within_on_agent.get() == ctx.scope.key[:2]:
        return [message]

    async def capture(inputs: Inputs) -> Any:
        reached.append(inputs)
        raise _Reached

    token = within_on_agent.set(ctx.scope.key[:2])
    try:
        with suppress(_Reached):
            await chain(guards, ctx, capture)((message,))
    finally:
        within_on_agent.reset(token)
    if not (reached or ctx.scope.control.stop):
        raise TurnlogError("on_agent returned without calling `next`. Call ctx.stop() first.")
    return split_inputs(reached[0], None)[0] if reached else []
