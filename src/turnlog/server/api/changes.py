"""The one stream that tells a console what has changed, in any session and on any replica."""

import asyncio
import time
from contextlib import suppress
from hashlib import blake2b
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.json import encode

from turnlog import Key, SessionInfo, UnknownSession
from turnlog.log.logs import Logs
from turnlog.server.api.notes import NOTES
from turnlog.server.api.operation import Call, Operations
from turnlog.server.sse import Frames

operations = Operations()

LOOK_SECONDS = 0.4
CLOCK_SECONDS = 5.0
LATEST = 30


class Watching(Struct):
    session: Annotated[str, Meta(description="A session that is open on the screen.")] | None = None
    owner: Annotated[str, Meta(description="Its user. By default the caller.")] | None = None


class Changes(Struct, tag="changes"):
    """How things stand. Read the inbox again when `inbox` changes, and so with the other two.

    `sessions` are the latest, and `waiting` counts the inbox. `notes` and `subagents` stand for
    those of the open session, and are 0 for an end user.
    """

    sessions: list[SessionInfo]
    waiting: int
    inbox: str
    notes: int
    subagents: int


class Clock(Struct, tag="clock"):
    """The store's time, in Unix seconds. It comes every five seconds, as a sign of life."""

    now: float


@operations.at("GET", "/changes", sends=Changes | Clock)
async def follow_changes(call: Call, query: Watching) -> Frames:
    """Follow the latest sessions and the inbox as SSE. Each frame replaces the one before."""
    return _frames(call, query)


async def _frames(call: Call, query: Watching) -> Frames:
    """The first look may take long, as it builds the worklist. The clock goes on meanwhile."""
    sent, due = None, 0.0
    looking = asyncio.create_task(_look(call, query))
    try:
        while True:
            if time.monotonic() >= due:
                yield b"data: %b\n\n" % encode(Clock(await call.agent.now()))
                due = time.monotonic() + CLOCK_SECONDS
            await asyncio.wait([looking], timeout=LOOK_SECONDS)
            if looking.done():
                if (changes := looking.result()) != sent:
                    yield b"data: %b\n\n" % encode(sent := changes)
                await asyncio.sleep(LOOK_SECONDS)
                looking = asyncio.create_task(_look(call, query))
    finally:
        looking.cancel()
        await asyncio.gather(looking, return_exceptions=True)


async def _look(call: Call, query: Watching) -> Changes:
    logs, caller = call.agent._logs, call.caller
    rows = await call.service.worklist.rows(logs, caller, LOOK_SECONDS)
    sessions = await call.agent.sessions(user=call.scope, limit=LATEST)
    changes = Changes(sessions, len(rows), blake2b(encode(rows), digest_size=8).hexdigest(), 0, 0)
    if not caller.operator:
        changes.sessions = [info.replace(labels={}) for info in sessions]
    elif query.session is not None:
        key = Key(caller.user if query.owner is None else query.owner, query.session)
        with suppress(UnknownSession):
            changes.subagents = await _written_below(logs, key)
            changes.notes = (await logs.store.read(key.sibling(NOTES), 0, 0)).version
    return changes


async def _written_below(logs: Logs, key: Key) -> int:
    """The number of entries in the logs of a log's unfinished sub-agents, at any depth."""
    async with logs.reading(key) as log:
        calls = *log.state.turn.open_calls, *log.state.background.values()
        children = [call.id for call in calls if call.child]
        count = log.state.version if key.part else 0
    for child in children:
        with suppress(UnknownSession):  # it is about to begin
            count += await _written_below(logs, key.sibling(child))
    return count
