"""The feed as the control plane's events, in reports of a size that gRPC takes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from turnlog import Key, Sessions, UnknownSession, Usage
from turnlog import events as ev
from turnlog.feed.rereading import reread
from turnlog.server.aistio.identity import id_of
from turnlog.server.aistio.rows import Numbering, Row
from turnlog.server.wire import Json
from turnlog.session.text import to_json

MAX_CHARACTERS = 65_536  # of one text; the log has the rest
MAX_EVENTS = 10  # in one report, which then stays under gRPC's 4 MiB
MAX_SESSIONS = 10_000  # whose numbering is remembered, so that their logs are not read again

_INT32 = 2**31 - 1

_Sourced = tuple[ev.Durable, Json]  # an event of the log, and one that it gives the control plane


class Reports:
    """The feed says what is new. The numbers come from the logs, whoever read the feed before."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._numberings: dict[str, Numbering] = {}

    async def of(self, batch: Sequence[ev.FeedEvent]) -> AsyncIterator[list[Json]]:
        """The reports for a batch of the feed, each as the store has it when it is asked for."""
        sent: set[tuple[str, int]] = set()
        unsent = await self._events_for(batch)
        while report := unsent[:MAX_EVENTS]:
            sources = [source for source, _ in report]
            if sent and await reread(self._sessions.store, sources) != sources:
                anew = await self._events_for(batch)
                unsent = [each for each in anew if _place(each[1]) not in sent]
                continue
            yield [event for _, event in report]
            sent.update(_place(event) for _, event in report)
            del unsent[:MAX_EVENTS]

    async def _events_for(self, batch: Sequence[ev.FeedEvent]) -> list[_Sourced]:
        spans: dict[tuple[str, str], tuple[int, int]] = {}
        for event in batch:
            if isinstance(event, ev.Deleted):
                spans.pop((event.user, event.session), None)
            elif isinstance(event, ev.DurableEvent):
                first, _ = spans.get((event.user, event.session), (event.seq, 0))
                spans[event.user, event.session] = first, event.seq
        events: list[_Sourced] = []
        for (user, session), span in spans.items():
            with suppress(UnknownSession):  # it was deleted since
                events += await self._events(user, session, *span)
        return events

    async def _events(self, user: str, session: str, first: int, last: int) -> list[_Sourced]:
        id = await id_of(self._sessions, key := Key(user, session))
        numbering = self._numberings.pop(id, None)
        if numbering is None or numbering.seq >= first:
            numbering = Numbering()
        logged, events = await self._sessions.events(session, user=user, after=numbering.seq), []
        if await id_of(self._sessions, key) != id:  # it was begun anew, and the feed will say so
            return []
        for event in logged:
            if event.seq <= last and (rows := numbering.apply(event)) and event.seq >= first:
                events += [(event, _event(id, *row)) for row in rows]
        self._numberings[id] = numbering
        if len(self._numberings) > MAX_SESSIONS:
            del self._numberings[next(iter(self._numberings))]
        return events


def _place(event: Json) -> tuple[str, int]:
    return event["session_id"], event["seq"]


def _event(id: str, number: int, row: Row, usage: Usage) -> Json:
    args, meta = b"" if row.args is None else to_json(row.args), dict(row.meta or {})
    if len(row.content) > MAX_CHARACTERS or len(args) > MAX_CHARACTERS:
        args, meta["truncated"] = b"", True  # half of some JSON is not JSON
    return {
        "session_id": id,
        "seq": number,
        "event_type": row.type,
        "occurred_at": round(row.at * 1000),
        "role": row.role,
        "tool_output" if row.type == "tool_result" else "content": row.content[:MAX_CHARACTERS],
        "tool_name": row.tool,
        "tool_input": args,
        "tokens_in": min(usage.input_tokens, _INT32),
        "tokens_out": min(usage.output_tokens, _INT32),
        "duration_ms": min(max(round(row.seconds * 1000), 0), _INT32),
        "framework_meta": to_json(meta),
    }
