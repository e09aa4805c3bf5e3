"""Whole turns over the wire, each step from a fresh agent on the same store."""

import pytest

from tests.models.mock import Call, Fail, Raw, Say, Think
from turnlog import Agent, InvalidInput, Media, Message, ModelError, UnknownSession, tool
from turnlog.models import Fallback, Settings

CUT = '{"path": "a.txt", "body": "Dear'


@pytest.fixture
def ran():
    return []


@pytest.fixture
def run(model, ran):
    @tool
    def read(path: str = "anything") -> str:
        """Read a file."""
        ran.append(path)
        return f"Contents of {path}"

    async def run(*inputs, model=model, **options):
        async with Agent(model, tools=[read], **options) as agent:
            return await agent.run(*inputs, session="s")

    return run


async def history():
    async with Agent("openai:unused") as agent:
        return await agent.history("s")


async def test_reasoning_survives_a_reload(provider, protocol, run):
    provider.script(Say(Think("Let me see."), Call("read")), "Done.", "Again.")

    await run("Hello", max_steps=1)
    await run("Go on")
    await run("More")

    second, third = provider.requests[1:]
    assert ("Let me see." if protocol == "chat" else "sig0") in str(second.messages[1])
    assert third.messages[:2] == second.messages[:2]


async def test_three_calls_with_one_provider_id_all_run(provider, run, ran):
    provider.script(*[Call("read", {"path": path}, id="read_0") for path in "abc"], "Done.")
    result = await run("Hello")
    assert (ran, result.usage.requests, result.usage.cached_tokens) == (["a", "b", "c"], 4, 240)


async def test_a_call_with_no_arguments_is_not_an_empty_reply(provider, run, ran):
    provider.script(Call("read", ""), "Done.")
    assert ((await run("Hello")).text, ran) == ("Done.", ["anything"])


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("finish", ["length", "stop"])
async def test_arguments_that_were_cut_off_are_never_run(provider, run, ran, finish):
    provider.script(Say(Call("read", CUT), finish=finish))
    provider.default = "Sorry."

    await run("Hello")
    await run("Go on")

    assert ran == []
    assert [call.arguments for message in await history() for call in message.calls] == [CUT]
    assert b"incomplete" in provider.requests[-1].raw


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
async def test_a_call_cut_off_before_its_arguments_does_not_run_without_them(provider, run, ran):
    provider.script(Say(Call("read", ""), finish="length"))
    assert ((await run("Hello")).reason, ran) == ("limit", [])


async def test_a_split_emoji_is_stored_whole(provider, run):
    provider.script(Say("a\0\ud83d\ude00 \ud83d!", piece=3), "Fine.")
    assert (await run("Hello")).text == "a\0😀 \ufffd!"
    await run("Go on")
    assert "a\\u0000😀 \ufffd!" in provider.requests[1].raw.decode()


async def test_a_fallback_takes_over_in_the_middle_of_a_turn(provider, protocol, model, run, ran):
    def broken(request):
        return Raw(request.frames(Say("Half of a reply", piece=2))[:5], "drop")

    provider.script(Say(Think("Hmm."), Call("read")), broken, "Done.")
    spare = provider.model("gemini" if protocol == "chat" else "chat")

    result = await run("Hello", model=Fallback(model, spare))

    assert (result.text, ran) == ("Done.", ["anything"])
    assert [m.model for m in await history() if m.role == "assistant"] == [model.id, spare.id]


async def test_a_message_refused_for_good_does_not_wedge_the_session(provider, run):
    refusal = Fail(400, {"error": {"code": "data_inspection_failed"}})
    provider.default = lambda request: refusal if b"forbidden" in request.raw else "Fine."

    with pytest.raises(ModelError, match="filtered"):
        await run("Something forbidden")

    assert (await run("Something else")).text == "Fine."


async def test_media_that_cannot_be_sent_stores_nothing(run):
    with pytest.raises(InvalidInput):
        await run(Message.user(Media("application/zip", b"PK")))
    with pytest.raises(UnknownSession):
        await history()


async def test_a_token_budget_ends_the_turn(provider, run):
    provider.default = Call("read")
    result = await run("Hello", token_budget=200, settings=Settings(max_tokens=4321))
    assert (result.reason, result.usage.total_tokens) == ("limit", 240)
    assert b"4321" in provider.requests[0].raw
