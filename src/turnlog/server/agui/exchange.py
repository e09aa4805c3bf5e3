"""One AG-UI request, from its transcript to its last frame."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any

from starlette.responses import Response

from turnlog import Key, Message, Pending, Provide, Result, TurnlogError, UnknownSession
from turnlog import events as ev
from turnlog.runtime.call_leases import holding
from turnlog.server.agui.client_state import ClientState
from turnlog.server.agui.frames import error_frame
from turnlog.server.agui.intent import Intent, intent_of, is_covered, left_behind
from turnlog.server.agui.request import RunInput
from turnlog.server.agui.waits import Waits
from turnlog.server.client_tools import tools_for
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError, http_error_of, turn_failed
from turnlog.server.following import Follower
from turnlog.server.relay import ends_a_run
from turnlog.server.run_ids import run_name
from turnlog.server.service import Service
from turnlog.server.sse import EventStream, Frames
from turnlog.server.tail import tails
from turnlog.server.thread import NO_TURN, Thread, read_until
from turnlog.server.waits import time_for
from turnlog.server.wire import blocked_text, limit_text

_BLOCKED = ("stopped", "limit")  # a guard refused a message, or had no budget to judge it

_input: ContextVar[RunInput | None] = ContextVar("turnlog.agui", default=None)


def current_input() -> RunInput | None:
    """In instructions, tools and middleware: read the AG-UI request that began this run.

    Returns:
        The request, or `None` if the run was begun in another way.
    """
    return _input.get()


async def endpoint(connection: Connection, service: Service) -> Response:
    """Handle `POST /agui`.

    Args:
        connection: The HTTP request and its caller.
        service: The agent as that caller may use it.

    Returns:
        The stream of AG-UI events.
    """
    return respond(await connection.body(RunInput), connection, service)


def respond(
    request: RunInput, connection: Connection, service: Service, *, stock_chat: bool = False
) -> Response:
    """Run an AG-UI request that has been read already.

    Args:
        request: Its body.
        connection: The HTTP request and its caller.
        service: The agent as that caller may use it.
        stock_chat: Whether the client is a ready-made chat. One shows only messages, and sends
            none while it knows of an open interrupt.

    Returns:
        The stream of AG-UI events.
    """
    exchange = Exchange(request, service, connection, stock_chat)
    return EventStream(exchange.chunks(), connection, error_frame, until=service.closed)


class Exchange:
    """Works out what a request means, does it, and shows the client what came of it."""

    def __init__(
        self, request: RunInput, service: Service, connection: Connection, stock_chat: bool
    ) -> None:
        self._request, self._service, self._connection = request, service, connection
        self._is_stock_chat, caller = stock_chat, connection.caller
        self._agent, self._session, self._user = service.agent, request.thread_id, caller.user
        self._name = run_name(caller, self._session, request.run_id) if stock_chat else None
        self._declared = {tool.name for tool in request.tools or ()}
        self._view = service.view(caller)
        self._client = ClientState(request)
        self._turn = NO_TURN

    async def chunks(self) -> Frames:
        """The response's body."""
        _input.set(self._request)
        try:
            async with aclosing(self._answer()) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Exception as error:
            await self._fail(http_error_of(error))
        yield self._client.flush()

    async def _fail(self, refusal: HTTPError) -> None:
        client = self._client
        is_bad = refusal.code in ("invalid_input", "too_large", "not_editable")
        if is_bad or (refusal.code == "internal" and not client.began):
            with suppress(TurnlogError):  # left in the client, the message would fail each time
                await self._snapshot()
                client.mark()
                if not client.began:
                    client.show_statuses(await self._waits(self._pending))
        client.fail(refusal)

    async def _answer(self) -> Frames:
        client = self._client
        intent = await self._intent(self._is_covered)
        for is_last_try in (False, True):
            if intent.refusal and not intent.answers:
                await self._turn_away(intent.refusal, None)
                return
            if not (intent.messages or intent.answers or await self._is_stuck()):
                break
            try:
                async with aclosing(self._run(intent)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except HTTPError:  # another's answer, or a takeover, may have come just before
                if client.began or is_last_try or not (self._is_stock_chat and intent.answers):
                    raise
                tried, intent = intent, await self._intent(self._is_covered)
                if intent.answers == tried.answers:
                    raise
                continue
            if client.began or not (client.finished and client.finished.seq):
                for step in self._see_out, self._move_on:
                    async with aclosing(step()) as chunks:
                        async for chunk in chunks:
                            yield chunk
                await self._conclude(intent.refusal)
                return
            # The session has had this message before, further back than was read.
            client.finished, intent = None, await self._intent(lambda log: False)
        async with aclosing(self._catch_up()) as chunks:
            async for chunk in chunks:
                yield chunk

    def _is_covered(self, log: Thread) -> bool:
        return is_covered(self._request, log)

    async def _intent(self, enough: Callable[[Thread], bool]) -> Intent:
        key = Key(self._user, self._session)
        log, self._client.seq, self._turn = await read_until(self._agent, key, enough)
        self._client.last = log.last
        logged = {item.wait.id for item in log.waits if item.status == "open"}
        offered = [wait for wait in self._pending if wait.id in logged]
        waits = await self._waits(offered)
        return intent_of(
            self._request, log, waits,
            operator=self._turn.operator, stock_chat=self._is_stock_chat,
        )  # fmt: skip

    async def _is_stuck(self) -> bool:
        """Whether the client is trying again at a turn that failed, or whose wait has expired."""
        request, turn = self._request, self._turn
        failed = turn.result is not None and turn.result.reason == "failed"
        now = await time_for(self._agent, turn.pending)
        late = turn.status == "suspended" and any(wait.expired(now) for wait in turn.pending)
        return late or (failed and bool(request.conversation or request.resume))

    async def _run(self, intent: Intent) -> Frames:
        client, buffer = self._client, self._client.buffer
        declared = self._request.tools or ()
        self._connection.store_inputs([*intent.answers, *intent.messages, *declared])
        if intent.rewind and self._turn.status == "running":
            self._agent.model.check(intent.messages)
            await self._agent.cancel(self._session, user=self._user)
        client.sent = {message.id: message for message in intent.messages}
        provided = {answer.id for answer in intent.answers if isinstance(answer, Provide)}
        waits = await self._waits(self._pending)
        buffer.given = {wait.call_id for wait in waits.frontend if wait.id in provided}
        buffer.stale, client.watched = intent.stale, {w.call_id for w in waits.statuses}
        tools = tools_for(self._agent, declared)
        run = self._service.run(
            self._view, *intent.answers, *intent.messages,
            session=self._session, key=intent.key, rewind=intent.rewind, tools=tools,
            if_pending="queue", if_running="queue", prompt=False, earlier=intent.earlier,
            name=self._name,
        )  # fmt: skip
        yield client.flush()
        async with aclosing(run) as batches:
            async for batch in batches:
                if (is_first := not client.began) and not intent.rewind:
                    stored = (e.seq for e in batch if isinstance(e, ev.DurableEvent) and e.seq)
                    buffer.stale |= next(stored, 0) > client.seq + ev.SEQ_STRIDE  # others between
                client.show(self._after_rewind(batch) if intent.rewind else batch, self._view)
                if buffer.stale and client.began:
                    await self._snapshot()
                if is_first and client.began:
                    client.mark()
                if not ends_a_run(batch):
                    yield client.flush()

    async def _see_out(self) -> Frames:
        """Show the rest of the turn that a stock chat stopped reading to send a blocked message."""
        client, key = self._client, Key(self._user, self._session)
        if not (self._is_stock_chat and (blocked := client.finished)) or client.began:
            return
        _, client.seq, self._turn = await read_until(self._agent, key, lambda log: True)
        if self._turn.status == "running" and blocked.result.reason in _BLOCKED:
            client.finished = None
            async with aclosing(self._follow()) as chunks:
                async for chunk in chunks:
                    yield chunk
            client.finished, client.began = blocked, False
            self._turn = await self._agent.latest_turn(self._session, user=self._user)

    async def _move_on(self) -> Frames:
        """End the calls that a stock chat has left behind. Its next resume might answer them."""
        finished, last = self._client.finished, self._request.conversation[-1:]
        result = finished.result if finished else self._turn.result
        if not (self._is_stock_chat and result and last) or self._turn.operator:
            return
        waits = await self._waits(result.pending)
        if not waits.frontend or (waits.interrupts and last[0].role != "user"):
            return
        log, *_ = await read_until(self._agent, Key(self._user, self._session), self._is_covered)
        if not (results := left_behind(self._request, log, waits)):
            return
        try:
            async with aclosing(self._run(Intent(answers=results, stale=True))) as chunks:
                async for chunk in chunks:
                    yield chunk
        except HTTPError as error:
            if error.code != "invalid_answer":
                raise
            # Another of its requests has ended them first.
            self._turn = await self._agent.latest_turn(self._session, user=self._user)
            self._client.finished = None
            await self._look_again()

    def _after_rewind(self, batch: list[ev.Event]) -> list[ev.Event]:
        """The events without the end of the turn that an edit takes back: the client dropped it."""
        for place, event in enumerate(batch):
            if isinstance(event, ev.RewindEvent):
                self._turn = NO_TURN.replace(background=self._turn.background)
                return batch[place + 1 :]
        return batch

    async def _conclude(self, refusal: str | None) -> None:
        """End a run that was taken in, blocked by a guard, or kept for an operator."""
        client, finished = self._client, self._client.finished
        if refusal and not self._is_stock_chat:  # only a takeover refuses a part of its answers
            raise HTTPError(409, "taken_over", refusal)
        if refusal:  # the rest of its answers were taken
            self._turn = await self._agent.latest_turn(self._session, user=self._user)
            await self._turn_away(refusal, None)
            return
        if finished is None:
            if client.buffer.stale:
                await self._look_again()
            client.finish(None, await self._last_waits(self._turn.pending), None)
            return
        result, before = self._view.result(finished.result), self._turn.result
        if not client.began:
            needs_words = self._is_stock_chat and result.reason in _BLOCKED
            await self._turn_away(blocked_text(result) if needs_words else result.text, result)
            return
        self._tell_of_limit(result)
        usage = result.usage
        if before and before.turn == result.turn:  # earlier runs of the turn have told their part
            usage -= before.usage
        client.finish(result, await self._last_waits(result.pending), usage)

    async def _turn_away(self, text: str, result: Result[Any] | None) -> None:
        """End a run that began no turn, with a reply that is not stored."""
        await self._look_again()
        self._say(text)
        self._client.is_turned_away = bool(text)
        self._client.finish(result, await self._last_waits(self._turn.pending), None)

    def _tell_of_limit(self, result: Result[Any]) -> None:
        """A stock chat shows only messages, so it is told in one that is not stored."""
        if self._is_stock_chat and (text := limit_text(result)):
            self._say(text)

    def _say(self, text: str) -> None:
        self._client.encoder.reply(Message.assistant(text, id=f"reply:{self._request.run_id}"))

    async def _catch_up(self) -> Frames:
        """Show the log as it is, and then the rest of a turn that is running, in any process."""
        client = self._client
        if not client.seq and self._request.conversation:
            raise HTTPError(
                400, "invalid_input", "A new thread must end with a message of the user."
            )
        if not (is_running := self._turn.status == "running"):
            await self._look_again()  # the turn may have ended since `seq` was read
        else:
            async with aclosing(self._follow()) as chunks:
                async for chunk in chunks:
                    yield chunk
        async with aclosing(self._move_on()) as chunks:
            async for chunk in chunks:
                yield chunk
        result = client.finished.result if client.finished else self._turn.result
        if is_running:
            if result and result.reason == "failed":
                raise turn_failed()
            if client.buffer.stale or (result and result.pending):
                await self._snapshot()
        last = client.last
        if result and (is_running or (last and last.turn == result.turn)):  # nothing is said since
            self._tell_of_limit(self._view.result(result))
        waits = await self._last_waits(result.pending if result else ())
        client.finish(result and self._view.result(result), waits, None)

    async def _follow(self) -> Frames:
        """The log so far, the rest of its turn, and the reply to what is queued behind that."""
        client, key = self._client, Key(self._user, self._session)

        def encode(event: ev.Event) -> bytes:
            client.show([event], self._view)
            return client.flush()

        def is_over() -> object:
            ended = client.finished and client.finished.result.turn >= self._turn.number
            return ended and not client.queued

        async with holding(self._agent._logs, self._name):
            await self._snapshot()
            yield client.flush()
            past = await anext(tails(self._agent, key, client.seq))
            follower = Follower(self._service, key, client.seq, past, encode, deltas=True)
            async with aclosing(follower.frames(is_over)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _look_again(self) -> None:
        with suppress(UnknownSession):
            self._client.seq = await self._agent.head(self._session, user=self._user)
        await self._snapshot()

    async def _snapshot(self) -> None:
        client = self._client
        async with self._connection.reading():
            events = await self._agent.events(self._session, user=self._user) if client.seq else []
        client.snapshot(Thread(self._view.events(e for e in events if e.seq <= client.seq)))

    @property
    def _pending(self) -> list[Pending]:
        return [*self._turn.background_pending, *self._turn.pending]

    async def _last_waits(self, of_the_turn: Sequence[Pending]) -> Waits:
        """The waits that a run ends on, with those that are in the background by now."""
        if not (self._turn.background or self._client.has_background):
            return await self._waits(of_the_turn)
        turn = await self._agent.latest_turn(self._session, user=self._user)
        return await self._waits([*turn.background_pending, *of_the_turn])

    async def _waits(self, pending: Sequence[Pending]) -> Waits:
        # An interrupt that cannot be answered would keep a stock chat from the operator.
        view = self._view.during(self._turn.operator) if self._is_stock_chat else self._view
        return Waits(pending, view, self._declared, await time_for(self._agent, pending))
