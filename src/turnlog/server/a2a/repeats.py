"""Telling a message that comes again from another that has its id."""

import json
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile

from turnlog import Message, Pending, Provide
from turnlog import events as ev
from turnlog.server.a2a.context import Context
from turnlog.server.access import Caller
from turnlog.server.connection import Connection
from turnlog.server.service import Service
from turnlog.server.thread import Thread
from turnlog.session import entries as e
from turnlog.session.answers import is_implied
from turnlog.session.messages import new_id
from turnlog.session.originals import is_edit, repeats
from turnlog.session.text import to_json
from turnlog.stores.pages import read_range

MAX_USES = 32  # of one id for first messages. Each costs later ones a read.


async def context_for(said: Message, connection: Connection, service: Service) -> Context:
    """A first message's context. It is named after the id, so that a repeat finds the same task."""
    for use in range(MAX_USES):
        context = Context(_name(said.id, use, connection.caller), connection, service)
        await context.read()
        await context.reach(said)
        if not (reuses_an_id(context.log, said) or await _only_asked(context, said)):
            return context
    return Context(new_id("a2a"), connection, service)


def reuses_an_id(log: Thread, said: Message) -> bool:
    """Whether the log has other words under this message's id, so that it is no repeat."""
    for item in log.waits:
        if isinstance(item.answer, Provide) and item.answer.message_id == said.id:
            return not repeats(Provide(item.wait.id, value_in(said.text, item.wait)), item.answer)
    heard = (each for each in log.events if isinstance(each, ev.MessageEvent | ev.QueuedEvent))
    had = [each.message for each in heard if each.message.id == said.id]
    return bool(had) and all(is_edit(said, each) for each in had)


def value_in(text: str, wait: Pending) -> object:
    """A question that does not ask for text is answered in JSON."""
    if wait.schema and wait.schema.get("type") != "string":
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _name(message_id: str, use: int, caller: Caller) -> str:
    """Users of one name share their sessions' names, so the name depends on the scope too.

    It leaves out the text, or it would confirm a guess at what a guard has taken out of that.
    """
    facts = [message_id, sorted((caller.scope or {}).items()), *([use] if use else [])]
    return f"a2a_{sha256(to_json(facts)).hexdigest()[:32]}"


async def _only_asked(context: Context, said: Message) -> bool:
    """Whether the message's task did nothing but ask, until plain text or a cancel ended it.

    The protocol's conformance suite sends one and the same request for each task that is to wait,
    and ends those tasks in these two ways. So that request has to begin another.
    """
    task = context.tasks.of_message(said)
    if not (task and task.waits and task.is_over):
        return False
    store, count = context.service.agent.store, context.head // ev.SEQ_STRIDE
    log = map(e.decode, (await read_range(store, context.key, 0, count)).entries)
    entries = [*takewhile(lambda x: not isinstance(x, e.Began) or x.turn <= task.turn, log)]
    asking = {each.id for each in entries if isinstance(each, e.Waited)}
    is_ended = task.state == "TASK_STATE_CANCELED" or any(type(x) is e.Answered for x in entries)
    return is_ended and not any(_is_work(entry, asking) for entry in entries)


def _is_work(entry: e.Entry, asking: set[str]) -> bool:
    match entry:
        case e.Started():
            return entry.child or entry.id not in asking
        case e.Answered(answer=answer):
            return not (is_implied(answer) or (isinstance(answer, Provide) and answer.message_id))
    return isinstance(entry, e.Stepped | e.Deferred)
