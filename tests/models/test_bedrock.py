"""Bedrock: real streams, signatures, and what each family of its models accepts."""

import json
import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, RefreshableCredentials
from botocore.eventstream import EventStreamBuffer

from tests.models.conversation import HELLO, READ, Heard, ask, error_of, stored
from tests.models.mock import Call, Fail, MockProvider, Raw, Say, Think
from tests.models.streams import aws_frame
from tests.models.test_families import HISTORY
from tests.models.vendor_types import validate
from turnlog.models import Bedrock, resolve

RECORDINGS = sorted((Path(__file__).parents[3] / "shared" / "bedrock").glob("*.bin"))
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"


@pytest.fixture
def protocol():
    return "bedrock"


@pytest.fixture
def provider():
    with MockProvider(default="Fine.") as provider:
        yield provider
    for request in provider.requests:
        validate(request)


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
@pytest.mark.parametrize("cuts", [0, 300])
async def test_a_recording_reads_as_botocore_reads_it(provider, model, path, cuts):
    data, buffer, heard = path.read_bytes(), EventStreamBuffer(), Heard()
    buffer.add_data(data)
    events = [json.loads(frame.payload) for frame in buffer]
    deltas = [event["delta"] for event in events if "delta" in event]
    starts = [event.get("start", {}).get("toolUse") for event in events]
    tagged, _, text = "".join(d.get("text", "") for d in deltas).rpartition("</thinking>")
    thought = "".join(d.get("reasoningContent", {}).get("text", "") for d in deltas)
    points = [0, *sorted(random.Random(cuts).sample(range(len(data)), cuts)), len(data)]
    provider.script(Raw([data[start:end] for start, end in pairwise(points)]))

    reply = await ask(model, deltas=heard)

    assert reply.text == heard.said == text.lstrip()
    assert heard.thought == thought + tagged.removeprefix("<thinking>")
    ours = [call["name"] for call in starts if call and call.get("type") != "server_tool_use"]
    assert [call.name for call in reply.calls if call.args] == ours
    assert reply.usage.total_tokens == events[-1]["usage"]["totalTokens"]
    assert (await ask(model, HELLO, *stored(reply), HELLO)).text == "Fine."


def signed_by(request, provider, credentials, region):
    """Whether the request, as the server got it, has the signature that AWS would compute."""
    again = AWSRequest("POST", provider.url + request.path, data=request.raw)
    names = request.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0]
    for name in names.split(";"):
        again.headers[name] = request.headers[name]
    again.context["timestamp"] = request.headers["x-amz-date"]
    auth = SigV4Auth(credentials, "bedrock", region)
    signature = auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
    return request.headers["authorization"].endswith(f"Signature={signature}")


@pytest.mark.parametrize(
    ("name", "path", "region"),
    [
        ("us.amazon.nova-pro-v1:0", "us.amazon.nova-pro-v1%3A0", "us-east-2"),
        (ARN, ARN.replace(":", "%3A").replace("/", "%2F"), "eu-west-1"),
    ],
)
async def test_the_environments_credentials_sign(provider, monkeypatch, name, path, region):
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", provider.url)
    monkeypatch.setenv("AWS_REGION", "us-east-2")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")

    await ask(resolve(f"bedrock:{name}"))

    (request,) = provider.requests
    assert request.path == f"/model/{path}/converse-stream"
    assert signed_by(request, provider, Credentials("AKIDEXAMPLE", "secret"), region)


async def test_a_profile_gives_the_region_and_the_keys(provider, monkeypatch, tmp_path):
    lines = "[default]", "region=ap-south-1", "aws_access_key_id=A", "aws_secret_access_key=B"
    (tmp_path / "config").write_text("\n".join(lines))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    await ask(Bedrock("m", provider.url))
    assert signed_by(provider.requests[0], provider, Credentials("A", "B"), "ap-south-1")


async def test_credentials_are_renewed_as_they_expire_and_are_in_no_error(provider):
    numbers = iter(range(100))

    def renew():
        soon = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        token = f"session-token-{next(numbers)}"
        return {"access_key": "A", "secret_key": "B", "token": token, "expiry_time": soon}

    credentials = RefreshableCredentials.create_from_metadata(renew(), renew, "test")
    model = provider.model("bedrock", credentials=credentials, region="us-east-1")
    provider.script("Fine.", lambda r: Fail(403, {"Message": r.headers["x-amz-security-token"]}))

    await ask(model)
    error = await error_of(ask(model))

    assert len({request.headers["x-amz-security-token"] for request in provider.requests}) == 2
    assert (error.kind, "[redacted]" in str(error)) == ("auth", True)


async def test_an_api_key_needs_no_region(provider, model):
    await ask(model)
    assert provider.requests[0].headers["authorization"] == "Bearer mock-bedrock-key"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Set AWS_REGION"),
        ({"region": "example.org/"}, "is no AWS region"),
        ({"region": "us-east-1"}, "AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
async def test_what_is_missing_is_named(provider, options, said):
    error = await error_of(ask(Bedrock("m", provider.url, **options)))
    assert (said in str(error), error.retryable, provider.requests) == (True, False, [])


def test_the_address_follows_the_region():
    assert Bedrock(ARN).address == ("bedrock-runtime.eu-west-1.amazonaws.com", 443)


@pytest.mark.parametrize(
    ("name", "status", "message", "kind"),
    [
        ("throttlingException", 429, "Too many tokens, please wait.", "rate"),
        ("validationException", 400, "Input is too long for requested model.", "overflow"),
        ("validationException", 400, "No.", "bad_request"),
        ("modelStreamErrorException", 424, "No.", "unavailable"),
        ("serviceUnavailableException", 503, "No.", "unavailable"),
    ],
)
async def test_an_exception_is_sorted_in_a_stream_or_out(
    provider, model, name, status, message, kind
):
    frame = aws_frame(name, {"message": message}, "exception")
    provider.script(lambda request: Raw([*request.frames("Half a")[:2], frame]))
    provider.script(Fail(status, {"message": message}, {"x-amzn-ErrorType": f"{name}:urn"}))
    for _ in range(2):
        error = await error_of(ask(model))
        assert (error.kind, f": {message} [" in str(error)) == (kind, True)


async def test_a_damaged_frame_is_no_reply(provider, model):
    provider.script(lambda r: Raw([b"".join(r.frames("Pay 100")).replace(b"Pay", b"Say")]))
    assert "damaged" in str(await error_of(ask(model)))


@pytest.mark.parametrize(
    "name",
    [
        "global.anthropic.claude-opus-5-6",
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "us.amazon.nova-pro-v1:0",
        "us.meta.llama4-maverick-17b-instruct-v1:0",
        "mistral.pixtral-large-2502-v1:0",
        ARN,
    ],
)
async def test_any_history_and_settings_suit_each_family(provider, name):
    model = provider.model("bedrock", name)
    for choice in None, "none", "required", "read":
        await ask(model, *HISTORY, *HISTORY[1:2], tools=[READ], tool_choice=choice, thinking="low")
    await ask(model, *HISTORY, system="Be kind.", temperature=0)
    assert len(provider.requests) == 5


async def test_claude_thinks_and_caches_and_its_writes_count(provider):
    usage = {"inputTokens": 5, "outputTokens": 1, "cacheWriteInputTokens": 2000}
    ending = [("messageStop", {"stopReason": "end_turn"}), ("metadata", {"usage": usage})]
    provider.script(Say(Think("Hmm."), Call("read")), Raw([aws_frame(*e) for e in ending]))
    model = provider.model("bedrock", "global.anthropic.claude-opus-5-6")
    options = {"system": "Be kind.", "tools": [READ], "thinking": "high", "memo": {}}

    reply = await ask(model, HELLO, *stored(await ask(model, **options)), **options)

    body = provider.requests[1].body
    assert body["additionalModelRequestFields"]["output_config"] == {"effort": "high"}
    assert body["messages"][1]["content"][0]["reasoningContent"]["reasoningText"]["text"] == "Hmm."
    assert ["cachePoint" in m["content"][-1] for m in body["messages"]] == [False, False, True]
    assert "cachePoint" in body["system"][-1]
    assert (reply.usage.input_tokens, reply.usage.cache_write_tokens) == (2005, 2000)
