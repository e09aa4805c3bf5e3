"""Every failure is a `ModelError` of the right kind, and only some are retried."""

import json
import socket
import time
from email.utils import formatdate

import pytest

from tests.models.conversation import Heard, answer, ask, error_of
from tests.models.mock import SSE_PROTOCOLS, Fail, Raw, Say
from tests.models.streams import chunk, sse
from turnlog import InvalidInput
from turnlog.models import OpenAIChat, Retry, resolve


def body(message="No.", **fields):
    return {"error": {"message": message, **fields}}


def routed(raw):
    return body("Provider returned error", metadata={"raw": raw, "provider_name": "Any"})


DAILY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]
KINDS = [
    (401, body(code="invalid_api_key", type="invalid_request_error"), "auth"),
    (403, b"<html>Forbidden</html>", "auth"),
    (400, body(status="INVALID_ARGUMENT", details=[{"reason": "API_KEY_INVALID"}]), "auth"),
    (429, body(code="rate_limit_exceeded"), "rate"),
    (429, body("Please reduce the length of the messages, or wait."), "rate"),
    (429, body(code="Throttling.AllocationQuota"), "rate"),
    (429, [body(code=429, status="RESOURCE_EXHAUSTED")], "rate"),
    (429, body(status="RESOURCE_EXHAUSTED", details=DAILY), "quota"),
    (429, body(type="insufficient_quota", code=None), "quota"),
    (429, body(code="project_spend_limit_exceeded"), "quota"),
    (400, body(code="Arrearage"), "quota"),
    (400, body("Your credit balance is too low", type="invalid_request_error"), "quota"),
    (402, body(), "quota"),
    (400, body(code="context_length_exceeded"), "overflow"),
    (400, body(type="exceed_context_size_error", code=400), "overflow"),
    (400, body("Range of input length should be [1, 30720]"), "overflow"),
    (400, body("prompt is too long: 210000 tokens > 200000"), "overflow"),
    (400, body("The input token count (9) exceeds the maximum"), "overflow"),
    (400, {"object": "error", "message": "This model's maximum context length is 8"}, "overflow"),
    (400, body("This model's maximum prompt length is 131072"), "overflow"),
    (400, body("Input is too long for requested model."), "overflow"),
    (400, body("Your request exceeded model token limit: 131072"), "overflow"),
    (400, body("Prompt exceeds max length"), "overflow"),
    (400, body("The input (9 tokens) is longer than the model's context length"), "overflow"),
    (400, body("the input length exceeds the context length"), "overflow"),
    (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 4096"}, "overflow"),
    (413, b"", "overflow"),
    (400, body(code="DataInspectionFailed"), "filtered"),
    (400, body(code="data_inspection_failed"), "filtered"),
    (400, body(code="content_filter"), "filtered"),
    (400, body(type="invalid_request_error"), "bad_request"),
    (404, {"error": "no such model"}, "bad_request"),
    (422, {"detail": [{"msg": "extra"}]}, "bad_request"),
    (400, routed(json.dumps(body("prompt is too long: 9 tokens > 8"))), "overflow"),
    (400, routed(body(code="context_length_exceeded")), "overflow"),
    (400, routed("Input is too long for requested model."), "overflow"),
    (429, routed("m is temporarily rate-limited upstream."), "rate"),
    (403, body(code="AllocationQuota.FreeTierOnly"), "quota"),
    (403, {"code": 30011, "message": "Your paid balance is insufficient."}, "quota"),
    (429, body("余额不足或无可用资源包,请充值。", code="1113"), "quota"),
    (500, body("insufficient balance (1008)", type="api_error"), "quota"),
    (400, body("invalid params, context window exceeds limit (2013)"), "overflow"),
    (400, {"code": "Client specified an invalid argument", "error": "Incorrect API key"}, "auth"),
    (429, body("Request too large for m on tokens a min", code="rate_limit_exceeded"), "overflow"),
    (408, b"\xff", "unavailable"),
    (502, b"<html>Bad gateway</html>", "unavailable"),
    (529, body(type="overloaded_error"), "unavailable"),
]


@pytest.mark.parametrize(("status", "content", "kind"), KINDS)
async def test_a_response_is_sorted_and_retried_by_its_kind(provider, status, content, kind):
    provider.default = Fail(status, content)

    error = await error_of(answer(provider.model()))

    assert (error.kind, error.status) == (kind, status)
    assert len(provider.requests) == {"rate": 16, "unavailable": 3}.get(kind, 1)
    assert str(error).startswith(f"openai:chat-test failed ({kind}, HTTP {status}) at http://")


async def test_a_routers_error_shows_its_cause(provider):
    provider.script(Fail(400, routed(json.dumps(body("The image is too small.")))))
    assert "Provider returned error: The image is too" in str(await error_of(ask(provider.model())))


@pytest.mark.parametrize(
    ("name", "reply", "kind"),
    [
        ("zhipu", Fail(400, body(code="1301")), "filtered"),
        ("minimax", Fail(200, {"base_resp": {"status_code": 1004, "status_msg": "No."}}), "auth"),
        ("minimax", Raw(sse({"base_resp": {"status_code": 1002, "status_msg": "No."}})), "rate"),
    ],
)
async def test_a_hosts_own_numbers_are_sorted(pointed, name, reply, kind):
    pointed.script(reply)
    error = await error_of(ask(resolve(f"{name}:m")))
    assert (error.kind, "No." in str(error)) == (kind, True)


@pytest.mark.parametrize(
    "reply",
    [
        Fail(500, headers={"x-request-id": "req_7"}),
        Fail(400, headers={"Request-Id": "req_7"}),
        Fail(400, body() | {"request_id": "req_7"}),
        Raw([], "drop", {"x-amzn-RequestId": "req_7"}),
    ],
)
async def test_an_error_names_the_providers_request(provider, model, reply):
    provider.script(reply)
    error = await error_of(ask(model))
    assert (error.request_id, "(request req_7)" in str(error)) == ("req_7", True)


async def test_at_dashscope_a_spent_quota_may_pass(pointed):
    pointed.script(Fail(429, body(code="insufficient_quota")))
    assert (await error_of(ask(resolve("dashscope:qwen-plus")))).kind == "rate"


@pytest.mark.parametrize(
    ("headers", "content", "seconds"),
    [
        ({"Retry-After": "1.5"}, body(), 1.5),
        ({"Retry-After": "9", "retry-after-ms": "250"}, body(), 0.25),
        ({"Retry-After": formatdate(0, usegmt=True)}, body(), 0),
        ({}, body(details=[{"retryDelay": "34s"}]), 34),
        *[({"Retry-After": odd}, body(), None) for odd in ("soon", "nan", "-1", "inf")],
    ],
)
async def test_a_hint_is_read(provider, headers, content, seconds):
    provider.script(Fail(429, content, headers))
    assert (await error_of(ask(provider.model()))).retry_after == seconds


async def test_a_hint_of_an_hour_ends_the_retries_and_holds_nobody_up(provider):
    later = formatdate(time.time() + 3600, usegmt=True)
    provider.script(Fail(429, headers={"Retry-After": later}), "Fine.")
    model = provider.model()

    assert (await error_of(answer(model))).retry_after > 3000
    assert (await answer(model)).text == "Fine."


async def test_the_provider_may_overrule_the_status(provider):
    provider.script(Fail(400, headers={"x-should-retry": "true"}))
    provider.script(Fail(500, headers={"x-should-retry": "false"}))
    assert (await error_of(answer(provider.model()))).status == 500


def partial(request):
    frames = request.frames(Say("Two words and more", piece=9))
    return frames[: next(i for i, frame in enumerate(frames) if b"Two words" in frame) + 1]


@pytest.mark.parametrize("end", ["close", "drop", "stall"])
async def test_a_stream_that_does_not_finish_is_never_a_reply(provider, protocol, end):
    provider.script(lambda request: Raw(partial(request), end))
    model = provider.model(protocol, timeout=0.2 if end == "stall" else 60)

    error = await error_of(ask(model))

    assert (error.kind, error.retryable) == ("unavailable", True)
    assert ("nothing arrived for 0.2 seconds" in str(error)) == (end == "stall")


async def test_a_stream_cut_inside_an_event_is_retried(provider, model):
    provider.script(lambda request: Raw([b"".join(partial(request))[:-9]]), "Whole.")
    assert (await answer(model)).text == "Whole."


@pytest.mark.parametrize(
    ("protocol", "event", "kind"),
    [
        ("chat", body(code=429), "rate"),
        ("chat", {"error": "No."}, "unavailable"),
        ("chat", {"x_groq": {"error": "No."}, "choices": []}, "unavailable"),
        ("chat", {"choices": [body(code="content_filter")]}, "filtered"),
        ("chat", body(code="tool_use_failed", type="invalid_request_error"), "unavailable"),
        ("chat", chunk("error"), "unavailable"),
        ("chat", "not JSON", "unavailable"),
        ("chat", {"choices": 3}, "unavailable"),
        ("responses", {"type": "error", "code": "rate_limit_exceeded", "message": "No."}, "rate"),
        ("responses", {"type": "error"} | body(code="context_length_exceeded"), "overflow"),
        ("responses", {"type": "response.failed", "response": body()}, "unavailable"),
        ("responses", {"type": "response.incomplete"}, "unavailable"),
        ("anthropic", {"type": "error"} | body(type="overloaded_error"), "unavailable"),
        ("anthropic", {"type": "error"} | body(type="invalid_request_error"), "bad_request"),
        ("gemini", body(code=429), "rate"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "filtered"),
        ("gemini", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "unavailable"),
    ],
)
async def test_an_error_inside_a_stream_fails_it(provider, model, event, kind):
    for name in [b"", b"event: error\n"] if "error" in event else [b""]:
        ending = [name, *sse(event, "[DONE]")]
        provider.script(lambda request, ending=ending: Raw([*partial(request), *ending]))
        assert (await error_of(ask(model))).kind == kind


async def test_what_came_before_an_error_in_the_same_chunk_was_streamed(provider):
    provider.script(lambda r: Raw([b"".join(partial(r)) + b"event: error\ndata: Out of fuel\n\n"]))
    heard = Heard()
    assert "Out of fuel" in str(await error_of(ask(provider.model(), deltas=heard)))
    assert heard.said == "Two words"


@pytest.mark.parametrize(
    ("content", "kind", "shown"),
    [
        (b"<html>Sign in</html>", "unavailable", "Sign in"),
        (body(code="insufficient_quota"), "quota", "No."),
        (b"data: [DONE]\n\n", "unavailable", "no events"),
        (b"", "unavailable", "no events"),
    ],
)
@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
async def test_a_200_that_is_no_stream_is_an_error(provider, model, content, kind, shown):
    provider.script(Fail(200, content))
    error = await error_of(ask(model))
    assert (error.kind, shown in str(error)) == (kind, True)


async def test_a_host_that_is_down_is_named():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        error = await error_of(answer(OpenAIChat("any", url, retry=Retry(delay=0))))
    assert (error.kind, url in str(error)) == ("unavailable", True)


async def test_a_providers_words_are_short_and_cannot_drive_a_terminal(provider):
    provider.script(Fail(400, body("\x1b[2J\ud83d" + "x" * 50_000)))
    text = str(await error_of(ask(provider.model())))
    assert (text.isprintable(), len(text) < 2500) == (True, True)


@pytest.mark.parametrize("option", [{"retry": 3}, {"settings": {"seed": 1}}, {"timeout": None}])
def test_an_option_of_the_wrong_type_is_refused_at_once(option):
    with pytest.raises(InvalidInput, match=next(iter(option))):
        OpenAIChat("m", **option)
