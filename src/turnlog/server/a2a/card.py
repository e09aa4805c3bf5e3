"""The agent card. Anyone may read it, so it tells only the agent's name and description."""

from dataclasses import dataclass, field
from email.utils import formatdate
from hashlib import sha256
from typing import Any

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from turnlog import Agent, __version__
from turnlog.server.a2a.request import INPUT_MODES, VERSION
from turnlog.server.wire import Json

CARD_PATH = "/.well-known/agent-card.json"

_BEARER = {
    "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
    "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
}


@dataclass(frozen=True)
class Card:
    """The card of an agent, on a server that takes a bearer token or does not."""

    agent: Agent[Any, Any]
    has_token: bool
    made: str = field(default_factory=lambda: formatdate(usegmt=True))

    async def endpoint(self, request: Request) -> Response:
        """The card, with the address that it was asked for at."""
        url = request.url.replace(path=f"{request.scope.get('root_path', '')}/a2a", query="")
        body = encode(self._json(str(url)))
        tag = f'"{sha256(body).hexdigest()[:32]}"'
        headers = {"cache-control": "max-age=300", "etag": tag, "last-modified": self.made}
        if request.headers.get("if-none-match") == tag:
            return Response(None, 304, headers)
        return Response(body, 200, headers, "application/json")

    def _json(self, url: str) -> Json:
        name = self.agent.name
        about = {"name": name, "description": self.agent.description or f"The agent {name}."}
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": VERSION}
        return {
            **about,
            "version": __version__,
            "supportedInterfaces": [interface],
            "capabilities": {"streaming": True, "pushNotifications": False},
            "defaultInputModes": INPUT_MODES,
            "defaultOutputModes": ["text/plain", "application/json"],
            "skills": [{"id": name, **about, "tags": ["chat"]}],
            **(_BEARER if self.has_token else {}),
        }
