"""Replays sessions side by side, and each one's turns in order, within a spending limit."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from turnlog.errors import IllegalEntry, StoreError, UnknownSession
from turnlog.feed.projection import Progress
from turnlog.log.logs import read_stored
from turnlog.models.protocol import Model
from turnlog.replaying.judge import judged
from turnlog.replaying.matching import Difference
from turnlog.replaying.recording import Recording, recordings, usage_of
from turnlog.replaying.report import ReplayedTurn, Report, lines_of, total
from turnlog.replaying.rerun import Rerun
from turnlog.replaying.scratch import StoredSession
from turnlog.runtime.config import AgentConfig
from turnlog.session.entries import decode
from turnlog.session.messages import Usage
from turnlog.stores.protocol import Key, Store


@dataclass
class Batch:
    """One call of `replay`, which describes the fields.

    Attributes:
        copies: Whether to replay the turns that a fork copied from another session.
    """

    config: AgentConfig
    store: Store
    since: float | None
    copies: bool
    ignore: Collection[str]
    judge: Model | None
    repeat: int
    max_cost: float | None
    progress: Progress | None
    _turns: dict[Key, list[ReplayedTurn]] = field(default_factory=dict)
    _spent: list[Usage] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)
    _cost: float | None = 0.0
    _skipped = _done = 0
    _is_stopped = False

    async def run(self, keys: list[Key], concurrency: int) -> Report:
        """Replay these sessions."""
        self._turns, waiting = {key: [] for key in keys}, iter(keys)
        if self.progress:
            self.progress(0, len(self._turns))
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(concurrency, len(keys))):
                    tasks.create_task(self._work(waiting))
        except ExceptionGroup as failed:
            raise failed.exceptions[0] from None
        turns = [turn for session in self._turns.values() for turn in session]
        return Report(turns, self._skipped, total(self._spent), self._problems)

    async def _work(self, waiting: Iterator[Key]) -> None:
        for key in waiting:
            if self._is_stopped:
                return
            with suppress(UnknownSession):  # it was deleted after it was listed
                await self._session(
                    StoredSession(self.store, key, await read_stored(self.store, key))
                )
            self._done += 1
            if self.progress:
                self.progress(self._done, len(self._turns))

    async def _session(self, source: StoredSession) -> None:
        for recording in self._readable(source):
            began = recording.began
            if self.since is not None and began.at < self.since:
                continue
            if not recording.is_replayable or (began.forked and not self.copies):
                self._skipped += 1
            elif self._may_spend():
                self._turns[source.key].append(await self._turn(source, recording))
            else:
                return

    def _readable(self, source: StoredSession) -> Iterator[Recording]:
        try:
            yield from recordings([decode(data) for data in source.entries])
        except (StoreError, IllegalEntry) as error:
            user, session, _ = source.key
            self._problems.append(f"Session {session!r} of {user!r} cannot be read: {error}")

    async def _turn(self, source: StoredSession, recording: Recording) -> ReplayedTurn:
        first, difference = await self._once(source, recording)
        runs, varies = 1, False
        while difference and not varies and runs < self.repeat and self._may_spend():
            runs, varies = runs + 1, not (await self._once(source, recording))[1]
        return ReplayedTurn(
            user=source.key.user,
            session=source.key.session,
            turn=recording.began.turn,
            same=difference is None,
            difference=": ".join(filter(None, difference)) if difference else None,
            group=difference.group if difference else None,
            runs=runs,
            varies=varies,
            before=lines_of(recording.entries),
            after=lines_of(first.entries),
            usage_before=recording.usage,
            usage_after=usage_of(first.spending),
        )

    async def _once(
        self, source: StoredSession, recording: Recording
    ) -> tuple[Rerun, Difference | None]:
        rerun = Rerun(self.config, source, recording, self.ignore)
        await rerun.run()
        self._spend(usage_of(rerun.spending))
        if rerun.difference or not (self.judge and recording.ending):
            return rerun, rerun.difference
        asked = "\n".join(message.text for message in recording.inputs)
        difference, usage = await judged(self.judge, asked, recording.ending.text, rerun.text)
        self._spend(usage)
        return rerun, difference

    def _spend(self, usage: Usage) -> None:
        self._spent.append(usage)
        if self.max_cost is not None and self._cost is not None:
            self._cost = None if (cost := usage.cost) is None else self._cost + cost

    def _may_spend(self) -> bool:
        if self.max_cost is None or (self._cost is not None and self._cost < self.max_cost):
            return True
        if not self._is_stopped:
            self._is_stopped = True
            self._problems.append(
                f"The replay stopped at its limit of ${self.max_cost:g}."
                if self._cost is not None
                else "The replay stopped, because the model has no known price to hold against "
                "the spending limit. Set its `price`, or leave the limit out."
            )
        return False
