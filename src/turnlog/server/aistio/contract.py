"""The HTTP contract, under `/agentscope/`. Whoever has the token reads every user's sessions."""

import hmac
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta, Struct, ValidationError, convert
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnlog import InvalidInput, __version__
from turnlog.server import errors
from turnlog.server.aistio import identity
from turnlog.server.aistio.identity import TOKEN_HEADER, key_of, session_id
from turnlog.server.aistio.rows import Row, rows_of
from turnlog.server.errors import HTTPError, http_error_of
from turnlog.server.health import Health
from turnlog.server.service import Service
from turnlog.server.wire import Json, present
from turnlog.session.conversation import Conversation
from turnlog.session.messages import new_id

MAX_SESSIONS = 500  # the list has no pages, and is asked for every 15 seconds


class _Page(Struct):
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=0)] = 50


class Contract:
    """The endpoints. The contract leaves `info` and `health` open, so they tell of no session."""

    def __init__(self, service: Service, token: str) -> None:
        self._service, self._token = service, token.encode()

    def routes(self, health: Health) -> list[Route]:
        session = "/agentscope/sessions/{id}"
        return [
            Route("/agentscope/info", self._info),
            Route("/agentscope/health", health.ready),
            Route("/agentscope/sessions", self._guarded(self._sessions)),
            Route(f"{session}/state", self._guarded(self._state)),
            Route(f"{session}/messages", self._guarded(self._messages)),
            Route(f"{session}/abort", self._guarded(self._abort), methods=["POST"]),
        ]

    def _guarded(
        self, handler: Callable[[Request], Awaitable[Json]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            try:
                given = request.headers.get(TOKEN_HEADER, "").encode()
                if not hmac.compare_digest(given, self._token):
                    why = "The header X-Builder-Internal-Token is missing or wrong."
                    raise HTTPError(401, "unauthenticated", why)
                return errors.Json(await handler(request))
            except Exception as error:
                return http_error_of(error).response()

        return endpoint

    async def _info(self, request: Request) -> Response:
        agent = self._service.agent
        about = present(
            name=agent.name,
            description=agent.description,
            runtime=identity.RUNTIME,
            sdkVersion=__version__,
            contractLevel=identity.CONTRACT_LEVEL,
            capabilities=identity.CAPABILITIES,
        )
        return errors.Json(about)

    async def _sessions(self, request: Request) -> Json:
        found = await self._service.agent.sessions(limit=MAX_SESSIONS + 1)
        sessions = [
            _summary(session_id(info.user, info.session, info.created_at), info.status == "running")
            | {"startedAt": _time(info.created_at), "lastActiveAt": _time(info.updated_at)}
            for info in found[:MAX_SESSIONS]
        ]
        return {"sessions": sessions, "truncated": len(found) > MAX_SESSIONS}

    async def _state(self, request: Request) -> Json:
        """The contract has no phase for a wait, so that is `idle`, with the waits as our own."""
        agent, id = self._service.agent, _id_in(request)
        user, session, _ = await key_of(agent, id)
        turn = await agent.latest_turn(session, user=user)
        waits = [
            present(id=wait.id, toolName=wait.name, kind=wait.kind, role=wait.role)
            for wait in await agent.pending(session, user=user)
        ]
        usage = await agent.usage(session=session, user=user)
        return _summary(id, turn.status == "running") | {
            "sessionId": id,
            "tokenUsage": {
                "promptTokens": usage.input_tokens,
                "completionTokens": usage.output_tokens,
                "totalTokens": usage.total_tokens,
            },
            "frameworkState": present(turn=turn.number, waits=waits, operator=turn.operator),
        }

    async def _messages(self, request: Request) -> Json:
        id = _id_in(request)
        user, session, _ = await key_of(self._service.agent, id)
        try:
            page = convert(dict(request.query_params), _Page, strict=False)
        except ValidationError as error:
            raise InvalidInput(f"The query is wrong: {error!s:.300}") from None
        items = Conversation(await self._service.agent.events(session, user=user)).items
        rows = sorted((row for item in items for row in rows_of(item)), key=lambda row: row.at)
        limit = page.limit or _Page().limit
        shown = enumerate(rows[page.offset : page.offset + limit], page.offset + 1)
        return {
            "sessionId": id,
            "offset": page.offset,
            "limit": limit,
            "total": len(rows),
            "messages": [_message(seq, row) for seq, row in shown],
        }

    async def _abort(self, request: Request) -> Json:
        user, session, _ = await key_of(self._service.agent, _id_in(request))
        cancelled = await self._service.agent.cancel(session, user=user)
        turn = await self._service.agent.latest_turn(session, user=user)
        return {
            "accepted": True,
            "commandId": new_id("cmd"),
            "phase": _phase(turn.status == "running"),
            "result": {"cancelled": cancelled},
        }


def _summary(id: str, is_running: bool) -> Json:
    framework = {"framework": identity.FRAMEWORK, "frameworkVersion": __version__}
    return {"id": id, "phase": _phase(is_running), "busy": is_running, **framework}


def _id_in(request: Request) -> str:
    return unquote(request.path_params["id"])


def _phase(is_running: bool) -> str:
    return "active" if is_running else "idle"


def _message(seq: int, row: Row) -> Json:
    return present(
        seq=seq,
        role=row.role,
        content=row.content,
        toolName=row.tool or None,
        toolCallId=(row.meta or {}).get("toolCallId"),
        toolInput=row.args,
        toolOutput=row.content if row.type == "tool_result" else None,
        occurredAt=_time(row.at),
    )


def _time(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
