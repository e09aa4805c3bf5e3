"""One request of `useChat`, from the client's messages to the last chunk."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Unpack

from starlette.responses import Response

from turnlog import (
    Answer,
    InvalidInput,
    Key,
    Message,
    Provide,
    Result,
    RunOptions,
    TakenOver,
    TurnlogError,
    UnknownSession,
)
from turnlog import events as ev
from turnlog.server.ai_sdk.encoder import ChunkEncoder
from turnlog.server.ai_sdk.parts import key_of as key_of_part
from turnlog.server.ai_sdk.request import ChatRequest, ClientMessage
from turnlog.server.ai_sdk.succession import Page, Succession
from turnlog.server.ai_sdk.transcript import Transcript, UIMessage, reply_after
from turnlog.server.client_tools import ClientTool, tools_for
from turnlog.server.connection import Connection
from turnlog.server.edits import (
    edit_of,
    has_every_version,
    key_of,
    not_editable,
    repeats_an_edit,
    undoes_an_operator,
    was_taken_back,
)
from turnlog.server.errors import HTTPError, Json, http_error_of, turn_failed
from turnlog.server.following import Follower
from turnlog.server.relay import ends_a_run
from turnlog.server.service import Service
from turnlog.server.sse import EventStream, Frames
from turnlog.server.tail import tails
from turnlog.server.thread import NO_SESSION, Line, Thread, read_until
from turnlog.server.waits import live_waits, own_waits, passed_over, ran_last
from turnlog.server.wire import blocked_text
from turnlog.session.answers import TOO_LATE
from turnlog.session.conversation import CallItem, Conversation, EndItem, Projection, WaitItem
from turnlog.session.originals import differs, is_edit

_BEGINS = (ev.TurnStarted, ev.TurnResumed)
_BAD_ANSWER = ("invalid_answer", "invalid_input", "too_large")


async def send(connection: Connection, service: Service) -> Response:
    """Take a message, an edit, a regeneration or answers, and stream the reply."""
    request = await connection.body(ChatRequest)
    exchange = Exchange(request.id, connection, service, request.declared)
    return exchange.respond(await exchange.plan(request))


async def resume(connection: Connection, service: Service) -> Response:
    """The reply of a turn that runs or waits, from its start; or no content."""
    exchange = Exchange(connection.path_param("chat"), connection, service)
    chunks = await exchange.plan_resume()
    return exchange.respond(chunks) if chunks else Response(status_code=204)


async def history(connection: Connection, service: Service) -> Response:
    """A chat's messages. One that has not begun has none."""
    caller, chat = connection.caller, connection.path_param("chat")
    view, events = service.view(caller), []
    async with connection.reading():
        with suppress(UnknownSession):
            events = await service.agent.events(chat, user=caller.user)
            view = view.during((await service.agent.latest_turn(chat, user=caller.user)).operator)
        transcript = Transcript(view, Conversation(view.events(events)).items)
    messages = transcript.messages + transcript.queued
    return Json([message.json() for message in messages if message.parts])


class Exchange:
    """A `plan` reads the log and raises for a bad request. The chunks that it gives do the rest."""

    def __init__(
        self,
        session: str,
        connection: Connection,
        service: Service,
        declared: Sequence[ClientTool] = (),
    ) -> None:
        self._connection, self._service, self._declared = connection, service, declared
        self._agent, self._key = service.agent, Key(connection.caller.user, session)
        self._view = service.view(connection.caller)
        self._deltas = connection.request.query_params.get("deltas")
        self._unfinished: ClientMessage | None = None
        self._log, self._head, self._turn = NO_SESSION
        self._encoder = ChunkEncoder(Transcript(self._view), Projection(), self._is_pages)
        self._succession = Succession(service.store, self._key)
        self._began = self._is_new_message = False
        self._result: Result[Any] | None = None

    def respond(self, chunks: Frames) -> Response:
        """The response that streams these chunks."""
        response = EventStream(chunks, self._connection, self._fail, until=self._service.closed)
        response.headers["x-vercel-ai-ui-message-stream"] = "v1"
        return response

    def _fail(self, error: HTTPError) -> bytes:
        return self._encoder.fail(error)

    def _is_pages(self, name: str) -> bool:
        tool = self._agent.tools.get(name)
        return bool(tool.external) if tool else any(x.name == name for x in self._declared)

    # What a request means

    async def plan(self, request: ChatRequest) -> Frames:
        """What to do for a posted request."""
        subject, self._succession.pages = request.subject, request.pages[-1:]
        if subject.role == "assistant" or request.message_id or request.trigger != "submit-message":
            await self._succession.begin()
        if subject.role == "assistant":
            if request.trigger == "regenerate-message":  # of a reply that follows another
                raise not_editable("unasked")
            return await self._plan_answers(request)
        if subject.role != "user":
            raise InvalidInput("The last message must be the user's, or a reply with answers.")
        message = subject.said()
        with suppress(UnknownSession):
            self._turn = await self._agent.latest_turn(self._key.session, user=self._key.user)
        if request.message_id or request.trigger == "regenerate-message":
            await self._read(lambda log: has_every_version(log, message.id))
        elif self._turn.status != "over" or self._has_failed:
            await self._read(lambda log: True)
        if message.id in self._log.places:
            return await self._plan_again(request, message)
        if was_taken_back(self._log, message):
            raise _taken_back()
        if request.named_reply and message.id not in self._log.rewound:
            raise _no_such_reply()  # its session was deleted, and only the client has the message
        return await self._plan_message(request, message)

    async def plan_resume(self) -> Frames | None:
        """What to show a client that has reloaded, if a turn is open."""
        await self._read(lambda log: True)
        if self._turn.status == "over":
            return None
        await self._succession.begin()
        transcript = self._prime()
        said = [m.id for m in transcript.messages + transcript.queued if m.role == "user"]
        self._succession.pages = [Page(id, loaded) for id in said[-1:] for loaded in (True, False)]
        replies = [m for m in transcript.messages[-1:] if m.id == transcript.reply_id]
        return self._catch_up(replies) if replies or self._turn.status == "running" else None

    async def _plan_message(self, request: ChatRequest, message: Message) -> Frames:
        """A new message ends what its sender was shown, and has left unanswered."""
        self._unfinished, self._is_new_message = request.unfinished, True
        handed = await self._overtake(request, message)
        waits, key = self._turn.pending, key_of(message, self._log.rewound)
        view = self._view.during(self._turn.operator)
        own = await own_waits(self._agent, view, waits)
        answers = list(request.answers(own)) if own else []
        aside = await own_waits(self._agent, view, self._turn.background_pending)
        given = list(request.answers(aside)) if aside else []
        if self._turn.operator:  # the message is for them, and ends no wait
            return self._send(message, [*given, *answers, message], key=key)
        if len(request.messages) > 1:
            shown = [
                wait for wait in own if request.shows(wait) or f"{wait.kind}:{wait.id}" in handed
            ]
        else:  # a transport may send only the last message
            shown = own if ran_last(self._log, self._key.user) else []
        if shown and len(shown) == len(waits) and not answers:  # a turn of its own can be edited
            return self._send(message, [*given, message], key=key, if_pending="cancel")
        answers += passed_over(shown, answers)
        return self._send(message, [*given, *answers, message], key=key)

    async def _overtake(self, request: ChatRequest, message: Message) -> set[str]:
        """Become the page's latest stream. Gives the waits that crossed its message on the way."""
        page, handed = request.overtakes, set[str]()
        if page and not self._turn.number:
            self._succession.take_over_later(page, message.id)
        elif page:
            if handed := await self._succession.take_over(page, message.id):
                await self._read(lambda log: True)
        elif self._turn.number and self._turn.status == "over":
            await self._succession.clear()
        return handed

    async def _plan_again(self, request: ChatRequest, message: Message) -> Frames:
        """For a message that the log has: an edit, a regeneration, late answers, or a repeat."""
        log, place = self._log, self._log.places[message.id]
        line = log.lines[place]
        if line.message.role != "user":
            raise InvalidInput(f"The id {message.id!r:.80} belongs to a reply.")
        replies = self._replies_to(message)
        if request.trigger == "regenerate-message" and not replies and _precedes_a_reply(log, line):
            raise not_editable("unasked")
        names_it = request.trigger == "submit-message" and request.message_id == message.id
        retries = request.trigger == "regenerate-message" and not request.named_reply
        edits = (names_it or retries) and is_edit(message, line.message)
        if edits and (repeats_an_edit if names_it else was_taken_back)(log, message):
            raise not_editable("taken_back")  # a late copy looks just the same
        if not (edits or self._regenerates(request, replies, line)):
            waits = [*self._turn.pending, *self._turn.background_pending]
            answers = list(request.answers(await own_waits(self._agent, self._view, waits)))
            return self._answer(answers) if answers else self._catch_up(replies, line.turn)
        if self._turn.operator:
            raise TakenOver(self._turn.operator)
        edit = edit_of(log, place, [message if edits else line.message])
        if edit is None or (undoes_an_operator(log, edit.turn) and not self._view.caller.operator):
            raise not_editable("operator")
        if edit.takes_more:  # replies above it, which the client would go on showing
            raise not_editable("mid_turn")
        self._encoder = ChunkEncoder(Transcript(self._view), Projection(), self._is_pages)
        return self._send(message, edit.messages, key=edit.key, rewind=edit.turn)

    def _regenerates(self, request: ChatRequest, replies: list[UIMessage], line: Line) -> bool:
        """A client also tries again with `regenerate`, after any error."""
        if request.trigger != "regenerate-message":
            return False
        if named := request.named_reply:
            return any(reply.id == named for reply in replies)  # or else that has been done
        if not request.message_id and _has_moved_on(self._log, line):
            return False  # it means the sender's last reply, so it is late, or from a stale tab
        is_unfinished = self._turn.status == "running" or self._has_failed
        if line.turn == self._turn.number and is_unfinished:
            return False
        return not self._has_acted_anew(line)

    def _has_acted_anew(self, line: Line) -> bool:
        """Whether this message's turn is a regeneration already, and has made calls.

        A request that names no reply looks the same each time, so it is then taken for a repeat.
        """
        if not any(isinstance(x, CallItem) and x.turn == line.turn for x in self._log.items):
            return False
        before = self._log.rewound.get(line.message.id)
        return before is not None and not differs(before[-1].message, line.message)

    async def _plan_answers(self, request: ChatRequest) -> Frames:
        held = request.subject.parts
        keys = [key for part in held if (key := key_of_part(part))]

        def reaches(log: Thread) -> bool:
            self._log = log
            homes = self._prime().homes
            return not keys or any(key in homes for key in keys)

        await self._read(reaches)
        homes = self._encoder.transcript.homes
        replies = list({homes[key].id: homes[key] for key in keys if key in homes}.values())
        if not self._head or (keys and not replies and self._turn.status != "running"):
            raise _no_such_reply()
        self._encoder.adopt(held)
        waits = [*self._turn.pending, *self._turn.background_pending]
        live = await live_waits(self._agent, waits)
        answers = list(request.answers(live))
        own = list(request.answers(filter(self._view.is_answerable, live)))
        if self._turn.operator and 0 < len(own) < len(answers):
            return self._answer(own, then=http_error_of(TakenOver(self._turn.operator)))
        if answers or len(live) < len(waits):
            return self._answer(answers)
        if self._turn.status != "running" and not self._has_failed:
            await self._refuse_late_results(request.results_elsewhere)
        return self._catch_up(replies, replies[-1].turn if replies else None)

    async def _refuse_late_results(self, ids: set[str]) -> None:
        """No stream can correct an earlier reply, so a result that came too late is an error."""

        def waits_in(log: Thread) -> list[WaitItem]:
            return [item for item in log.waits if {item.id, item.wait.call_id} & ids]

        if not ids:
            return
        async with self._connection.reading():
            log, *_ = await read_until(self._agent, self._key, lambda log: bool(waits_in(log)))
        for item in waits_in(log):
            is_unanswered = item.status != "open" and not isinstance(item.answer, Provide)
            if is_unanswered and item.wait.kind != "approval":
                raise HTTPError(409, "invalid_answer", f"{TOO_LATE} Load the chat again.")

    # Doing it

    async def _send(
        self,
        message: Message,
        inputs: Sequence[Message | Answer],
        **options: Unpack[RunOptions[Any]],
    ) -> Frames:
        try:
            async with aclosing(self._run(inputs, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except HTTPError:
            await self._succession.give_back()
            raise
        result = self._result
        if self._began or result is None:
            yield self._encoder.finish(result)
        elif result.turn:  # another request has run its turn
            await self._read(lambda log: message.id in log.places)
            replies, place = self._replies_to(message), self._log.places.get(message.id)
            if place is None or ("rewind" in options and not replies):
                raise _taken_back()
            await self._clear_unfinished()
            async with aclosing(self._catch_up(replies, result.turn)) as chunks:
                async for chunk in chunks:
                    yield chunk
        else:
            await self._succession.give_back()
            yield self._blocked(result)

    async def _prepare_for(self, batch: Sequence[ev.Event]) -> None:
        """Get ready for the reply to a new message, if its run begins in this batch."""
        first = next((event for event in batch if isinstance(event, _BEGINS)), None)
        if isinstance(first, ev.TurnResumed):  # that turn may have gone on since the plan was made
            self._head = first.seq - 1
            async with self._connection.reading():
                self._log = Thread(await anext(tails(self._agent, self._key, self._head)))
            self._prime().reply_id = reply_after(first.seq, first.at)  # no earlier reply is reached
        if first:
            await self._clear_unfinished()

    async def _clear_unfinished(self) -> None:
        """Empty the client's last reply if the log lacks its text. Its turn must be over by now."""
        reply, self._unfinished = self._unfinished, None
        if reply is None:
            return

        def reaches(log: Thread) -> bool:
            return any(reply_after(event.seq, event.at) == reply.id for event in log.events)

        async with self._connection.reading():
            log, *_ = await read_until(self._agent, self._key, reaches)
        items = Conversation(self._view.events(log.events)).items
        if not Transcript(self._view, items).holds(reply.parts):
            self._encoder.empty(reply.id)

    def _blocked(self, result: Result[Any]) -> bytes:
        """What a guard said in place of a reply, or else an error."""
        if not result.text:
            raise HTTPError(403, "blocked", blocked_text(result))
        self._encoder.reply(result.text)
        return self._encoder.finish(result)

    async def _answer(self, answers: list[Answer], then: HTTPError | None = None) -> Frames:
        """Give answers, and `then` refuse the client's others, which would have had all refused."""
        try:
            async with aclosing(self._run(answers)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except HTTPError as error:
            if not self._began:
                with suppress(TurnlogError):  # another's answer may have come first
                    await self._show_news()
                self._encoder.refuse(for_good=error.code in _BAD_ANSWER)
                yield self._encoder.flush()
            raise
        result = self._result
        if not self._began:  # they were for the background, or another request gave them first
            await self._show_news()
        if result and not result.turn and result.reason == "stopped":
            self._encoder.refuse(for_good=True)
            yield self._encoder.flush()
            yield self._blocked(result)
        elif then:
            self._encoder.refuse(for_good=False)
            yield self._encoder.fail(then)
        else:
            self._encoder.refresh()
            yield self._encoder.finish(self._result if self._began else None)

    async def _show_news(self) -> None:
        session, user = self._key.session, self._key.user
        self._show(await self._agent.events(session, user=user, after=self._head))
        await self._ask()

    async def _ask(self) -> None:
        """Send what asks the page something, unless it has a later stream for that."""
        if (encoder := self._encoder).is_holding:
            encoder.release(may_ask=await self._succession.may_ask(encoder.handing))

    async def _catch_up(self, replies: list[UIMessage], turn: int | None = None) -> Frames:
        """Show replies as they stand, and then the rest of their turn, by default the latest."""
        for reply in replies:
            self._encoder.show(reply)
        await self._ask()
        yield self._encoder.flush()
        is_latest = turn in (None, self._turn.number)
        ends = [x.result for x in self._log.items if isinstance(x, EndItem) and x.turn == turn]
        self._result = self._turn.result if is_latest else ends[-1] if ends else None
        if is_latest and (self._has_failed or self._turn.status == "running"):
            async with aclosing(self._run([]) if self._has_failed else self._follow()) as chunks:
                async for chunk in chunks:
                    yield chunk
        if self._result and self._result.reason == "failed":
            raise turn_failed()
        yield self._encoder.finish(self._result)

    async def _run(
        self, inputs: Sequence[Message | Answer], **options: Unpack[RunOptions[Any]]
    ) -> Frames:
        self._connection.store_inputs([*inputs, *self._declared])
        if "rewind" in options and self._turn.status == "running":
            self._agent.model.check([each for each in inputs if isinstance(each, Message)])
            await self._agent.cancel(self._key.session, user=self._key.user)
        options = {
            "session": self._key.session,
            "if_pending": "queue",
            "if_running": "queue",
            **options,
        }
        options["tools"] = tools_for(self._agent, self._declared)
        run = self._service.run(self._view, *inputs, prompt=False, **options)
        async with aclosing(run) as batches:
            async for batch in batches:
                if self._is_new_message and not self._began:
                    await self._prepare_for(batch)
                elif not self._began and self._skips_to_the_end(batch) and _only_answers(inputs):
                    await self._show_news()
                self._show(batch)
                await self._ask()
                if not ends_a_run(batch):
                    yield self._encoder.flush()

    def _skips_to_the_end(self, batch: Sequence[ev.Event]) -> bool:
        """A run that repeats another gives only the end of the turn that the other has run."""
        return type(batch[0]) is ev.TurnFinished and batch[0].seq > self._head

    async def _follow(self) -> Frames:
        def is_over() -> object:
            return self._result and self._result.turn >= self._turn.number

        def encode(event: ev.Event) -> bytes:
            self._show([event])
            return self._encoder.flush()

        past, deltas = self._log.events, self._deltas != "false"
        follower = Follower(self._service, self._key, self._head, past, encode, deltas=deltas)
        async with aclosing(follower.frames(is_over)) as chunks:
            async for chunk in chunks:
                yield chunk
        await self._ask()

    def _show(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if not isinstance(event, ev.DurableEvent):
                if shown := self._previewed(event):
                    self._encoder.take(shown)
                continue
            self._began |= isinstance(event, _BEGINS)
            if isinstance(event, ev.TurnFinished):
                self._result = self._view.result(event.result)
            if event.seq > self._head:
                self._head = event.seq
                if logged := self._view.durable(event):
                    self._encoder.commit(logged)

    def _previewed(self, event: ev.Event) -> ev.Event | None:
        """What to show ahead of the log. No retry or cancel keeps reasoning or half a call."""
        if self._deltas == "false" or (type(event) is ev.ArgsDelta and self._deltas != "all"):
            return None
        if type(event) is ev.ThinkingDelta and self._deltas != "all":
            event = event.replace(text="")  # its part begins, and keeps its place
        return self._view.event(event)

    # The log

    @property
    def _has_failed(self) -> bool:
        return self._turn.result is not None and self._turn.result.reason == "failed"

    async def _read(self, enough: Callable[[Thread], bool]) -> None:
        async with self._connection.reading():
            self._log, self._head, self._turn = await read_until(self._agent, self._key, enough)
        self._view = self._view.during(self._turn.operator)

    def _prime(self) -> Transcript:
        """Have the encoder go on from what was read."""
        events = self._view.events(self._log.events)
        transcript = Transcript(self._view, Conversation(events).items)
        self._encoder = ChunkEncoder(transcript, Projection(events), self._is_pages)
        return transcript

    def _replies_to(self, message: Message) -> list[UIMessage]:
        """What the agent said after a message, in the same turn."""
        messages = self._prime().messages
        place = next((n for n, each in enumerate(messages) if each.id == message.id), None)
        later = [] if place is None else messages[place:]
        return [m for m in later if m.id.startswith("reply:") and m.turn == later[0].turn]


def _only_answers(inputs: Sequence[Message | Answer]) -> bool:
    return not any(isinstance(each, Message) for each in inputs)


def _no_such_reply() -> HTTPError:
    return HTTPError(409, "unknown_message", "This chat has no such reply. Load it again.")


def _taken_back() -> HTTPError:
    return HTTPError(409, "unknown_message", "That was taken back. Load the chat again.")


def _precedes_a_reply(log: Thread, line: Line) -> bool:
    """Whether the next to speak after this line was the agent or an operator, in another turn."""
    later = log.lines[log.places[line.message.id] + 1 :]
    said = next((each for each in later if each.message.role != "tool"), line)
    return said.message.role == "assistant" and said.turn != line.turn


def _has_moved_on(log: Thread, line: Line) -> bool:
    """Whether the user has spoken since this line, or another turn has."""
    later = log.lines[log.places[line.message.id] + 1 :]
    is_new = (x.message.role == "user" or x.turn not in (None, line.turn) for x in later)
    return bool(log.queued) or any(is_new)
