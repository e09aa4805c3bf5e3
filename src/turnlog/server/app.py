"""The ASGI application: its routes, and the checks that come before each of them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from turnlog import Agent, InvalidInput
from turnlog.runtime.subagent import Subagent
from turnlog.server import a2a, agui, ai_sdk, api, console, copilotkit
from turnlog.server.access import Authenticate, AuthGuard
from turnlog.server.aistio import Aistio
from turnlog.server.aistio.contract import Contract
from turnlog.server.connection import PIECE_BYTES, Connection
from turnlog.server.errors import HTTPError, http_error_of
from turnlog.server.health import Health
from turnlog.server.lifespan import Chore, logger, serving
from turnlog.server.limits import Limits
from turnlog.server.policy import Policy
from turnlog.server.retention import Retention
from turnlog.server.service import Service

Endpoint = Callable[[Connection, Service], Awaitable[Response]]

_MOUNTED = "turnlog.mounted"


def create_app(
    agent: Agent[Any, Any],
    *,
    token: str | None = None,
    authenticate: Authenticate | None = None,
    origins: Sequence[str] = (),
    policy: Policy | None = None,
    limits: Limits | None = None,
    recover_every: float | None = 10.0,
    drain_seconds: float = 25.0,
    retention: Retention | None = None,
    a2a: bool = False,
    aistio: Aistio | None = None,
    sign_out: str | None = None,
) -> "App":
    """Serve an agent: AG-UI at `/agui`, sessions at `/api`, and a console at `/`.

    With neither `token` nor `authenticate`, it serves only direct callers on loopback.

    Args:
        agent: The agent to serve.
        token: A bearer token. Whoever has it is an operator, and the user `"default"`.
        authenticate: A function of the request, sync or async, that gives a `Caller` or `None`.
        origins: The origins of other sites whose pages may call it.
        policy: What end users may see and answer.
        limits: How much a caller may ask.
        recover_every: Seconds between recovery sweeps; `None` for no sweep.
        drain_seconds: How long running turns may go on after SIGTERM.
        retention: How long sessions are kept. By default for ever.
        a2a: Whether to serve other agents at `/a2a`, and publish an agent card.
        aistio: A control plane to join.
        sign_out: The address at which your site ends a sign-in. The console links to it.

    Returns:
        An ASGI app, for a server such as uvicorn.

    Raises:
        InvalidInput: An option cannot be used.

    Examples:
        ```python
        logins = {"cookie-of-mei": Caller("mei")}
        app = create_app(
            Agent("openai:gpt-6-luna", name="shop"),
            authenticate=lambda request: logins.get(request.cookies.get("login")),
        )
        ```
    """
    if recover_every is not None and not recover_every > 0:
        raise InvalidInput(
            f"recover_every must be a number of seconds above 0, or None; not {recover_every!r}."
        )
    if not isinstance(retention, Retention | None):
        raise InvalidInput(f"retention must be a Retention(seconds), not {retention!r:.80}.")
    if not (isinstance(a2a, bool) and isinstance(aistio, Aistio | None)):
        raise InvalidInput("a2a is True or False, and aistio is an Aistio(url, ...) or None.")
    for tool in agent.tools.values():
        _ = tool.spec  # a tool that has no schema is the application's fault, not a caller's
    service = Service(agent, policy or Policy(), limits or Limits(), sign_out)
    if unknown := _unknown_tools(service.policy.tool_names, agent):
        logger.warning(
            "The Policy names %s, but neither the agent nor a sub-agent has such a tool. "
            "Check the spelling: a name that matches no tool grants nothing.",
            ", ".join(map(repr, sorted(unknown))),
        )
    auth = AuthGuard(token, authenticate, origins)
    return App(service, auth, recover_every, drain_seconds, retention, a2a, aistio)


def _unknown_tools(names: set[str], agent: Agent[Any, Any]) -> set[str]:
    """The names that can match no tool. A toolset may bring any name, unless it has prefixes."""
    pending, seen = [agent._config.toolbox], set()
    while pending and names:
        seen.add(id(toolbox := pending.pop()))
        prefixes = tuple(prefix for each in toolbox.sets for prefix in each.prefixes or [""])
        names = {name for name in names - toolbox.tools.keys() if not name.startswith(prefixes)}
        below = (t.function().toolbox for t in toolbox.tools.values() if isinstance(t, Subagent))
        pending += [each for each in below if id(each) not in seen]
    return names


class App:
    """What `create_app` returns. To mount it, give its `lifespan` to the outer app."""

    def __init__(
        self,
        service: Service,
        auth: AuthGuard,
        recover_every: float | None,
        drain_seconds: float,
        retention: Retention | None,
        serves_a2a: bool,
        aistio: Aistio | None,
    ) -> None:
        self._service, self._timing = service, (recover_every, drain_seconds)
        self._chores: list[Chore] = [retention.enforce] if retention else []
        guarded, health = partial(_Guarded, service, auth), Health(service)
        self._lacks_lifespan = True
        endpoints: list[tuple[str, str, Endpoint]] = [
            ("POST", "/agui", agui.endpoint),
            *copilotkit.ROUTES,
            *ai_sdk.ROUTES,
            *(a2a.ROUTES if serves_a2a else ()),
            *((op.method, op.path, op) for op in api.OPERATIONS),
        ]
        routes = [
            *(
                Route(path, guarded(each, HTTPError.plain_response), methods=[method])
                for method, path, each in ai_sdk.TRANSPORT_ROUTES
            ),
            *(Route(path, guarded(each), methods=[method]) for method, path, each in endpoints),
            Route("/openapi.json", api.document),
            *health.routes(),
            *console.routes(),
        ]
        if serves_a2a:
            routes.append(Route(a2a.CARD_PATH, a2a.Card(service.agent, auth.has_token).endpoint))
        if aistio:
            routes += Contract(service, aistio.token).routes(health)
            self._chores.append(aistio.attend)
        self._app: ASGIApp = Router(routes, redirect_slashes=False, lifespan=self.lifespan)
        if auth.origins:
            self._app = CORSMiddleware(self._app, auth.origins, ["*"], ["*"], True)

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Runs recovery and retention, and at the end drains turns and closes the agent.

        Args:
            app: Ignored. An outer app passes itself.

        Returns:
            A context manager that lasts for as long as the app serves.
        """
        self._lacks_lifespan = False
        return serving(self._service, *self._timing, self._chores)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if self._lacks_lifespan:
                self._lacks_lifespan = False  # say it once
                logger.error(
                    "turnlog's lifespan is not running, so turns are neither recovered after a "
                    "crash nor drained at shutdown. Give the outer app lifespan=chat.lifespan."
                )
            # With an "app" in the scope, the router raises its 404 and 405, for us to word.
            mounted = "app" in scope or "router" in scope
            scope = {"app": self, **scope, "path": _undecoded(scope), _MOUNTED: mounted}
        try:
            await self._app(scope, receive, send)
        except HTTPException as error:
            await http_error_of(error).response()(scope, receive, send)


@dataclass
class _Guarded:
    """An endpoint for callers who are let in, within their limits."""

    service: Service
    auth: AuthGuard
    endpoint: Endpoint
    refuse: Callable[[HTTPError], Response] = HTTPError.response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self.service, Request(scope, receive)
        admit = partial(self.auth.admit, request, mounted=scope[_MOUNTED])
        with ExitStack() as stack:
            try:
                caller = await admit()
                account = None if caller.operator else service.accounts.of(caller.person)
                again = admit if self.auth.can_revoke else None
                connection = Connection(request, caller, service.limits, account, again)
                stack.enter_context(connection)
                response = await self.endpoint(connection, service.within(caller))
                if (size := len(getattr(response, "body", b""))) > PIECE_BYTES:
                    connection.buffer(size)
            except Exception as error:
                await self.refuse(http_error_of(error))(scope, receive, send)
            else:
                await connection.respond(response, send)


def _undecoded(scope: Scope) -> str:
    """The path, with our part of it as it was sent, so that `%2F` in a name is not a slash."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    if not scope.get("raw_path"):
        return root + quote(path.removeprefix(root))
    root = root if path.startswith(f"{root}/") else ""
    ours: bytes = scope["raw_path"].partition(b"?")[0].split(b"/", root.count("/") + 1)[-1]
    return f"{root}/{ours.decode('latin-1')}"
