"""What a caller is told when a request fails: a status, a code and a sentence, and no more."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from turnlog import (
    InvalidAnswer,
    InvalidInput,
    InvalidSetup,
    ModelError,
    PendingCalls,
    SessionBusy,
    StoreError,
    TakenOver,
    TurnlogError,
    UnknownSession,
)

logger = logging.getLogger("turnlog.server")

# The text of these errors is about the request, so it is safe to show.
_CALLERS_FAULT: dict[type[Exception], tuple[int, str]] = {
    InvalidInput: (400, "invalid_input"),
    UnknownSession: (404, "unknown_session"),
    InvalidAnswer: (409, "invalid_answer"),
    PendingCalls: (409, "pending_calls"),
    SessionBusy: (409, "session_busy"),
    TakenOver: (409, "taken_over"),
}
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Json(Response):
    """A response that holds records or plain values as JSON."""

    media_type = "application/json"

    def __init__(
        self, content: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(content, status, {**_PRIVATE, **(headers or {})})

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class Cause(msgspec.Struct):
    """Why a request failed: a `code` for programs, and a `message` for people."""

    code: str
    message: str


class Failure(msgspec.Struct):
    """The body of every response that is not a success."""

    error: Cause


class HTTPError(TurnlogError):
    """A failure in words that the caller may read. Raise it in any endpoint."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.headers = headers or _HEADERS.get(status)

    @property
    def body(self) -> Failure:
        """What the caller reads."""
        return Failure(Cause(self.code, self.message))

    def response(self) -> Response:
        """The error as an HTTP response."""
        return Json(self.body, self.status, self.headers)

    def plain_response(self) -> Response:
        """The same, for a client that shows its user the body as it is."""
        headers = {**_PRIVATE, "turnlog-error": self.code, **(self.headers or {})}
        return PlainTextResponse(self.message, self.status, headers)


def turn_failed() -> HTTPError:
    """The error for a caller who has only followed a turn, and so has no exception of it."""
    return HTTPError(502, "turn_failed", "The turn failed. Send it again to retry.")


def http_error_of(error: Exception) -> HTTPError:
    """What may be said of any error. One whose text is withheld is logged."""
    for kind, (status, code) in _CALLERS_FAULT.items():
        if isinstance(error, kind) and not isinstance(error, InvalidSetup):
            return HTTPError(status, code, str(error))
    match error:
        case HTTPError():
            return error
        case HTTPException(status_code=status, detail=detail, headers=headers):
            return HTTPError(status, f"http_{status}", str(detail), headers)
        case ModelError():
            logger.warning("The model failed: %s", error)
            return HTTPError(502, f"model_{error.kind}", f"The model failed ({error.kind}).")
        case StoreError():
            logger.warning("The store failed: %s", error)
            return HTTPError(503, "store_unavailable", "The session store failed. Try again.")
    logger.error("A request failed", exc_info=error)
    return HTTPError(500, "internal", "The server failed. Its log has the cause.")
