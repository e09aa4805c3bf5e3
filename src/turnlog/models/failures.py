"""Providers' many ways to report an error, sorted into the kinds of `ModelError`."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from turnlog.errors import ModelError, ModelErrorKind

# The first row that matches wins. Codes are compared in lower case, with letters and digits only.
_CODES: tuple[tuple[ModelErrorKind, str], ...] = (
    ("overflow", "contextlengthexceeded|exceedcontextsize|requesttoolarge|stringabovemaxlength"),
    ("filtered", "contentfilter|contentpolicy|datainspectionfailed|invalidprompt|cyberpolicy"),
    (
        "quota",
        "insufficient(quota|balance)|creditbalance|billing|spendlimit|usagelimit|arrearage"
        "|exceededcurrentquota|freetieronly|budgetexceeded|creditserror",
    ),
    ("auth", "invalidapikey|apikeyinvalid|authentication|unauthenticated|permission|accessdenied"),
    ("rate", "ratelimit|throttling|toomanyrequests|resourceexhausted|limitrequests"),
    # A malformed call may come out right next time.
    ("unavailable", "toolusefailed|overloaded|modelstreamerror|modelerror|modelnotready"),
)
_PHRASES: tuple[tuple[ModelErrorKind, str], ...] = (
    (
        "overflow",
        r"max(imum)? (context|prompt|model) length|reduce the length of the messages"
        r"|range of input length|(prompt|input) (is too long|exceeds max length)"
        r"|input token count|number of tokens allowed|exceeded model token limit"
        r"|(exceeds?|longer than) (the )?(available |model's )?context (window|size|limit|length)"
        r"|context (length|window) (exceeded|exceeds)|`inputs` tokens \+ `max_new_tokens`",
    ),
    ("auth", r"api key not valid|incorrect api key"),
    ("bad_request", r"roles must alternate"),  # llama.cpp reports a template's refusal as a 500
)
# These hold even under a 429, for which they are no passing limit.
_FINAL_PHRASES: tuple[tuple[ModelErrorKind, str], ...] = (
    ("overflow", r"^request too large for"),
    (
        "quota",
        r"credit balance is too low|reached your specified.*usage limits|insufficient balance"
        r"|balance is insufficient|used all available credits|余额不足|已欠费",
    ),
)
# Hosts that number their errors.
_NUMBERS: tuple[tuple[str, dict[str, ModelErrorKind]], ...] = (
    ("zhipu|zai", {"1113": "quota", "1261": "overflow", "1301": "filtered", "1304": "quota"}),
    ("minimax", {"1002": "rate", "1004": "auth", "1008": "quota", "2049": "auth"}),
    ("minimax", {"1026": "filtered", "1027": "filtered", "2013": "bad_request"}),
)
_ID_HEADERS = (
    "x-request-id",
    "request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "x-generation-id",
    "mistral-correlation-id",
    "trace-id",
)
_STATUSES: dict[int, ModelErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "unavailable",
    409: "unavailable",
    413: "overflow",
    429: "rate",
}
_BAD_REQUEST = "invalidrequest|invalidargument|invalidparameter|notfound|badrequest|validation"


def failure(body: object, status: int | None = None, provider: str = "") -> ModelError:
    """The error that a response body, or an error in a stream, reports."""
    outer = _parsed(body)
    error = _error_object(outer)
    said = (error.get(key) for key in ("message", "Message", "detail", "status_msg"))
    message = str(next(filter(None, said), error or "(no message)"))
    details = [item for item in _listed(error.get("details")) if isinstance(item, dict)]
    names = [error.get(key) for key in ("code", "type", "status")]
    names += [detail.get(key) for detail in details for key in ("reason", "error_code")]
    if raw := _upstream(error):  # OpenRouter's own message says only that its provider failed
        cause = _error_object(_parsed(raw))
        message += f": {cause.get('message') or cause}"
        names += [cause.get(key) for key in ("code", "type", "status")]
    labels = [name for name in dict.fromkeys(n for n in names if isinstance(n, str)) if name]
    codes = re.sub(r"[^a-z0-9 ]", "", " ".join(labels).lower())
    kind = _kind(codes, message, status or _inner_status(error))
    for hosts, numbers in _NUMBERS:
        if re.match(hosts, provider) and kind != "overflow":
            kind = numbers.get(str(error.get("code") or error.get("status_code")), kind)
    if provider.startswith("dashscope") and "insufficientquota" in codes:
        # There, this is also the name of a passing limit on tokens a minute.
        kind = "quota" if "free" in message.lower() else "rate"
    if re.search("PerDay|Daily", str([detail.get("violations") for detail in details])):
        kind = "quota"
    delays = (_seconds(str(detail.get("retryDelay")).removesuffix("s")) for detail in details)
    if isinstance(param := error.get("param"), str) and param not in message:
        labels.append(param)
    message += f" [{', '.join(labels)}]" if labels else ""
    request = outer.get("request_id") if isinstance(outer, dict) else None
    return ModelError(
        message,
        kind,
        status=status,
        retry_after=next((delay for delay in delays if delay is not None), None),
        request_id=request if isinstance(request, str) else None,
    )


def http_failure(status: int, headers: Mapping[str, str], body: bytes, provider: str) -> ModelError:
    """The error that a response other than 200 stands for."""
    if 300 <= status < 400:
        message = f"a redirect to {headers.get('location')} was not followed. Check the base URL."
        return ModelError(message, status=status, retryable=False)
    parsed = _parsed(body)
    if (name := headers.get("x-amzn-errortype")) and isinstance(parsed, dict):
        parsed.setdefault("type", name.partition(":")[0])
    error = failure(parsed, status, provider)
    if (hint := _retry_after(headers)) is not None:
        error.retry_after = hint
    error.retryable = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""), error.retryable
    )
    return error


def request_id(headers: Mapping[str, str]) -> str | None:
    """The id by which the provider's support can find a request."""
    return next(filter(None, map(headers.get, _ID_HEADERS)), None)


def _parsed(body: object) -> object:
    if isinstance(body, bytes):
        body = body.decode(errors="replace").strip()
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    return body[0] if isinstance(body, list) and body else body


def _upstream(error: dict[str, Any]) -> object:
    metadata = error.get("metadata")
    return metadata.get("raw") if isinstance(metadata, dict) else None


def _error_object(body: object) -> dict[str, Any]:
    if not isinstance(body, dict):
        return {"message": body} if body else {}
    inner = body.get("error") or body.get("base_resp")
    if isinstance(inner, dict):  # some hosts name the kind of error outside it
        return inner if body.get("type") in (None, "error") else {"type": body["type"]} | inner
    return {"message": inner} | body if inner else body


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _inner_status(error: dict[str, Any]) -> int | None:
    numbers = (str(error.get(key)) for key in ("code", "status_code", "status"))
    return next((int(n) for n in numbers if re.fullmatch("[45][0-9][0-9]", n)), None)


def _kind(codes: str, message: str, status: int | None) -> ModelErrorKind:
    for kind, pattern in _FINAL_PHRASES:
        if re.search(pattern, message[:2000], re.IGNORECASE):
            return kind
    for kind, pattern in _CODES:
        if re.search(pattern, codes):
            return kind
    if status != 429:  # advice on a rate limit can sound like an overflow
        for kind, pattern in _PHRASES:
            if re.search(pattern, message[:2000], re.IGNORECASE):
                return kind
    if status is None:
        return "bad_request" if re.search(_BAD_REQUEST, codes) else "unavailable"
    return _STATUSES.get(status, "bad_request" if status < 500 else "unavailable")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz  # slow to import

    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(mktime_tz(date) - time.time(), 0)
    return _seconds(value)


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 <= seconds < math.inf else None
