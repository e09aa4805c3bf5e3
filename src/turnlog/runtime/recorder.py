"""Keeps account of the attempts at one reply, so that the log can say what the model saw."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from turnlog.errors import ModelError
from turnlog.models.protocol import Deltas, Reply, Request, Settings, ToolSpec
from turnlog.runtime.config import AgentConfig, as_stored
from turnlog.runtime.scope import Scope
from turnlog.session.entries import Spent
from turnlog.session.sent import (
    AS_BEFORE,
    NO_PROMPT,
    FailedAttempt,
    Outcome,
    Prompt,
    Sent,
    Span,
    Tools,
    difference,
    edits_of,
)
from turnlog.session.text import valid_text
from turnlog.session.usage import Charge, Usage, cut_off_request, with_details

_NO_SETTINGS = Settings()


class _Sending:
    """One attempt, as it was when it left."""

    outcome: Outcome = "interrupted"
    failures: tuple[FailedAttempt, ...] = ()
    ended_at: float | None = None

    def __init__(self, scope: Scope, request: Request, may_be_edited: bool) -> None:
        self._state = state = scope.state
        self._version, self._messages = state.version, state.messages
        self._count, self._purpose = len(state.messages), str(request.purpose)
        edits = edits_of(state.messages, request.messages) if may_be_edited else ()
        config = scope.config
        system, place = _less_static(str(request.system), config.static.instructions)
        self._prompt = Prompt(
            request.model.id, config.static_digest, system, place,
            _tools(config, request.tools), _settings(request), edits,
        )  # fmt: skip
        self.started_at = time.time()

    def fail(self, error: Exception) -> None:
        self.outcome, self.ended_at = "failed", time.time()
        why = (
            (error.kind, error.status)
            if isinstance(error, ModelError)
            else (type(error).__name__, None)
        )
        self.failures += (FailedAttempt(self._prompt.model, self.started_at, self.ended_at, *why),)

    def sent(self) -> Sent:
        """Its record, for the very next entry."""
        state = self._state
        sent = difference(state.prompts.get(self._purpose, NO_PROMPT), self._prompt)
        if state.messages is not self._messages or len(state.messages) != self._count:
            sent = sent.replace(ago=state.version - self._version)
        if self.failures or self.outcome != "answered" or self._purpose != "step":
            sent = sent.replace(purpose=self._purpose, outcome=self.outcome, failures=self.failures)
        return sent

    def entry(self) -> Spent:
        """An entry of its own, for a request that no reply in the log stands for."""
        sent = self.sent().replace(started_at=self.started_at)
        return Spent(Usage(), sent=sent, at=self.ended_at or time.time())


class RequestRecorder:
    """Makes the attempts of one step, or of one side request. Call `close` afterwards.

    Args:
        may_be_edited: Whether the messages may be other than the log's.
    """

    def __init__(self, scope: Scope, *, may_be_edited: bool) -> None:
        self._scope, self._may_be_edited = scope, may_be_edited
        self._unlogged: list[_Sending] = []
        self._answered: _Sending | None = None

    async def generate(self, request: Request, deltas: Deltas) -> tuple[Reply, Usage]:
        """Make one attempt. The caller accounts for a reply's usage, and this for a failure's."""
        scope = self._scope
        if scope.config.static_digest:
            await scope.control.keep_static(scope.config.static_digest, scope.config.static)
        sending = _Sending(scope, request, self._may_be_edited)
        if self._unlogged and self._unlogged[-1].outcome == "failed":
            sending.failures = self._unlogged.pop().failures
        self._unlogged.append(sending)
        purpose = "subagent" if scope.parent and request.purpose == "step" else request.purpose
        try:
            reply = await request.model.generate(request, deltas)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, Exception):
                sending.fail(error)
            if isinstance(error, ModelError | asyncio.CancelledError):
                self._count_failure(request, error, purpose, sending.started_at)
            raise
        sending.outcome, sending.ended_at, self._answered = "answered", time.time(), sending
        return reply, metered(request, reply, purpose, sending.started_at)

    def _count_failure(
        self, request: Request, error: BaseException, purpose: str, at: float
    ) -> None:
        """Spend what the provider had counted, and mark the request if that may not be all."""
        scope, usage = self._scope, getattr(error, "usage", None)
        if isinstance(error, ModelError):
            is_cut_off = bool(usage and (error.kind == "unavailable" or not usage.total_tokens))
        else:
            is_cut_off = not scope.root.control.abandoned  # or else recovery marks it
        if usage and usage.total_tokens:
            [charge] = metered(request, Reply((), usage), purpose, at).charges
            scope.spend(Usage.of([charge.replace(cut_off=int(is_cut_off))]))
        elif is_cut_off:
            scope.spend(cut_off_request(request.model.id, purpose, at))

    def for_reply(self, *, answered: bool) -> Sent | None:
        """What the entry of a reply is to hold, if anything. All else is recorded before it.

        Args:
            answered: The reply carries the usage of the latest attempt that was answered.
        """
        own = self._answered if answered else None
        if own:
            self._unlogged.remove(own)
        self.close()
        return sent if own and (sent := own.sent()) is not AS_BEFORE else None

    def close(self, answered_as: Outcome = "discarded") -> None:
        """Record each request that is not in the log yet."""
        while self._unlogged:
            sending = self._unlogged.pop(0)
            if sending.outcome == "answered":
                sending.outcome = answered_as
            self._scope.control.note(sending.entry)


def metered(request: Request, reply: Reply, purpose: str, at: float) -> Usage:
    """What a request that was sent at this time has used, with its charge."""
    counts = (*reply.usage.counts[:-1], reply.usage.requests or 1)
    charge = Charge(
        *counts,
        model=reply.model or request.model.id,
        purpose=purpose,
        at=at,
        dollars=request.model.cost(reply.usage) if request.model.price else None,
    )
    if reply.usage.charges:
        charge = with_details(charge, reply.usage)
    return Usage(*counts, charges=(charge,))


def _less_static(system: str, static: str) -> tuple[str, int]:
    """The system prompt without the static instructions, and where they stood, or -1."""
    place = 0 if system.startswith(static) else system.find(static)  # a search costs far more
    if place >= 0:
        system = system[:place] + system[place + len(static) :]
    return valid_text(system), place


def _tools(config: AgentConfig, specs: Sequence[ToolSpec]) -> Tools:
    if specs is config.toolbox.specs:
        return ((0, len(specs)),) if specs else ()
    places = {spec: place for place, spec in enumerate(config.toolbox.specs)}
    tools: list[Span | dict[str, Any]] = []
    for spec in specs:
        if (place := places.get(spec)) is None:
            tools.append(_stored_spec(spec))
        elif tools and isinstance(last := tools[-1], tuple) and last[1] == place:
            tools[-1] = (last[0], place + 1)
        else:
            tools.append((place, place + 1))
    return tuple(tools)


_stored_spec = lru_cache(maxsize=2048)(as_stored)


def _settings(request: Request) -> dict[str, Any]:
    settings, own = request.settings, getattr(request.model, "settings", None)
    if isinstance(own, Settings) and own != _NO_SETTINGS:
        settings = own | settings
    if settings != _NO_SETTINGS:
        with suppress(TypeError, msgspec.MsgspecError):  # a custom model may take any object
            return as_stored(settings)
        return as_stored(settings.replace(extra={}))
    return {}
