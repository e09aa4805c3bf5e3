"""An operation is a typed function. Its annotations drive both its parsing and its description."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, get_type_hints

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from turnlog import Agent, InvalidInput, Key
from turnlog.runtime.inputs import key_of, parse_labels
from turnlog.server.access import Caller
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError, Json
from turnlog.server.policy import Verb, View
from turnlog.server.service import Service
from turnlog.server.sse import EventStream, Frames
from turnlog.session.labels import COPIED_BY

Handler = Callable[..., Awaitable[Any]]

IDEMPOTENCY_KEY = ("Idempotency-Key", "In a session, the same key is the same request, done once.")


class CSV(Response):
    """What an operation returns in place of JSON, for a spreadsheet."""

    media_type = "text/csv"


class Where(TypedDict):
    """The keywords by which the agent's verbs name a session."""

    session: str
    user: str


@dataclass(frozen=True)
class Call:
    """One request of a known caller."""

    connection: Connection
    service: Service
    view: View

    @property
    def request(self) -> Request:
        return self.connection.request

    @property
    def agent(self) -> Agent[Any, Any]:
        return self.service.agent

    @property
    def caller(self) -> Caller:
        return self.view.caller

    @property
    def scope(self) -> str | None:
        """The user whose sessions are listed; `None` is all of them."""
        user = self.request.query_params.get("user")
        if user not in (None, self.caller.user):
            self.require_operator("name another user")
        return user if self.caller.operator else self.caller.user

    @property
    def labels(self) -> dict[str, str]:
        """The labels that the request filters by."""
        if pairs := self.request.query_params.getlist("label"):
            self.require_operator("filter by label")
        return parse_labels(pairs)

    @property
    def unlisted(self) -> str | None:
        """The label of the sessions that are left out of this caller's lists."""
        return None if self.caller.operator else COPIED_BY

    @cached_property
    def key(self) -> Key:
        """The session that the request names."""
        user, session = self.scope, self.request.query_params.get("session")
        if session is None:
            session = self.connection.path_param("session")
        return key_of(self.caller.user if user is None else user, session)

    @property
    def where(self) -> Where:
        return {"session": self.key.session, "user": self.key.user}

    @property
    def idempotency_key(self) -> str | None:
        return self.request.headers.get(IDEMPOTENCY_KEY[0]) or None

    def require(self, verb: Verb) -> None:
        if not self.view.may(verb):
            self.require_operator(f"{verb}, unless the policy has {verb}=True")

    async def session_view(self) -> View:
        """The caller's view of the session, which an operator may have taken over."""
        return self.view.during((await self.agent.latest_turn(**self.where)).operator)

    def require_operator(self, action: str) -> None:
        if not self.caller.operator:
            raise HTTPError(403, "forbidden", f"Only an operator may {action}.")


@dataclass(frozen=True)
class Operation:
    """A handler of `(call, query=, body=)` at its route. It is an endpoint of the app.

    Attributes:
        header: The name of a header that the handler reads, and what it is for.
        sends: The type of each frame, if the handler streams.
    """

    method: str
    path: str
    handler: Handler
    status: int
    header: tuple[str, str] | None
    sends: Any

    @cached_property
    def types(self) -> dict[str, Any]:
        """The types of `query`, `body` and `return`, as far as the handler has them."""
        return get_type_hints(self.handler)

    async def __call__(self, connection: Connection, service: Service) -> Response:
        call = Call(connection, service, service.view(connection.caller))
        _ = call.scope  # a caller who may not name this user is refused before the body is read
        request, given = connection.request, {}
        if shape := self.types.get("query"):
            try:
                given["query"] = msgspec.convert(dict(request.query_params), shape, strict=False)
            except msgspec.ValidationError as error:
                raise InvalidInput(f"The query is wrong: {error!s:.300}") from None
        if shape := self.types.get("body"):
            given["body"] = await connection.body(shape)
        async with connection.reading() if self.method == "GET" else nullcontext():
            reply = await self.handler(call, **given)
        if self.types["return"] == Frames:
            return EventStream(reply, connection, _error, until=service.closing, resumable=True)
        if isinstance(reply, CSV):
            return reply
        return Response(status_code=self.status) if reply is None else Json(reply, self.status)


def _error(error: HTTPError) -> bytes:
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(error.body)


class Operations(list[Operation]):
    """The operations of one module."""

    def at(
        self,
        method: str,
        path: str,
        status: int = 200,
        header: tuple[str, str] | None = None,
        sends: Any = None,
    ) -> Callable[[Handler], Handler]:
        """Decorates a handler, to serve it at this path under `/api`."""

        def add(handler: Handler) -> Handler:
            self.append(Operation(method, f"/api{path}", handler, status, header, sends))
            return handler

        return add
