"""Why a request to a server failed, and whether it can have run."""

from typing import Literal

import httpx2
import mcp
import mcp_types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import SessionNotFoundError

from turnlog.errors import TurnlogError
from turnlog.tools.mcp.address import Address, Exchange, Url, redacted

Fate = Literal["unsent", "refused", "unknown"]

# The SDK also gives these codes to a reply that never came, or that it could not read.
_NO_ANSWER = (
    mcp_types.CONNECTION_CLOSED,
    mcp_types.REQUEST_TIMEOUT,
    mcp_types.PARSE_ERROR,
    mcp_types.INVALID_REQUEST,
)


class MCPUnavailable(TurnlogError):
    """An MCP server is out of reach, or lacks a tool that an option names. Nothing was stored.

    Args:
        message: The error's text.

    Attributes:
        oauth_error: The SDK's error if signing in failed, such as `AuthorizationRequiredError`.
    """

    def __init__(self, message: str, oauth_error: OAuthError | None = None) -> None:
        super().__init__(message)
        self.oauth_error = oauth_error


class RequestFailed(Exception):
    """A request's failure, in words that hold no secret.

    Args:
        sent: Whether there was a connection to send the request on.
    """

    def __init__(self, error: BaseException, http: Exchange, address: Address, sent: bool) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = http.status
        if isinstance(error, httpx2.HTTPStatusError):  # the older transport begins with a GET
            status = error.response.status_code
        note = (
            f" (HTTP {status}{'' if sent else _advice(status, address)})" if status >= 300 else ""
        )
        super().__init__(redacted(_cause(error), address) + note)
        self.fate: Fate = _fate(error, http) if sent else "unsent"
        self.oauth_error = error if isinstance(error, OAuthError) else None


def _cause(error: BaseException) -> str:
    match error:
        case FileNotFoundError(filename=missing):
            advice = 'its arguments belong in "args"' if " -" in str(missing) else None
            return f"{missing!r} was not found; {advice or 'check its command and cwd'}"
        case mcp.MCPError(__cause__=httpx2.ConnectError() as cause):
            return f"could not connect ({cause})"
        case mcp.MCPError() | MCPUnavailable() | OAuthError() | OSError():
            return str(error) or type(error).__name__
    return type(error).__name__  # the text of another library's error may quote a header


def _advice(status: int, address: Address) -> str:
    """What to change, if a server refuses to connect."""
    match status, address:
        case 401, Url(auth=None):
            return "; it needs a valid token in its headers, or auth= for OAuth"
        case 404 | 405, Url(sse=False):
            return '; check the URL, and for the older transport pass sse=True or "type": "sse"'
        case 400 | 404 | 405, Url(sse=True):
            return '; check the URL, and for streamable HTTP pass sse=False or "type": "http"'
    return ""


def _fate(error: BaseException, http: Exchange) -> Fate:
    """What became of a request that failed."""
    if isinstance(error, OAuthError) and http.status in (0, 401, 403):
        return "refused"
    unreached = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    # The protocol says 404 for a forgotten session, and many servers say 400.
    forgotten = isinstance(error, SessionNotFoundError) or (http.in_session and http.status == 400)
    if forgotten or (unreached and not http.status):
        return "unsent"
    if 300 <= http.status < 500:
        return "refused"
    if http.status >= 500 or not isinstance(error, mcp.MCPError) or error.code in _NO_ANSWER:
        return "unknown"
    return "refused"
