"""The one stream that tells a console what has changed, in any session and on any replica."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.json import encode

from turnlog import Key, SessionInfo, UnknownSession
from turnlog.log.logs import Logs
from turnlog.log.operator_notes import NOTES
from turnlog.server.api.operation import Call, Operations
from turnlog.server.sse import Frames
from turnlog.server.worklist import version_of

operations = Operations()

LOOK_SECONDS = 0.4
CLOCK_SECONDS = 5.0
LATEST = 30


class Watching(Struct):
    session: Annotated[str, Meta(description="A session that is open on the screen.")] | None = None
    owner: Annotated[str, Meta(description="Its user. By default the caller.")] | None = None


class Changes(Struct, tag="changes"):
    """The latest sessions.

    `notes` and `subagents` change when those of the open session do. They are 0 for an end user.
    """

    sessions: list[SessionInfo]
    notes: int = 0
    subagents: int = 0


class InboxSize(Struct, tag="inbox"):
    """How many items the inbox has. A page of it is out of date unless it has this `version`.

    It is repeated with the clock, since a page may show what came and went between two frames.
    """

    total: int
    version: str


class Clock(Struct, tag="clock"):
    """The store's time, in Unix seconds. It comes every five seconds, as a sign of life."""

    now: float


@operations.at("GET", "/changes", sends=Changes | InboxSize | Clock)
async def follow_changes(call: Call, query: Watching) -> Frames:
    """Follow the latest sessions and the inbox as SSE. A frame replaces the last of its type."""
    return _frames(call, query)


async def _frames(call: Call, query: Watching) -> Frames:
    """The inbox is read on the side, since the first reading of a large store takes a while."""
    sent: dict[type, Struct] = {}
    inbox, due = asyncio.create_task(_inbox(call)), 0.0
    try:
        while True:
            news: list[Struct] = [await _changes(call, query)]
            if inbox.done():
                news.append(inbox.result())
                inbox = asyncio.create_task(_inbox(call, pause=LOOK_SECONDS))
            if time.monotonic() >= due:
                news.append(Clock(await call.agent.now()))
                due = time.monotonic() + CLOCK_SECONDS
                sent.pop(InboxSize, None)
            for frame in news:
                if sent.get(type(frame)) != frame:
                    sent[type(frame)] = frame
                    yield b"data: %b\n\n" % encode(frame)
            await asyncio.wait([inbox], timeout=2 * LOOK_SECONDS)
    finally:
        inbox.cancel()
        await asyncio.gather(inbox, return_exceptions=True)


async def _inbox(call: Call, pause: float = 0.0) -> InboxSize:
    await asyncio.sleep(pause)
    rows = await call.service.worklist.rows(call.agent._logs, call.caller, LOOK_SECONDS)
    return InboxSize(len(rows), version_of(rows))


async def _changes(call: Call, query: Watching) -> Changes:
    logs, caller = call.agent._logs, call.caller
    sessions = await call.agent.sessions(user=call.scope, without=call.unlisted, limit=LATEST)
    if not caller.operator:
        return Changes([info.replace(labels={}) for info in sessions])
    if query.session is not None:
        key = Key(caller.user if query.owner is None else query.owner, query.session)
        with suppress(UnknownSession):
            subagents = await _written_below(logs, key)
            notes = await logs.store.read(key.sibling(NOTES), 0, 0)
            return Changes(sessions, notes.version, subagents)
    return Changes(sessions)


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
