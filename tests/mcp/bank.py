"""An MCP server with its own OAuth server, both made with the SDK: `python bank.py PORT`.

Files in its working directory steer it: `decline` makes the user refuse, `expire` ends the access
tokens once, and `revoke` ends the refresh tokens too. It notes what happens in `ledger`.
"""

import os
import secrets
import signal
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizeError,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken

ORIGIN = f"http://127.0.0.1:{sys.argv[1]}"


def note(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\n")


def taken(name):
    found = Path(name).exists()
    Path(name).unlink(missing_ok=True)
    return found


class Provider:
    """The SDK's routes check PKCE, the redirect URI and the client. A sign-in is a new person."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        note("sign-in")
        if Path("decline").exists():
            raise AuthorizeError("access_denied")
        code = secrets.token_hex()
        self.codes[code] = AuthorizationCode(
            **params.model_dump(exclude={"scopes", "state"}),
            code=code,
            scopes=[],
            expires_at=time.time() + 600,
            client_id=client.client_id,
            subject=f"person {Path('ledger').read_text().count('sign-in')}",
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue(code)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def exchange_refresh_token(self, client, token, scopes):
        note("refresh")
        return self.issue(token)

    async def load_access_token(self, token):
        if revoked := taken("revoke"):
            self.refresh.clear()
        if revoked or taken("expire"):
            self.access.clear()
        return self.access.get(token)

    def issue(self, grant):
        fields = grant.model_dump(include={"client_id", "scopes", "subject", "resource"})
        access, refresh = f"token-{secrets.token_hex()}", f"token-{secrets.token_hex()}"
        self.access[access] = AccessToken(token=access, **fields)
        self.refresh[refresh] = RefreshToken(token=refresh, **fields)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)


settings = AuthSettings(
    issuer_url=ORIGIN,
    resource_server_url=f"{ORIGIN}/mcp",
    client_registration_options=ClientRegistrationOptions(enabled=True),
    validate_token_resource=True,
)
bank = MCPServer("bank", auth_server_provider=Provider(), auth=settings, log_level="CRITICAL")


@bank.tool()
def pay() -> str:
    note("pay")
    if taken("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{get_access_token().subject} paid"


if __name__ == "__main__":
    uvicorn.run(bank.streamable_http_app(), port=int(sys.argv[1]), log_level="critical")
