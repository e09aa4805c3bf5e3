"""Guards: `on_input` before a message is stored, and `on_output` before text is read."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from turnlog.errors import InvalidAnswer, InvalidInput, TurnlogError
from turnlog.runtime.context import RunContext
from turnlog.runtime.hooks import chain
from turnlog.runtime.inputs import message_of, split_inputs
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.scope import Control, Scope
from turnlog.session.answers import MOVED_ON, Answer, Deny, Provide, answers_to
from turnlog.session.calls import fingerprint
from turnlog.session.entries import Settled
from turnlog.session.messages import Block, Message, Source, Text, Thinking, ToolCall, with_text
from turnlog.session.originals import with_output
from turnlog.session.state import Call, State
from turnlog.session.text import to_json, valid_text
from turnlog.streaming.attempts import TEXT, THINKING
from turnlog.streaming.sentences import GuardQueue
from turnlog.tools.arguments import decoded
from turnlog.tools.output import as_json
from turnlog.tools.tool import Tool, resolved

logger = logging.getLogger("turnlog")

Atom = str | int | float
_ATOMS = (str, int, float)

# The session whose `on_agent` is running. What that appends or steers there is its own doing.
within_on_agent: ContextVar[tuple[str, str] | None] = ContextVar("on_agent", default=None)


async def guard_inputs(ctx: RunContext, inputs: Inputs) -> Inputs:
    """A run's inputs as `on_input` leaves them. If it has stopped the run, none."""
    guarded: list[Any] = []
    for item in inputs:
        if not isinstance(item, Answer):
            before = message_of(item)
            if (after := await _guard_message(ctx, before)) is None:
                return ()
            if after != before:
                is_text = isinstance(item, str) and after.content == (Text(after.text),)
                item = after.text if is_text else after
        elif isinstance(item, Provide) and _may_answer_a_question(ctx.scope.state, item):
            item = await _guard_answer(ctx, item.replace(output=as_json(item.output)))
            if ctx.scope.control.stop:
                return ()
        elif isinstance(item, Deny) and item.reason and item.reason != MOVED_ON:
            item = item.replace(reason=await _reason_for_denial(ctx.scope, str(item.reason)))
        guarded.append(item)
    return tuple(guarded)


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
    offered = set(_atoms(schemas))

    async def guard(atom: Atom, is_text: bool) -> Atom:
        if atom in offered:
            return atom
        if is_text:
            return await _said(ctx, _text_of(atom))
        text = _text_of(atom)  # with no question that waits, nothing will be stored
        if schemas and text not in await _said(ctx, text) and not ctx.scope.control.stop:
            raise InvalidAnswer(
                "A guard would change a number or a key in this answer, so the answer was not "
                "stored. The question still waits."
            )
        return atom

    return with_output(answer, await _each_atom(answer.output, guard))


async def _each_atom(value: Any, guard: Callable[[Atom, bool], Awaitable[Atom]]) -> Any:
    """A JSON value with its texts, keys and numbers guarded. `guard` is told which are texts."""
    if isinstance(value, dict):
        return {
            await guard(key, False) if key.strip() else key: await _each_atom(item, guard)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [await _each_atom(item, guard) for item in value]
    return await guard(value, isinstance(value, str)) if type(value) in _ATOMS else value


def _atoms(schema: Any) -> Iterator[Atom]:
    """The names, choices and bounds in a schema."""
    if isinstance(schema, dict):
        yield from schema
        schema = [*schema.values()]
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from _atoms(item)
    elif type(schema) in _ATOMS:
        yield schema


def _text_of(atom: Atom) -> str:
    return atom if isinstance(atom, str) else str(atom).removesuffix(".0")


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
            if stop := ctx.scope.control.stop:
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


class OutputGuard:
    """`on_output`, for all that one step says.

    Attributes:
        blocked: A guard has stopped the turn, and nothing more passes.
    """

    def __init__(self, ctx: RunContext) -> None:
        self.blocked = False
        self._ctx = ctx
        self._passed: set[str] = set()  # what earlier readings of the reply let through
        self._passing: set[str] = set()

    def queue(self) -> GuardQueue:
        """A way through the guards, for one more reading of the step's reply."""
        self._passed |= self._passing
        return GuardQueue(self._guard, self._ctx.scope.hooks.hold)

    async def text(self, text: str) -> str:
        """A text that no model is streaming."""
        queue = self.queue()
        try:
            return await queue.finish(TEXT, valid_text(text))
        finally:
            queue.close()

    async def answer(self, call: Call, entry: Settled) -> Settled:
        """A call's result, with what it says to the user guarded, unless the model wrote that."""
        result, said = entry.result, entry.result.answer
        if not said or said in (call.request.args or {}).values():
            return entry
        safe = await self.text(said)
        output = safe if safe != said and result.output == said else result.output
        return entry.replace(result=result.replace(answer=safe or None, output=output))

    async def content(
        self, content: tuple[Block, ...], tools: Mapping[str, Tool], queue: GuardQueue
    ) -> tuple[Block, ...]:
        """A reply's content, guarded. A block that changes loses its provider's opaque copy."""
        for channel, kind in (THINKING, Thinking), (TEXT, Text):
            raw = valid_text("".join(block.text for block in content if isinstance(block, kind)))
            if (safe := await queue.finish(channel, raw)) != raw:
                content = with_text(content, safe, kind)
        blocks = []
        for block in content:
            if isinstance(block, ToolCall) and (tool := tools.get(block.name)) and tool.terminal:
                block = await self._terminal_call(block, tool, queue)
            blocks.append(block)
        return tuple(blocks)

    async def sources(self, sources: Sequence[Source]) -> list[Source]:
        """What a whole reply cites, guarded. A guard that blocks one leaves the reply with none."""
        if self.blocked:
            return []
        safe = []
        for source in sources:
            title, url = source.title, source.url
            safe.append(
                source.replace(
                    text=source.text and await self.text(source.text),
                    title=title and await self.text(title),
                    url=url if url and await self.text(url) == url else None,
                )
            )
        blocked, self.blocked = self.blocked, False  # the reply itself was not cut short
        return [] if blocked else safe

    async def _terminal_call(self, call: ToolCall, tool: Tool, queue: GuardQueue) -> ToolCall:
        args = call.args
        if args is None:  # so it will not run, and no guard could read through its escapes
            return call.replace(arguments="{")
        if tool.stream is None or not isinstance(args.get(tool.stream), str):
            schema = tool.spec.parameters
            guard = partial(self._atom, set(_atoms(schema)))
            safe = await _each_atom(decoded(args, schema), guard)
        else:
            safe = args | {tool.stream: await queue.finish(call.id, args[tool.stream])}
        return call.replace(arguments=to_json(safe).decode())  # so a repeated key is gone too

    async def _atom(self, declared: set[Atom], atom: Atom, is_text: bool) -> Atom:
        """A number that a guard changes becomes a text, which the tool will then refuse."""
        if not is_text and atom in declared:
            return atom
        text = _text_of(atom)
        safe = await GuardQueue(self._guard, self._ctx.scope.hooks.hold).finish(TEXT, text)
        return safe if is_text or text not in safe else atom

    async def _guard(self, text: str) -> str:
        if self.blocked:
            return ""
        if text in self._passed:
            return text
        control = self._ctx.scope.control
        for hook, _, inherited in reversed(self._ctx.scope.hooks.output):
            earlier_stop = control.stop
            given = await resolved(hook(self._ctx.for_parents() if inherited else self._ctx, text))
            self.blocked |= bool(control.stop) and (given is None or not earlier_stop)
            if given is None and self.blocked:
                return ""
            if not isinstance(given, str):
                raise TurnlogError(
                    f"on_output returned a {type(given).__name__}. Return the text, or call "
                    "ctx.stop() to block it."
                )
            text = valid_text(given)
        self._passing.add(text)
        return text
