"""Where a turn's time went: its requests, retries, calls, waits and sub-agents, with no gaps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from turnlog import InvalidInput, Key, LoggedRequest, Sessions, UnknownSession
from turnlog.server.policy import View
from turnlog.server.tail import tails
from turnlog.session import conversation as c
from turnlog.session.usage import Tokens

SHORTEST_GAP = 0.05  # seconds; a commit between two spans takes less

SpanKind = Literal["model", "attempt", "backoff", "tool", "agent", "wait", "other"]


class Span(Struct):
    """A stretch of time, in Unix seconds. It is within the nearest earlier one of a lesser `depth`.

    An `attempt` is a request that failed, and `backoff` the pause after it. `other` is time that
    nothing else accounts for: middleware, the store, or a worker that was lost. A `model` span is
    the `request`-th of its turn's requests, in the log of `child` if that is set.
    """

    kind: SpanKind
    name: str
    start: float
    end: float
    status: str = ""
    depth: int = 0
    usage: Tokens | None = None
    cost: float | None = None
    request: int | None = None
    child: str | None = None
    call: str | None = None


class Timeline(Struct):
    """One of a session's `turns`. `status` is `running`, `suspended`, or why it ended.

    Tokens and `cost` include the sub-agents'. `cost` is null if any request has no known price.
    They are a lower bound if the turn has ended or waits with `cut_off_requests` above 0.
    """

    turn: int
    turns: int
    status: str
    start: float
    end: float
    input_tokens: int
    output_tokens: int
    cost: float | None
    cut_off_requests: int
    spans: list[Span]


async def timeline_of(sessions: Sessions, view: View, key: Key, turn: int | None) -> Timeline:
    """The timeline of a turn, by default the latest."""
    latest = await sessions.latest_turn(key.session, user=key.user)
    turn = turn or latest.number
    items = await _items_of(sessions, view, key, turn)
    last = next(item for item in reversed(items) if isinstance(item, c.StartItem | c.EndItem))
    if isinstance(last, c.EndItem):
        status, end = str(last.result.reason), last.at
    else:
        status, end = latest.status, max(await sessions.now(), items[-1].at)
    spans = await _Spans(sessions, view, key, end).within(items, turn, items[0].at, end)
    result = last.result if isinstance(last, c.EndItem) else latest.result
    answered = [span for span in spans if span.usage]
    costs = [span.cost for span in answered]
    return Timeline(
        turn, latest.number, status, items[0].at, end,
        input_tokens=sum(span.usage.input_tokens for span in answered if span.usage),
        output_tokens=sum(span.usage.output_tokens for span in answered if span.usage),
        cost=sum(filter(None, costs)) if costs and None not in costs else None,
        cut_off_requests=result.usage.cut_off_requests if result else 0,
        spans=spans,
    )  # fmt: skip


async def _items_of(sessions: Sessions, view: View, key: Key, turn: int) -> list[c.Item]:
    async for tail in tails(sessions, key, await sessions.head(key.session, user=key.user)):
        items = [item for item in c.Conversation(view.events(tail)).items if item.turn == turn]
        if items and c.begins_turn(items[0]):
            return items
    raise InvalidInput(f"The session has no turn {turn}.")


class _Spans:
    """The spans of one log. Whatever has not ended lasts until `now`."""

    def __init__(self, sessions: Sessions, view: View, key: Key, now: float) -> None:
        self._sessions, self._view, self._key, self._now = sessions, view, key, now

    async def within(
        self, items: Sequence[c.Item], turn: int | None, start: float, end: float
    ) -> list[Span]:
        """The spans of these items, and `other` for what they leave of the time."""
        groups = [[span] for span in await self._requests(items, turn)]
        waits = [item for item in items if isinstance(item, c.WaitItem)]
        groups += [[self._wait(item)] for item in waits if not item.wait.path]
        for item in items:
            if isinstance(item, c.CallItem):
                groups += await self._call(item, waits)
        groups += [[gap] for gap in _gaps([group[0] for group in groups], start, end)]
        return [span for group in sorted(groups, key=lambda g: g[0].start) for span in group]

    async def _requests(self, items: Sequence[c.Item], turn: int | None) -> list[Span]:
        user, session, child = self._key
        if self._view.caller.operator:
            found = await self._sessions.requests(
                session, user=user, turn=turn, child=child or None
            )
            if found:
                return [
                    s for n, each in enumerate(found) for s in _attempts(each, n, child or None)
                ]
        replies = (item for item in items if isinstance(item, c.MessageItem))
        return [
            Span("model", r.message.model or "", r.started_at or r.at, r.at, usage=r.usage.tokens)
            for r in replies
            if r.usage
        ]

    def _wait(self, item: c.WaitItem) -> Span:
        status = "waiting" if item.status == "open" else item.status
        start, end = item.wait.created_at, item.ended_at or self._now
        return Span("wait", item.wait.name, start, end, status, call=item.wait.call_id)

    async def _call(self, item: c.CallItem, waits: Sequence[c.WaitItem]) -> list[list[Span]]:
        """The call's span, and those of its sub-agent. One that only waited has none."""
        own = [each for each in waits if each.wait.call_id == item.call_id]
        if any(each.status == "open" for each in own) or (
            own and item.result and not item.started_at
        ):
            return []
        ready = max([item.at, *(each.ended_at or 0 for each in own)])
        start, end = item.started_at or item.settled_at or ready, item.settled_at or self._now
        status = item.result.status if item.result else "running"
        span = Span("tool", item.name, start, end, status, call=item.call_id)
        if not (below := await self._child(item.call_id)):
            return [[span]]
        span.kind, span.start = "agent", min(start, below[0].at)
        child = _Spans(self._sessions, self._view, self._key.sibling(item.call_id), end)
        inner = await child.within(below, None, span.start, end)
        for each in inner:
            each.depth += 1
        return [[span, *inner]]

    async def _child(self, call_id: str) -> list[c.Item]:
        if self._view.caller.operator:
            user, session, _ = self._key
            with suppress(UnknownSession, InvalidInput):  # an imported call's id names no log
                events = await self._sessions.events(session, user=user, child=call_id)
                return c.Conversation(events).items
        return []


def _attempts(request: LoggedRequest, place: int, child: str | None) -> Iterator[Span]:
    failures = request.failed_attempts
    starts = [*(each.started_at for each in failures[1:]), request.started_at]
    for failure, again in zip(failures, starts, strict=False):
        cause = f"{failure.kind} {failure.status or ''}".strip()
        if failure.started_at < request.started_at:
            yield Span("attempt", failure.model, failure.started_at, failure.ended_at, cause)
            yield Span("backoff", "", failure.ended_at, again)
    usage = request.usage if request.usage.requests else None
    yield Span(
        "model", request.model, request.started_at, request.ended_at,
        "" if request.outcome == "answered" else request.outcome,
        usage=usage.tokens if usage else None, cost=usage.cost if usage else None,
        request=place, child=child,
    )  # fmt: skip


def _gaps(spans: Sequence[Span], start: float, end: float) -> Iterator[Span]:
    for begins, ends in [*sorted((span.start, span.end) for span in spans), (end, end)]:
        if begins - start > SHORTEST_GAP:
            yield Span("other", "", start, begins)
        start = max(start, ends)
