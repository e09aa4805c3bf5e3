"""What every endpoint shares: the agent, its limits, and the turns that outlive their requests."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from copy import copy
from typing import Any, Unpack

from turnlog import Agent, Answer, Approve, Event, Key, Message, RunOptions, Store
from turnlog.log.logs import unknown
from turnlog.server.access import Caller
from turnlog.server.draft_log import DraftWriter
from turnlog.server.drafts import Drafts, RunDrafts
from turnlog.server.errors import HTTPError, http_error_of
from turnlog.server.limits import Accounts, Limits
from turnlog.server.policy import Policy, View
from turnlog.server.worklist import SharedWorklist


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
        self.worklist = SharedWorklist()
        self._unscoped = agent
        self._pumps: set[asyncio.Task[None]] = set()
        self._held: Counter[str] = Counter()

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
        self, view: View, *inputs: Message | Answer, **options: Unpack[RunOptions[Any]]
    ) -> AsyncGenerator[list[Event], None]:
        """`agent.stream` for a caller, in batches of raw events. Leaving it never ends the turn.

        While an operator has the session, messages are stored, and there is no batch.
        """
        caller, session = view.caller, options["session"]
        assert session is not None
        options = {"user": caller.user, "by": caller.user, **options}
        user = options["user"]
        options["authorize"] = lambda wait, answer: view.authorize(wait.replace(user=user), answer)
        given = [i.replace(operator=caller.operator) if type(i) is Approve else i for i in inputs]
        if caller.scope and user != caller.user:
            await self._check_user(user, session)
        self._check_room(caller)
        relay = Relay()
        work = self._pump(Key(user, session), given, options, relay)
        self._hold(caller.user, asyncio.create_task(work))
        try:
            while batch := await relay.take():
                yield batch
        finally:
            relay.leave()

    async def _pump(
        self, key: Key, inputs: Sequence[Message | Answer], options: RunOptions[Any], relay: "Relay"
    ) -> None:
        """Read a run to its end, whether anyone else does or not."""
        drafts, sharing = RunDrafts(), None
        failure: HTTPError | None = _shutting_down()  # nothing else cancels a run
        try:
            stream, began = self.agent.stream(*inputs, **options), False
            async for first in stream:
                batch = [first, *stream.ready()]
                self.drafts.note(key, drafts, batch)
                if drafts.open and sharing is None:
                    sharing = asyncio.create_task(DraftWriter(self.store, key, drafts).run())
                began = began or any(map(_is_of_a_turn, batch))
                if began:
                    await relay.give(batch)
            failure = None
        except Exception as error:
            failure = http_error_of(error)
        finally:
            self.drafts.end(key, drafts)
            relay.end(failure)
            if sharing:
                sharing.cancel()
                await asyncio.wait([sharing])

    async def _check_user(self, user: str, session: str) -> None:
        """Refuse a turn for another tenant's user: it would have that user's notes and deps."""
        ours = await self.agent.sessions(user=user, limit=1)
        if not ours and await self._unscoped.sessions(user=user, limit=1):
            raise unknown(Key(user, session))

    def _check_room(self, caller: Caller) -> None:
        if self.closing.is_set():
            raise _shutting_down()
        limits = self.limits
        if len(self._pumps) >= limits.runs:
            full = f"The server runs {limits.runs} turns"
        elif not caller.operator and self._held[caller.user] >= limits.runs_per_user:
            full = f"You have {limits.runs_per_user} turns running"
        else:
            return
        raise HTTPError(429, "too_many_runs", f"{full}, which is the limit. Try again shortly.")

    def _hold(self, user: str, pump: asyncio.Task[None]) -> None:
        def release(pump: asyncio.Task[None]) -> None:
            self._pumps.remove(pump)
            self._held[user] -= 1
            if not self._held[user]:
                del self._held[user]

        self._pumps.add(pump)
        self._held[user] += 1
        pump.add_done_callback(release)


class Relay:
    """Hands batches to a reader one at a time, so that a slow one's deltas merge in the run."""

    def __init__(self) -> None:
        self._batch: list[Event] = []
        self._ready, self._taken = asyncio.Event(), asyncio.Event()
        self._left = self._ended = False
        self._failure: HTTPError | None = None

    async def give(self, batch: list[Event]) -> None:
        """Pass a batch on, once the one before it was taken."""
        if self._batch and not self._left:
            self._taken.clear()
            await self._taken.wait()
        self._batch = batch
        self._ready.set()

    def end(self, failure: HTTPError | None) -> None:
        """There will be no more."""
        self._ended, self._failure = True, failure
        self._ready.set()

    async def take(self) -> list[Event]:
        """The next batch, or an empty one at the end."""
        if not (self._batch or self._ended):
            self._ready.clear()
            await self._ready.wait()
        batch, self._batch = self._batch, []
        self._taken.set()
        if self._failure and not batch:
            raise self._failure
        return batch

    def leave(self) -> None:
        """The reader has gone."""
        self._left = True
        self._taken.set()


def _is_of_a_turn(event: Event) -> bool:
    if event.type == "turn_finished":
        return event.result.reason != "taken_over"
    return event.type != "message"


def _shutting_down() -> HTTPError:
    return HTTPError(503, "shutting_down", "The server is shutting down. Try again.")
