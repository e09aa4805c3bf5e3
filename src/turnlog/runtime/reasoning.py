"""One step of reasoning: from the state to a request, and from the reply to an entry."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from turnlog.errors import ModelError, TurnlogError
from turnlog.models.protocol import Deltas, Reply, Request
from turnlog.runtime.middleware import Next, chain
from turnlog.session.entries import Replied, Withheld
from turnlog.session.events import MAX_CALLS
from turnlog.session.fold import without
from turnlog.session.messages import Block, Message, ToolCall, Usage
from turnlog.session.steps import settled
from turnlog.session.text import valid_text
from turnlog.streaming.deltas import Attempt, NarratedAttempt
from turnlog.tools.tool import resolved

if TYPE_CHECKING:
    from turnlog.runtime.run import Run


def is_refusal(error: BaseException) -> bool:
    """Whether the provider turned down what the request held."""
    if not isinstance(error, ModelError) or error.status == 404:  # a wrong name or address
        return False
    return error.kind in ("filtered", "overflow", "bad_request")


async def ask(run: Run, request: Request) -> Reply:
    """A side request: retried and counted, but neither shown nor stored."""

    async def generate(request: Request) -> Reply:
        reply = await request.model.generate(request, Deltas())
        run.spend(reply.usage)
        return reply

    send = chain(run.hooks.model_call, run.ctx, generate)
    return await request.model.answer(request, send)


class Reasoning:
    """Asks the model once, through the middleware, and stages its reply."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._attempt = Attempt()
        self._usage = Usage()
        self._offered = run.toolbox.specs
        self._started_at = time.time()

    async def run(self) -> None:
        run = self._run
        system = await self._system_prompt()
        if run.supervisor.stop:
            return
        messages, memo = run.state.messages.copy(), run.journal.log.memo
        request = Request(run.model, system, messages, self._offered, run.settings, memo=memo)
        try:
            reply = await chain(run.hooks.reasoning, run.ctx, self._answer)(request)
            if isinstance(reply, Reply):
                self._stage(reply)
            elif reply is not None or not run.supervisor.stop:
                raise TurnlogError(
                    f"A middleware returned {reply!r:.80} in place of the model's Reply. "
                    "Return what `next` gave, or call ctx.stop() first."
                )
            else:
                self._discard()
        except BaseException:
            self._discard()
            raise

    async def _system_prompt(self) -> str:
        ctx, prompt = self._run.ctx, self._run.setup.instructions
        text: str = prompt if isinstance(prompt, str) else await resolved(prompt(ctx)) or ""
        for hook in self._run.hooks.system_prompt:
            text = await resolved(hook(ctx, text))
            if not isinstance(text, str):
                raise TurnlogError(f"on_system_prompt returned {text!r:.80}, not the prompt.")
        return valid_text(text)

    async def _answer(self, request: Request) -> Reply:
        run = self._run
        send: Next[Request, Reply] = chain(run.hooks.model_call, run.ctx, self._generate)
        try:
            return await request.model.answer(request, send)
        except ModelError as error:
            # If an earlier refusal's messages are still to blame, they must not wedge the session.
            # They are left out for good only once a request has gone through without them.
            suspects = run.state.refused
            if not (is_refusal(error) and suspects) or run.state.messages[-1].id in suspects:
                raise
            spared = request.replace(messages=without(request.messages, suspects))
            reply = await request.model.answer(spared, send)
            run.journal.stage(Withheld(suspects))
            return reply

    async def _generate(self, request: Request) -> Reply:
        run = self._run
        self._discard()
        if run.audience.narrator:
            self._attempt = NarratedAttempt(run.audience.narrator, run.toolbox.tools)
        self._offered, self._started_at = tuple(request.tools), time.time()
        try:
            reply = await request.model.generate(request, self._attempt)
        except BaseException:
            self._attempt.retract()
            raise
        self._usage = reply.usage
        return reply

    def _discard(self) -> None:
        """Take back the latest attempt. Its tokens were spent all the same."""
        self._attempt.retract()
        if self._usage.requests:
            self._run.spend(self._usage)
        self._usage = Usage()

    def _stage(self, reply: Reply) -> None:
        run, tools = self._run, self._run.toolbox.tools
        message = Message("assistant", self._own_ids(reply), self._attempt.id, reply.model)
        calls = message.calls
        if len(calls) > MAX_CALLS:
            raise ModelError(f"The reply has over {MAX_CALLS:,} calls.", retryable=False)
        known = [(call.id, tools[call.name]) for call in calls if call.name in tools]
        terminal = tuple(id for id, tool in known if tool.terminal)
        alone = tuple(id for id, tool in known if tool.alone)
        usage, self._usage = self._usage, Usage()
        run.journal.stage(Replied(message, usage, reply.finish, self._started_at, terminal, alone))
        if run.parent:
            run.parent.spend(usage)
        if run.audience.narrator:
            run.audience.narrator.expect(message.id)
        if calls:
            self._refuse_unoffered()

    def _own_ids(self, reply: Reply) -> tuple[Block, ...]:
        """The content, with a new id for a call that a middleware made up or took from a cache."""
        minted = set(self._attempt.names)
        content = []
        for block in reply.content:
            if isinstance(block, ToolCall):
                if block.id not in minted:
                    block = block.replace(id=Deltas().call(block.name))
                minted.discard(block.id)
            content.append(block)
        return tuple(content)

    def _refuse_unoffered(self) -> None:
        """Settle calls of tools that the request did not offer, which the log will not show."""
        run = self._run
        tools = run.toolbox.tools
        offered = tools if self._offered is run.toolbox.specs else [s.name for s in self._offered]
        for call in run.state.turn.open_calls:
            if call.request.name not in offered:
                problem = f"There is no tool {call.request.name!r:.80}. Use: {', '.join(offered)}"
                run.journal.stage(settled(call, "error", output=problem))
