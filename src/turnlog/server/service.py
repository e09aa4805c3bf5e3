"""What every endpoint shares: the agent, its limits, and the turns that outlive their requests."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import Any, Unpack

from turnlog import (
    Agent,
    Answer,
    Approve,
    Event,
    InvalidAnswer,
    Key,
    Message,
    Resolve,
    RunOptions,
    Store,
)
from turnlog import events as ev
from turnlog.log.logs import unknown
from turnlog.server.access import Caller, Person
from turnlog.server.draft_log import WRITE_SECONDS, DraftWriter
from turnlog.server.drafts import Drafts, RunDrafts
from turnlog.server.errors import HTTPError, http_error_of
from turnlog.server.indexes import Indexes
from turnlog.server.limits import Accounts, Limits
from turnlog.server.policy import Policy, View
from turnlog.server.relay import Relay
from turnlog.server.worklist import SharedWorklist
from turnlog.streaming.deltas import Emit

Outcome = asyncio.Future[Any]


class Service:
    """One agent, as this process serves it.

    Attributes:
        closing: Set when the server begins to shut down.
        closed: Set when it has no more time for running turns.
    """

    def __init__(
        self, agent: Agent[Any, Any], policy: Policy, limits: Limits, sign_out: str | None = None
    ) -> None:
        self.agent, self.policy, self.limits, self.sign_out = agent, policy, limits, sign_out
        self.accounts, self.drafts = Accounts(limits), Drafts()
        self.closing, self.closed = asyncio.Event(), asyncio.Event()
        self.indexes = Indexes()
        self.worklist = SharedWorklist(self.indexes)
        self._unscoped = agent
        self._runs: dict[Key, int] = {}  # how many each session has, running or queued
        self._holders: dict[Key, Person] = {}  # whose limit each of those sessions counts against
        self._held: Counter[Person] = Counter()

    @property
    def store(self) -> Store:
        """The store itself, whatever the caller's scope."""
        return self._unscoped.store

    def within(self, caller: Caller) -> "Service":
        """The service as this caller reaches it. Every endpoint is given this one."""
        if not caller.scope:
            return self
        scoped, owner = copy(self), None if caller.operator else caller.user
        scoped.agent = self.agent.scoped(caller.scope, owner=owner)
        return scoped

    def view(self, caller: Caller) -> View:
        """What this caller sees and may do."""
        return View(self.policy, caller)

    async def run(
        self,
        view: View,
        *inputs: Message | Answer,
        prompt: bool = True,
        earlier: Mapping[str, str] | None = None,
        name: str | None = None,
        **options: Unpack[RunOptions[Any]],
    ) -> AsyncGenerator[list[Event], None]:
        """`agent.stream` for a caller, in batches of raw events. Leaving it never ends the turn.

        While an operator has the session, messages are stored, and no event ends the run.
        A reader that goes on to the end need not be `prompt` with the first batch. `earlier`
        and `name` are as in `RunRequest`.
        """
        caller, session = view.caller, options["session"]
        assert session is not None
        options = {"user": caller.user, "by": caller.user, **options}
        user = options["user"]
        options["authorize"] = lambda wait, answer: view.authorize(wait.replace(user=user), answer)
        if not caller.operator and any(type(each) is Resolve for each in inputs):
            raise HTTPError(403, "forbidden", "Only an operator may resolve an unknown call.")
        given = [i.replace(operator=caller.operator) if type(i) is Approve else i for i in inputs]
        if caller.scope and user != caller.user:
            await self._check_user(user, session)
        key = Key(user, session)
        self._check_room(caller, key)
        shared = SharedRun(self.drafts, self.store, key)
        relay = Relay(shared.note, prompt=prompt)

        def end(outcome: Outcome) -> None:
            relay.end(_failure_of(outcome, caller))
            shared.end()

        try:
            where, request = self.agent._request(given, options)
            request.earlier, request.name = earlier, name
            outcome = self.agent._begin(where, request, relay.put).outcome
        except Exception as error:
            raise http_error_of(error) from error
        self._hold(caller.person, key, outcome)
        outcome.add_done_callback(end)
        try:
            while batch := await relay.take():
                if _is_kept_for_an_operator(batch[-1]):
                    batch.pop()
                if batch:
                    yield batch
        finally:
            relay.leave()

    def sharing_woken_turns(self) -> AbstractContextManager[None]:
        """Within the block, followers also get the deltas of turns that no request began."""
        loop = asyncio.get_running_loop()

        def reader(key: Key, outcome: Outcome) -> Emit | None:
            if outcome.get_loop() is not loop:
                return None
            shared = SharedRun(self.drafts, self.store, key)
            outcome.add_done_callback(lambda _: shared.end())
            return lambda event: shared.note([event])

        return self.agent.streaming_to(reader)

    async def _check_user(self, user: str, session: str) -> None:
        """Refuse a turn for another tenant's user: it would have the deps of that name."""
        ours = await self.agent.sessions(user=user, limit=1)
        if not ours and await self._unscoped.sessions(user=user, limit=1):
            raise unknown(Key(user, session))

    def _check_room(self, caller: Caller, key: Key) -> None:
        if self.closing.is_set():
            raise _shutting_down()
        limits = self.limits
        if key in self._runs:  # a session runs one turn at a time, however many requests wait
            if self._runs[key] <= limits.queued_per_session:
                return
            full = f"The session has {limits.queued_per_session} requests queued"
        elif len(self._runs) >= limits.runs:
            full = f"The server runs {limits.runs} turns"
        elif not caller.operator and self._held[caller.person] >= limits.runs_per_user:
            full = f"You have {limits.runs_per_user} turns running"
        else:
            return
        raise HTTPError(429, "too_many_runs", f"{full}, which is the limit. Try again shortly.")

    def _hold(self, user: Person, key: Key, outcome: Outcome) -> None:
        def release(outcome: Outcome) -> None:
            self._runs[key] -= 1
            if not self._runs[key]:
                del self._runs[key]
                holder = self._holders.pop(key)
                self._held[holder] -= 1
                if not self._held[holder]:
                    del self._held[holder]

        if key not in self._runs:
            self._runs[key], self._holders[key] = 0, user
            self._held[user] += 1
        self._runs[key] += 1
        outcome.add_done_callback(release)


class SharedRun:
    """Shows one run's drafts to its followers, on this replica and on others."""

    def __init__(self, drafts: Drafts, store: Store, key: Key) -> None:
        self._all, self._own, self._store, self._key = drafts, RunDrafts(), store, key
        self._began = False
        self._first_look: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None

    def note(self, events: Sequence[Event]) -> None:
        """Take in its next events. Until it has a turn, the session's drafts are another run's."""
        self._began = self._began or any(
            isinstance(event, ev.TurnStarted | ev.TurnResumed) for event in events
        )
        if self._began:
            self._all.note(self._key, self._own, events)
        if self._own.open and self._first_look is None:
            self._first_look = asyncio.get_running_loop().call_later(WRITE_SECONDS, self._write)

    def end(self) -> None:
        """The run is over."""
        self._all.end(self._key, self._own)
        if self._first_look:
            self._first_look.cancel()
        if self._writing:
            self._writing.cancel()

    def _write(self) -> None:
        self._writing = asyncio.create_task(DraftWriter(self._store, self._key, self._own).run())


def _is_kept_for_an_operator(event: Event) -> bool:
    return event.type == "turn_finished" and event.result.reason == "taken_over"


def _failure_of(outcome: Outcome, caller: Caller) -> HTTPError | None:
    error = None if outcome.cancelled() else outcome.exception()
    if isinstance(error, InvalidAnswer) and not caller.operator:
        error = InvalidAnswer(error.notice)
    if isinstance(error, Exception):
        return http_error_of(error)
    return _shutting_down() if error or outcome.cancelled() else None  # nothing else cuts one off


def _shutting_down() -> HTTPError:
    return HTTPError(503, "shutting_down", "The server is shutting down. Try again.")
