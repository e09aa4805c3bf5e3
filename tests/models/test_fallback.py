"""`Fallback` moves on where another model might do better, and only there."""

import pytest

from tests.models.conversation import answer, error_of
from tests.models.mock import Fail, Raw
from turnlog.errors import InvalidInput
from turnlog.models import Fallback
from turnlog.session.messages import Media, Message


@pytest.fixture
def pair(provider):
    return Fallback(provider.model("chat"), Fallback(provider.model("anthropic")))


def asked(provider):
    return [request.protocol for request in provider.requests]


@pytest.mark.parametrize("failure", [*map(Fail, [401, 402, 404, 413, 429, 503]), Raw([], "drop")])
async def test_the_next_model_answers(provider, pair, failure):
    provider.script(failure, "Second.", "First.")
    reply = await answer(pair)
    assert (reply.text, reply.model) == ("Second.", "anthropic:claude-test")
    assert (await answer(pair)).model == "openai:chat-test"


@pytest.mark.parametrize("code", ["invalid_value", "content_filter"])
async def test_a_refused_request_is_not_passed_on(provider, pair, code):
    provider.script(Fail(400, {"error": {"code": code}}))
    await error_of(answer(pair))
    assert asked(provider) == ["chat"]


async def test_when_all_fail_each_is_retried_as_far_as_it_is_worth(provider, pair):
    provider.script(Fail(503), Fail(401), Fail(503), Fail(502))
    assert (await error_of(answer(pair))).status == 502
    assert asked(provider) == ["chat", "anthropic", "chat", "chat"]


async def test_a_model_that_asked_for_a_pause_is_not_waited_for(provider, pair):
    provider.script(Fail(429, headers={"Retry-After": "100"}), "One.", "Two.")
    await answer(pair)
    await answer(pair)
    assert asked(provider) == ["chat", "anthropic", "anthropic"]


async def test_an_overflow_is_not_hidden_by_a_later_failure(provider, pair):
    provider.script(Fail(413), Fail(401))
    assert (await error_of(answer(pair))).kind == "overflow"


def test_new_media_must_suit_every_model(pair):
    with pytest.raises(InvalidInput, match="claude-test cannot be sent audio/wav"):
        pair.check([Message.user(Media("audio/wav", b"RIFF"))])
