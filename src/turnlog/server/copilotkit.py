"""CopilotKit's runtime protocol: AG-UI, with a way to load a thread and a way to stop a run."""

from contextlib import suppress
from functools import partial
from typing import Literal, TypeVar

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace
from starlette.responses import Response

from turnlog import InvalidInput, UnknownSession, __version__
from turnlog.server import agui
from turnlog.server.connection import Connection
from turnlog.server.errors import Json
from turnlog.server.run_ids import cancel_run
from turnlog.server.service import Service

T = TypeVar("T")

AGENT_ID = "default"  # what CopilotKit's components use unless they are told otherwise

_respond = partial(agui.respond, stock_chat=True)


class _Stop(Struct, rename="camel"):
    """A client names its run if one was under way when Stop was pressed."""

    run_id: str | None = None


class _Envelope(Struct):
    """How a client that uses a single endpoint says which route it means."""

    method: Literal["info", "agent/run", "agent/connect", "agent/stop"]
    params: dict[str, str] = {}
    body: object = None


async def info(connection: Connection, service: Service) -> Response:
    """Name the one agent. A client sends its makers no telemetry for a runtime that says so."""
    agents = {AGENT_ID: {"name": AGENT_ID, "description": service.agent.description or ""}}
    return Json({"version": __version__, "agents": agents, "telemetryDisabled": True})


async def run(connection: Connection, service: Service) -> Response:
    """Take a message or answers."""
    return _respond(await connection.body(agui.RunInput), connection, service)


async def connect(connection: Connection, service: Service) -> Response:
    """Show a thread as it stands, with the rest of a running turn."""
    return _respond(_only_looking(await connection.body(agui.RunInput)), connection, service)


async def stop(connection: Connection, service: Service) -> Response:
    """Cancel the run that is named, or else the thread's turn."""
    body = await connection.body(_Stop, empty=b"{}")
    return await _stop(connection.path_param("thread"), body, connection, service)


async def single_endpoint(connection: Connection, service: Service) -> Response:
    """Any of the others."""
    envelope = await connection.body(_Envelope)
    if envelope.method == "info":
        return await info(connection, service)
    if envelope.method == "agent/stop":
        if "threadId" not in envelope.params:
            raise InvalidInput("agent/stop needs `params.threadId`.")
        body = _body_as(_Stop, envelope.body or {})
        return await _stop(envelope.params["threadId"], body, connection, service)
    request = _body_as(agui.RunInput, envelope.body)
    is_run = envelope.method == "agent/run"
    return _respond(request if is_run else _only_looking(request), connection, service)


def _body_as(shape: type[T], body: object) -> T:
    try:
        return convert(body, shape)
    except ValidationError as error:
        raise InvalidInput(f"The `body` is wrong: {error!s:.300}") from None


def _only_looking(request: agui.RunInput) -> agui.RunInput:
    """A client drops all that it holds when it connects."""
    return replace(request, messages=[], resume=None, state=None)


async def _stop(thread: str, body: _Stop, connection: Connection, service: Service) -> Response:
    agent, caller = service.agent, connection.caller
    with suppress(UnknownSession):
        if body.run_id:
            return Json({"stopped": await cancel_run(agent, caller, thread, body.run_id)})
        return Json({"stopped": await agent.cancel(thread, user=caller.user)})
    return Json({"stopped": False})


ROUTES = [
    ("POST", "/copilotkit", single_endpoint),
    ("GET", "/copilotkit/info", info),
    ("POST", f"/copilotkit/agent/{AGENT_ID}/run", run),
    ("POST", f"/copilotkit/agent/{AGENT_ID}/connect", connect),
    ("POST", f"/copilotkit/agent/{AGENT_ID}/stop/{{thread}}", stop),
]
