"""Serves the page, and the desk behind it."""

import os
import secrets
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route

from examples import airline
from turnlog import Agent
from turnlog.server import Caller, create_app

HERE = Path(__file__).parent


def visitor(request: Request) -> Caller | None:
    """Whoever has a visitor's cookie is that customer. Put your own sign-in here."""
    name = request.cookies.get("visitor")
    return Caller(f"visitor-{name}") if name else None


async def page(request: Request) -> Response:
    response = FileResponse(HERE / "index.html")
    if not visitor(request):
        response.set_cookie("visitor", secrets.token_urlsafe(), httponly=True, samesite="strict")
    return response


def site(agent: Agent, token: str | None, script: Path = HERE / "dist/page.js") -> Starlette:
    """The page at `/`, and turnlog at `/desk`. The token's holder is the supervisor."""
    desk = create_app(agent, authenticate=visitor, token=token)
    routes = [
        Route("/", page),
        Route("/page.js", lambda request: FileResponse(script)),
        Mount("/desk", desk),
    ]
    return Starlette(routes=routes, lifespan=desk.lifespan)


app = site(airline.agent, os.environ.get("TURNLOG_TOKEN"))
