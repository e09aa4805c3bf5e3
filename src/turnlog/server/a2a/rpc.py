"""JSON-RPC: the envelope, the methods, and their results as a body or as a stream."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode
from starlette.responses import Response

from turnlog.server import errors
from turnlog.server.a2a.cancelling import cancel_task
from turnlog.server.a2a.context import Results, find
from turnlog.server.a2a.errors import Code, error_json, no_push, refusal
from turnlog.server.a2a.listing import list_tasks
from turnlog.server.a2a.request import VERSION, ListParams, SendParams, TaskParams, params_of
from turnlog.server.a2a.sending import Sending
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError, http_error_of
from turnlog.server.service import Service
from turnlog.server.sse import EventStream
from turnlog.server.wire import Json

_JSON_TYPES = ("application/json", "application/a2a+json")
_OF_HTTP = (403, 413, 429, 503)  # statuses that proxies and retrying clients act on


async def endpoint(connection: Connection, service: Service) -> Response:
    """`POST /a2a`."""
    call = _Call(connection, service)
    try:
        return await call.dispatch(*await call.read())
    except Exception as raised:
        error = http_error_of(raised)
        body, status = call.envelope(error=error_json(error)), error.status
        return errors.Json(body, status, error.headers) if status in _OF_HTTP else errors.Json(body)


@dataclass
class _Call:
    connection: Connection
    service: Service
    id: str | int | float | None = None

    async def read(self) -> tuple[str, Any]:
        """The request's method and params."""
        request = self.connection.request
        content_type = request.headers.get("content-type", "").partition(";")[0]
        if content_type.strip().lower() not in _JSON_TYPES:
            raise refusal(Code.CONTENT_TYPE_NOT_SUPPORTED, "The body must be application/json.")
        body: Any = await self.connection.body(object)
        if isinstance(body, dict) and type(body.get("id")) in (str, int, float):
            self.id = body["id"]
        match body:
            case {"jsonrpc": "2.0", "method": str(method)} if self.id is not None:
                pass
            case _:
                form = '{"jsonrpc": "2.0", "id": a string or number, "method": a string, "params"}'
                raise refusal(Code.INVALID_REQUEST, f"A request is one object: {form}.")
        # No version means 0.3, whose methods have names such as `message/send`.
        named = request.headers.get("a2a-version") or request.query_params.get("A2A-Version")
        version = named or ("0.3" if re.match(r"(message|tasks|agent)/", method) else VERSION)
        if version.split(".")[:2] != VERSION.split("."):
            message = f"This agent speaks A2A {VERSION}, not {version!r:.40}."
            raise refusal(Code.VERSION_NOT_SUPPORTED, message)
        return method, body.get("params", {})

    async def dispatch(self, method: str, params: Any) -> Response:
        match method:
            case "SendMessage":
                result = await self._send(params_of(params, SendParams))
            case "GetTask":
                wanted = params_of(params, TaskParams)
                _, task = await find(wanted.id, self.connection, self.service)
                result = task.json(wanted.history_length)
            case "ListTasks":
                query = params_of(params, ListParams)
                result = await list_tasks(query, self.connection, self.service)
            case "CancelTask":
                id = params_of(params, TaskParams).id
                result = (await cancel_task(id, self.connection, self.service)).json()
            case "SendStreamingMessage":
                sending = Sending(params_of(params, SendParams), self.connection, self.service)
                return await self._stream(sending.results(updates=True), self.service.closed)
            case "SubscribeToTask":
                results = self._subscribe(params_of(params, TaskParams))
                return await self._stream(results, self.service.closing)
            case "GetExtendedAgentCard":
                raise refusal(Code.UNSUPPORTED_OPERATION, "This agent has no extended card.")
            case _ if re.fullmatch(r"(Create|Get|List|Delete)TaskPushNotificationConfigs?", method):
                raise no_push()
            case _:
                raise refusal(Code.METHOD_NOT_FOUND, f"There is no method {method!r:.80}.")
        return errors.Json(self.envelope(result=result))

    def envelope(self, **outcome: Json) -> Json:
        return {"jsonrpc": "2.0", "id": self.id, **outcome}

    async def _send(self, params: SendParams) -> Json:
        sending = Sending(params, self.connection, self.service)
        async with aclosing(sending.results(updates=False)) as results:
            first = await _first(results)
            if not params.configuration.return_immediately:
                async for _ in results:
                    pass
        return sending.snapshot(sending.task) if sending.task else first[0]

    async def _subscribe(self, params: TaskParams) -> Results:
        context, task = await find(params.id, self.connection, self.service)
        if task.is_over:
            raise refusal(Code.UNSUPPORTED_OPERATION, f"The task {task.id} is over. Use GetTask.")
        yield [{"task": task.json()}]
        async with aclosing(context.follow(task, lambda: task.is_over)) as results:
            async for batch in results:
                yield batch

    async def _stream(self, results: Results, until: asyncio.Event) -> Response:
        """An error before the first result is a plain response, which is where clients look."""

        async def frames() -> AsyncGenerator[bytes, None]:
            async with aclosing(results):
                yield self._frames(first)
                async for batch in results:
                    yield self._frames(batch)

        stream = EventStream(frames(), self.connection, self._error_frame, until=until)
        first = await _first(results)
        return stream

    def _frames(self, batch: list[Json]) -> bytes:
        return b"".join([b"data: %b\n\n" % encode(self.envelope(result=each)) for each in batch])

    def _error_frame(self, error: HTTPError) -> bytes:
        return b"data: %b\n\n" % encode(self.envelope(error=error_json(error)))


async def _first(results: Results) -> list[Json]:
    while not (batch := await anext(results)):
        pass
    return batch
