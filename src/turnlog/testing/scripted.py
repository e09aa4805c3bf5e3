"""A model that says what it is told to, and remembers what it was asked."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from turnlog.models.protocol import Billing, Deltas, Model, Reply, Request, Settings
from turnlog.models.retry import Retry
from turnlog.session.messages import Block, Message, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json
from turnlog.tools.tool import resolved

Part = str | Block
Line = Part | Sequence[Part | Exception] | Reply | Exception | Callable[[Request], Any]

CHARACTERS_PER_TOKEN = 4

_PIECES = re.compile(r"\s*\S{1,8}|\s+")


def call(name: str, raw: str | None = None, /, **args: Any) -> ToolCall:
    """Make a tool call for a script, such as `call("refund", order="A1")`.

    Args:
        name: The tool's name.
        raw: The arguments as JSON text, which may be broken.
        **args: The arguments, if `raw` is not given.

    Returns:
        The call.
    """
    return ToolCall("", name, to_json(args).decode() if raw is None else raw)


def check_paired(messages: Sequence[Message]) -> None:
    """Check that each call is followed by its one result, in order, as providers demand.

    Args:
        messages: A request's messages.

    Raises:
        AssertionError: They are not paired.
    """
    owed: list[str] = []
    for message in (*messages, Message.user()):
        given = [result.id for result in message.results]
        if given != owed:
            raise AssertionError(f"The calls {owed} are followed by the results {given}.")
        owed = [each.id for each in message.calls]


class ScriptedModel(Model):
    """Gives one line of its script for each request, streamed in pieces. It needs no key.

    A line is text, a `call(...)`, a list of those, a `Reply`, an exception to raise (in a list,
    after what comes before it), or a function of the request, sync or async, that gives a line.
    Like a provider, it refuses a request that is not fully paired. Its usage is an estimate.

    Args:
        *script: The lines, in order.
        then: The line for every request after the script has run out.

    Attributes:
        requests: Every request so far.

    Examples:
        ```python
        model = ScriptedModel("Hello!", then="Anything else?")
        assert Agent(model).run_sync("Hi").text == "Hello!"
        ```
    """

    id = "scripted:model"
    retry = Retry(delay=0)

    def __init__(self, *script: Line, then: Line | None = None) -> None:
        self.script, self.then = deque(script), then
        self.requests: list[Request] = []

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        check_paired(request.messages)
        self.requests.append(request)
        line = self.script.popleft() if self.script else self.then
        if line is None:
            raise AssertionError(f"The script has no line for request {len(self.requests)}.")
        if callable(line):
            line = await resolved(line(request))
        reply = line if isinstance(line, Reply) else Reply(())
        parts: Any = line.content if isinstance(line, Reply) else line
        parts = parts if isinstance(parts, list | tuple) else [parts]
        content = tuple(_stream(part, deltas) for part in parts)
        usage = _usage(request, reply.replace(content=content))
        return Reply(
            content, usage.replace(requests=1), reply.finish, self.id, sources=reply.sources
        )

    async def count_tokens(self, request: Request) -> int | None:
        line = self.script[0] if self.script else self.then
        if callable(line) or type(self).generate is not ScriptedModel.generate:
            return None  # that code may report any usage
        return _usage(request, line if isinstance(line, Reply) else Reply(())).input_tokens

    def billing(self, settings: Settings) -> Billing:
        return Billing(is_scripted=True)


def _usage(request: Request, reply: Reply) -> Usage:
    if reply.usage != Usage():
        return reply.usage
    asked = len(request.system) + sum(_size(message.content) for message in request.messages)
    return Usage(*(-(-size // CHARACTERS_PER_TOKEN) for size in (asked, _size(reply.content))))


def _stream(part: Part | Exception, deltas: Deltas) -> Block:
    if isinstance(part, Exception):
        raise part
    block = Text(part) if isinstance(part, str) else part
    if isinstance(block, ToolCall):
        block = block.replace(id=deltas.call(block.name))
        for piece in _PIECES.findall(block.arguments):
            deltas.args(block.id, piece)
    elif isinstance(block, Text | Thinking):
        for piece in _PIECES.findall(block.text):
            (deltas.text if isinstance(block, Text) else deltas.thinking)(piece)
    return block


def _size(content: Sequence[Block]) -> int:
    message = Message("user", tuple(content))
    results = sum(len(result_text(result)) for result in message.results)
    return len(message.text) + sum(len(each.arguments) for each in message.calls) + results
