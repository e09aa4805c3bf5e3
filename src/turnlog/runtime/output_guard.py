"""`on_output`: what an agent says passes it before anyone reads it."""

from collections.abc import Mapping, Sequence
from functools import partial

from turnlog.errors import TurnlogError
from turnlog.runtime.atoms import Atom, atoms_in, each_atom, text_of
from turnlog.runtime.context import RunContext
from turnlog.session.entries import Settled
from turnlog.session.messages import Block, Source, Text, Thinking, ToolCall, with_text
from turnlog.session.state import Call
from turnlog.session.text import to_json, valid_text
from turnlog.streaming.attempts import TEXT, THINKING
from turnlog.streaming.sentences import GuardQueue
from turnlog.tools.arguments import decoded
from turnlog.tools.tool import Tool, resolved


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
            guard = partial(self._atom, set(atoms_in(schema)))
            safe = await each_atom(decoded(args, schema), guard)
        else:
            safe = args | {tool.stream: await queue.finish(call.id, args[tool.stream])}
        return call.replace(arguments=to_json(safe).decode())  # so a repeated key is gone too

    async def _atom(self, declared: set[Atom], atom: Atom, is_text: bool) -> Atom:
        """A number that a guard changes becomes a text, which the tool will then refuse."""
        if not is_text and atom in declared:
            return atom
        text = text_of(atom)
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
