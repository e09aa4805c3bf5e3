"""The errors of JSON-RPC and of A2A, and which of them each of the server's own is."""

from enum import IntEnum

from turnlog.server.errors import HTTPError
from turnlog.server.wire import Json


class Code(IntEnum):
    """An error's code. Its name is the `reason` that A2A gives it."""

    JSON_PARSE = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    TASK_NOT_FOUND = -32001
    TASK_NOT_CANCELABLE = -32002
    PUSH_NOTIFICATION_NOT_SUPPORTED = -32003
    UNSUPPORTED_OPERATION = -32004
    CONTENT_TYPE_NOT_SUPPORTED = -32005
    VERSION_NOT_SUPPORTED = -32009


_CODES = {code.name.lower(): code for code in Code} | {
    "invalid_json": Code.JSON_PARSE,
    "too_deep": Code.INVALID_REQUEST,
    "too_large": Code.INVALID_REQUEST,
    "invalid_input": Code.INVALID_PARAMS,
    "invalid_answer": Code.INVALID_PARAMS,
    "forbidden": Code.INVALID_PARAMS,
    "unknown_session": Code.TASK_NOT_FOUND,
    "taken_over": Code.UNSUPPORTED_OPERATION,
}


def refusal(code: Code, message: str) -> HTTPError:
    """An error that only this protocol has."""
    return HTTPError(400, code.name.lower(), message)


def no_push() -> HTTPError:
    """The error for anything to do with push notifications."""
    return refusal(Code.PUSH_NOTIFICATION_NOT_SUPPORTED, "This agent sends no push notifications.")


def error_json(error: HTTPError) -> Json:
    """JSON-RPC's error object."""
    code = _CODES.get(error.code, Code.INTERNAL_ERROR)
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": code.name,
        "domain": "a2a-protocol.org",
        "metadata": {"code": error.code},
    }
    return {"code": code.value, "message": error.message, "data": [info]}
