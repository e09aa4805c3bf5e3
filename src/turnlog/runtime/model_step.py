"""One step of the model: from the state to a request, and from its reply to entries."""

import asyncio
import time
from collections.abc import Iterable

from turnlog.errors import ModelError, TurnlogError
from turnlog.models.protocol import Reply, Request
from turnlog.runtime.context import RunContext
from turnlog.runtime.hooks import chain
from turnlog.runtime.output_guard import OutputGuard
from turnlog.runtime.recorder import RequestRecorder
from turnlog.session.entries import Entry, Replied, Settled, Withheld
from turnlog.session.events import MAX_CALLS, ThinkingDelta
from turnlog.session.fold import without
from turnlog.session.messages import (
    Block,
    Message,
    Source,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from turnlog.session.sources import cited
from turnlog.session.text import valid_text
from turnlog.session.usage import NO_USAGE
from turnlog.streaming.attempts import Attempt, GuardedAttempt, StreamedAttempt
from turnlog.streaming.sentences import GuardQueue
from turnlog.tools.tool import resolved


def is_refusal(error: BaseException) -> bool:
    """Whether the provider turned down what the request held."""
    if not isinstance(error, ModelError) or error.status == 404:  # a wrong name or address
        return False
    return error.kind in ("filtered", "overflow", "bad_request")


class ModelStep:
    """Asks the model once, through the middleware and the guards."""

    _attempt: Attempt | None = None
    _usage = NO_USAGE  # of the latest attempt, until an entry holds it
    _guarded: tuple[Block, ...] | None = None  # the content that the guards last let through
    _withheld: Withheld | None = None

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._scope = scope = ctx.scope
        self._guard = (
            OutputGuard(ctx) if scope.hooks.output or scope.hooks.hold == "sentence" else None
        )
        self._offered, self._started_at = scope.toolbox.specs, time.time()
        self._is_seen = bool(scope.hooks.reasoning or scope.hooks.model_call)
        self._recorder = RequestRecorder(scope, may_be_edited=self._is_seen)

    async def run(self) -> list[Entry]:
        """The reply's entries. If the turn is halted meanwhile, as much of it as was shown."""
        scope, hooks = self._scope, self._scope.hooks
        system = scope.config.instructions
        if type(system) is not str or hooks.system_prompt or scope.toolbox.instructions:
            system = await self._system_prompt()
        if scope.control.stop:
            return []
        messages = self._ctx.messages if self._is_seen else scope.state.messages.copy()
        request = Request(
            scope.model,
            valid_text(system),
            messages,
            self._offered,
            scope.settings,
            memo=scope.memo,
        )
        try:
            if hooks.reasoning:
                reply = await self._ctx.reason(hooks.reasoning, self._with_retries, request)
            else:
                reply = await self._with_retries(request)
            if isinstance(reply, Reply):
                reply = await self._guarded_again(reply) if self._guard else reply
                if (sources := self._sources(reply)) and self._guard:
                    sources = await self._guard.sources(sources)
                return self._entries(reply, sources)
            if reply is not None or not scope.control.stop:
                raise TurnlogError(
                    f"A middleware returned {reply!r:.80} in place of the model's Reply. "
                    "Return what `next` gave, or call ctx.stop() first."
                )
        except asyncio.CancelledError:
            if scope.control.halted and self._attempt and (shown := self._attempt.shown()):
                return self._entries(Reply((Text(shown),), model=scope.model.id), interrupted=True)
            self._discard()
            raise
        except BaseException:
            self._discard()
            raise
        finally:
            self._recorder.close()
        self._discard()
        return []

    async def _system_prompt(self) -> str:
        ctx, scope = self._ctx, self._scope
        prompt = scope.config.instructions
        text: str = prompt if isinstance(prompt, str) else await resolved(prompt(ctx)) or ""
        text = "\n\n".join(filter(None, (text, scope.toolbox.instructions)))
        for hook in scope.hooks.system_prompt:
            text = await resolved(hook(ctx, text))
            if not isinstance(text, str):
                raise TurnlogError(f"on_system_prompt returned {text!r:.80}, not the prompt.")
        return text

    async def _with_retries(self, request: Request) -> Reply:
        state = self._scope.state
        send = chain(self._scope.hooks.model_call, self._ctx, self._generate)
        try:
            return await request.model.answer(request, send)
        except ModelError as error:
            # If an earlier refusal's messages are still to blame, they must not wedge the session.
            # They are left out for good only once a request has gone through without them.
            suspects = state.refused
            if not (is_refusal(error) and suspects) or state.messages[-1].id in suspects:
                raise
            spared = request.replace(messages=without(request.messages, suspects))
            reply = await request.model.answer(spared, send)
            self._withheld = Withheld(suspects)
            return reply

    async def _generate(self, request: Request) -> Reply:
        """One attempt. It is guarded at once, so that no middleware sees what a guard removes."""
        if self._attempt:
            self._discard()
        queue = self._guard.queue() if self._guard else None
        self._attempt = attempt = self._new_attempt(queue)
        self._offered, self._started_at = tuple(request.tools), time.time()
        try:
            reply, usage = await self._recorder.generate(request, attempt)
            self._book()  # a middleware may have had another attempt under way
            self._usage = usage
            return await self._through_guards(reply, queue) if queue else reply
        except BaseException:
            if not self._scope.control.halted:
                attempt.retract()
            raise
        finally:
            if queue:
                queue.close()

    def _new_attempt(self, queue: GuardQueue | None) -> Attempt:
        scope = self._scope
        tracker, hold = scope.events.deltas, scope.hooks.hold
        if tracker is None or hold == "reply":
            return Attempt()
        if queue:
            return GuardedAttempt(tracker, scope.toolbox.tools, queue)
        return StreamedAttempt(tracker, scope.toolbox.tools)

    async def _through_guards(self, reply: Reply, queue: GuardQueue) -> Reply:
        assert self._guard
        content = await self._guard.content(reply.content, self._scope.toolbox.tools, queue)
        if self._guard.blocked:  # what had passed stands, and no call is made
            spoken = (self._attempt and self._attempt.shown()) or Reply(content).text
            content = (Text(spoken),) if spoken else ()
        self._guarded = content
        return reply.replace(content=content)

    async def _guarded_again(self, reply: Reply) -> Reply:
        """The reply, of which a middleware may have written any part."""
        if reply.content == self._guarded:
            return reply
        assert self._guard
        self._guard.blocked = False  # a middleware may say something in place of what was blocked
        if self._attempt:
            self._attempt.retract()
        queue = self._guard.queue()
        try:
            return await self._through_guards(reply, queue)
        finally:
            queue.close()

    def _sources(self, reply: Reply) -> list[Source]:
        """A tool's passage is taken from the log, whatever a model or a middleware claims."""
        tools = self._scope.toolbox.tools
        said = [
            block
            for block in reply.content
            if type(block) is not ToolCall or (block.name in tools and tools[block.name].terminal)
        ]
        sources = cited(said, self._scope.state.messages) if said else []
        if reply.sources:
            sources += [source for source in reply.sources if source.tool is None]
        return sources

    def _discard(self) -> None:
        """Take back the latest attempt. Its tokens were spent all the same."""
        if self._attempt:
            self._attempt.retract()
        self._book()

    def _book(self) -> None:
        if self._usage.requests:
            self._scope.spend(self._usage)
        self._usage = NO_USAGE

    def _entries(
        self, reply: Reply, sources: Iterable[Source] = (), *, interrupted: bool = False
    ) -> list[Entry]:
        scope, attempt = self._scope, self._attempt or Attempt()
        interrupted |= bool(self._guard and self._guard.blocked)
        if interrupted and not reply.content:
            self._discard()
            return []
        content, calls = self._with_own_calls(reply.content, attempt)
        if len(calls) > MAX_CALLS:
            raise ModelError(f"The reply has over {MAX_CALLS:,} calls.", retryable=False)
        message = Message(
            "assistant", content, attempt.id, reply.model, None, interrupted, (*sources,)
        )
        usage, self._usage = self._usage, NO_USAGE
        if scope.parent and usage.requests:
            scope.parent.spend(usage)
        if scope.events.deltas:
            self._show(message)
        entries: list[Entry] = [self._withheld] if self._withheld else []
        sent = self._recorder.for_reply(answered=bool(usage.charges))
        if not calls:
            return [*entries, Replied(message, usage, reply.finish, self._started_at, sent=sent)]
        tools = scope.toolbox.tools
        known = [(call.id, tools[call.name]) for call in calls if call.name in tools]
        terminal = tuple([id for id, tool in known if tool.terminal])
        alone = tuple([id for id, tool in known if tool.alone])
        replied = Replied(message, usage, reply.finish, self._started_at, terminal, alone, sent)
        return [*entries, replied, *self._refusals(calls)]

    def _show(self, message: Message) -> None:
        """Have the reader given what was held back."""
        events = self._scope.events
        events.expect(message.id)
        for block in message.content if self._scope.hooks.hold == "reply" else ():
            if isinstance(block, Thinking) and block.text:
                events.emit(ThinkingDelta(message.id, valid_text(block.text)))

    def _with_own_calls(
        self, content: tuple[Block, ...], attempt: Attempt
    ) -> tuple[tuple[Block, ...], list[ToolCall]]:
        """The content and its calls. One that a middleware made up or cached gets a new id."""
        tools, minted = self._scope.toolbox.tools, set(attempt.names)
        blocks, calls = [], []
        for block in content:
            if type(block) is ToolCall:
                client = block.name in tools and tools[block.name].client
                if block.id not in minted:
                    block = block.replace(id=Attempt().call(block.name))
                if block.client != client:
                    block = block.replace(client=client)
                minted.discard(block.id)
                calls.append(block)
            blocks.append(block)
        return tuple(blocks), calls

    def _refusals(self, calls: list[ToolCall]) -> list[Settled]:
        """Results for calls of tools that the request did not offer, which the log cannot tell."""
        toolbox = self._scope.toolbox
        is_all = self._offered is toolbox.specs
        offered = toolbox.tools if is_all else [spec.name for spec in self._offered]
        return [
            Settled(ToolResult(call.id, call.name, "error", _no_such_tool(call.name, offered)))
            for call in calls
            if call.name not in offered
        ]


def _no_such_tool(name: str, offered: Iterable[str]) -> str:
    return f"There is no tool {name!r:.80}. Use: {', '.join(offered)}"
