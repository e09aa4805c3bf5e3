"""One follower of a session: the log's events and the running turn's drafts, from any replica."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, nullcontext

from turnlog import Event, Key
from turnlog import events as ev
from turnlog.log.follow import follow
from turnlog.server.connection import PIECE_BYTES
from turnlog.server.draft_log import WRITE_SECONDS, DraftReader
from turnlog.server.drafts import Draft, ended_by
from turnlog.server.service import Service
from turnlog.server.sse import Frames


class Follower:
    """Frames for one connection. It reads the log no faster than the client reads the frames.

    Args:
        after: The `seq` past which it follows.
        past: The events up to there, from the start of their turn at least.
        encode: Gives the frames for an event. It is given every event, so it applies the policy.
        deltas: Whether unfinished messages are sent too, each from its start.
        log_id: The log that `after` is a place in, if the session may have been begun anew since.
    """

    def __init__(
        self,
        service: Service,
        key: Key,
        after: int,
        past: Iterable[ev.Durable],
        encode: Callable[[Event], bytes],
        *,
        deltas: bool,
        log_id: str | None = None,
    ) -> None:
        self._service, self._key, self._encode = service, key, encode
        self._log_id = log_id
        self._deltas = deltas and not key.part
        self._unsent = bytearray()
        self._wakeup, self._taken = asyncio.Event(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._run_began: int | None = None  # the `seq` of that, while a run is under way
        self._ended: set[str | None] = set()
        self._places: dict[Draft, int] = {}
        self._remote: tuple[DraftReader, asyncio.Task[None]] | None = None
        for event in past:
            self._note(event)
        self._seq = after

    async def frames(self, until: Callable[[], object] = lambda: False) -> Frames:
        """Frames until an event makes `until` true. Raises if the session or the store is gone."""
        reading = asyncio.create_task(self._read(until))
        drafts = self._service.drafts
        try:
            with drafts.watching(self._key, self._wakeup) if self._deltas else nullcontext():
                while self._unsent or not reading.done():
                    self._wakeup.clear()
                    frames, self._unsent = self._unsent, bytearray()
                    self._taken.set()
                    if self._deltas:
                        frames += b"".join(map(self._encode, self._provisional()))
                    yield bytes(frames)
                    await self._wakeup.wait()
            reading.result()
        finally:
            reading.cancel()
            self._stop_asking(run_ended=False)
            await asyncio.gather(reading, *self._tasks, return_exceptions=True)

    async def _read(self, until: Callable[[], object]) -> None:
        logs = self._service.agent._logs
        log = follow(logs.store, self._key, self._seq, logs.busy_seconds, self._log_id)
        try:
            async with aclosing(log):
                async for event in log:
                    self._unsent += b"".join(map(self._encode, [*self._note(event), event]))
                    if until():
                        return
                    self._wakeup.set()
                    if len(self._unsent) > PIECE_BYTES:
                        self._taken.clear()
                        await self._taken.wait()
        finally:
            asyncio.get_running_loop().call_soon(self._wakeup.set)  # once this task is done

    def _note(self, event: ev.Durable) -> list[ev.Retracted]:
        """Move past an event. Returns what is to be taken back before it is sent."""
        self._seq = event.seq
        if not isinstance(event, ev.TurnStarted | ev.TurnResumed | ev.TurnFinished):
            self._ended.add(attempt := ended_by(event) if self._run_began else None)
            self._places = {d: n for d, n in self._places.items() if d.attempt != attempt}
            return self._retractions(draft for draft in self._places if draft.retracted)
        self._run_began = None if isinstance(event, ev.TurnFinished) else event.seq
        self._ended.clear()
        self._stop_asking(run_ended=True)
        return self._retractions(self._places)  # their writer may have died

    def _provisional(self) -> Iterator[Event]:
        yield from self._retractions(draft for draft in self._places if draft.retracted)
        if self._run_began is None:
            return
        for draft in self._drafts():
            is_due = self._run_began <= draft.after <= self._seq
            if is_due and not draft.retracted and draft.attempt not in self._ended:
                text = "".join(draft.pieces[self._places.get(draft, 0) :])
                self._places[draft] = len(draft.pieces)
                if text:
                    yield draft.delta(text)

    def _retractions(self, drafts: Iterable[Draft]) -> list[ev.Retracted]:
        attempts = {draft.attempt for draft in drafts}
        self._places = {d: n for d, n in self._places.items() if d.attempt not in attempts}
        return [ev.Retracted(attempt) for attempt in attempts]

    def _drafts(self) -> Iterable[Draft]:
        if self._remote and self._remote[0].drafts:
            return self._remote[0].drafts.values()
        if local := self._service.drafts.runs.get(self._key):
            return local.open.values()
        if self._remote is None:
            reader = DraftReader(self._service.store, self._key, self._wakeup.set)
            self._remote = reader, asyncio.create_task(self._ask(reader))
            self._tasks.add(self._remote[1])
            self._remote[1].add_done_callback(self._tasks.discard)
        return ()

    async def _ask(self, reader: DraftReader) -> None:
        await asyncio.sleep(WRITE_SECONDS)  # the run may be over by then, or turn out to be ours
        if self._key not in self._service.drafts.runs:
            await reader.run()

    def _stop_asking(self, *, run_ended: bool) -> None:
        if self._remote:
            (reader, task), self._remote = self._remote, None
            reader.run_ended = run_ended
            task.cancel()
