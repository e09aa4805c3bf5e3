"""Talking to a model directly, the way that the engine does."""

import msgspec
import pytest

from turnlog.errors import ModelError
from turnlog.models import Deltas, Request, Settings, ToolSpec
from turnlog.session.messages import Message, ToolResult
from turnlog.session.text import to_json

READ = ToolSpec(
    "read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}}
)
NOW = ToolSpec("now", "Tell the time.", {"type": "object"})
HELLO = Message.user("Hello")


class Heard(Deltas):
    def __init__(self):
        self.said, self.thought, self.calls = "", "", {}

    def text(self, piece):
        self.said += piece

    def thinking(self, piece):
        self.thought += piece

    def call(self, name):
        call_id = super().call(name)
        self.calls[call_id] = [name, ""]
        return call_id

    def args(self, call_id, piece):
        self.calls[call_id][1] += piece


async def ask(model, *messages, deltas=None, system="", tools=(), memo=None, **settings):
    """One request, with no retry."""
    memo = {} if memo is None else memo
    request = Request(model, system, [*messages] or [HELLO], tools, Settings(**settings), memo=memo)
    return await model.generate(request, deltas or Deltas())


async def answer(model):
    """A reply, by the model's own policy."""
    return await model.answer(Request(model, "", [HELLO]), lambda r: r.model.generate(r, Deltas()))


async def error_of(asking):
    with pytest.raises(ModelError) as raised:
        await asking
    return raised.value


def stored(reply, **result):
    """A reply and its results, as they come back from a store."""
    messages = [Message("assistant", reply.content, model=reply.model)]
    if reply.calls:
        result = {"status": "ok", "output": "fine"} | result
        results = tuple(ToolResult(call.id, call.name, **result) for call in reply.calls)
        messages.append(Message("tool", results))
    return msgspec.json.decode(to_json(messages), type=list[Message])
