import pytest
from click.testing import CliRunner

from tests.kit import Gate, S, agent_of
from tests.server.live import by_header, served
from turnlog import InvalidInput, Sessions, UnknownSession
from turnlog.cli import main
from turnlog.server import create_app
from turnlog.session.conversation import Conversation, RatingItem
from turnlog.testing import call


async def opinions(agent, session="s", **where):
    return [(f.rating, f.comment, f.by) for f in await agent.feedback(session, **where)]


async def test_an_opinion_is_stored_replaced_and_withdrawn(store_url):
    async with agent_of("One", "Two", store=store_url) as agent:
        await agent.run("Hi", **S)
        await agent.rate("s", "up")
        await agent.rate("s", "down", comment="On second thoughts")
        await agent.rate("s", "up", by="ana")
        assert await opinions(agent) == [("down", "On second thoughts", None), ("up", None, "ana")]
        await agent.rate("s", None, by="ana")
        assert await opinions(agent) == [("down", "On second thoughts", None)]
        event = (await agent.events("s"))[-1]
        assert (event.type, event.message_id) == ("rated", (await agent.history("s"))[1].id)
        await agent.run("More", **S)
        assert [m.text for m in agent.model.requests[-1].messages] == ["Hi", "One", "More"]


async def test_it_neither_waits_for_a_running_turn_nor_disturbs_it():
    gate = Gate()
    agent = agent_of("One", gate.line("Two"))
    await agent.run("Hi", **S)
    turn = await agent.start("More", **S)
    await gate.reached.wait()
    await Sessions(agent.store).rate("s", "down")
    gate.opened.set()
    assert (await turn.result()).text == "Two"
    assert [f.message_id for f in await agent.feedback("s")] == [(await agent.history("s"))[1].id]


async def test_a_terminal_answer_is_rated_by_either_id(shop):
    agent = agent_of(call("respond", content="Hello"), tools=shop.tools)
    await agent.run("Hi", **S)
    await agent.rate("s", "up")
    await agent.rate("s", "down", message_id=(await agent.history("s"))[1].calls[0].id)
    assert await opinions(agent) == [("down", None, None)]


async def test_what_cannot_be_rated_is_refused():
    agent = agent_of("One")
    await agent.run("Hi", **S)
    before, own = await agent.head("s"), (await agent.history("s"))[0].id
    for rating, options, why in [
        (5, {}, '"up", "down"'),
        ("up", {"message_id": own}, "no reply with the id"),
        ("up", {"comment": "x" * 10_001}, "over the limit"),
    ]:
        with pytest.raises(InvalidInput, match=why):
            await agent.rate("s", rating, **options)
    with pytest.raises(UnknownSession):
        await agent.rate("s", "up", user="other")
    assert (await agent.head("s"), len(await agent.sessions())) == (before, 1)


async def test_the_view_keeps_a_rating_as_long_as_its_reply():
    agent = agent_of("One", "Two")
    for text in "Hi", "More":
        await agent.run(text, **S)
    await agent.rate("s", "down")
    await agent.rate("s", "up", message_id=(await agent.history("s"))[1].id)
    await agent.rewind("s", turn=2)
    items = Conversation(await agent.events("s")).items
    assert [item.rating for item in items if isinstance(item, RatingItem)] == ["up"]


async def test_a_user_rates_their_own_session_and_never_sees_an_operators_opinion():
    agent, path = agent_of("One"), "/api/sessions/s"
    await agent.run("Hi", user="mei", **S)
    async with served(create_app(agent, authenticate=by_header)) as client:
        mei, boss = client.of("mei"), client.of("boss")
        await mei.post(f"{path}/feedback", {"rating": "up", "comment": "Quick"}, 204)
        await boss.post(f"{path}/feedback?user=mei", {"comment": "Internal"}, 204)
        await mei.post(f"{path}/feedback", {"rating": "great"}, 400)
        await client.of("eve").post(f"{path}/feedback", {"rating": "down"}, 404)
        await client.of("eve").post(f"{path}/feedback?user=mei", {"rating": "down"}, 403)
        for view in "feedback", "events", "conversation":
            own, whole = await mei.get(f"{path}/{view}"), await boss.get(f"{path}/{view}?user=mei")
            assert "Quick" in str(own) and "Internal" in str(whole)
            assert "Internal" not in str(own) and "charges" not in str(own)
    assert await opinions(agent, user="mei") == [("up", "Quick", None), (None, "Internal", "boss")]


def test_the_command_line_rates_and_shows():
    agent = agent_of("One", store=None)
    agent.run_sync("Hi", **S)
    agent.sync.aclose()
    rated = CliRunner().invoke(main, ["rate", "s", "DOWN", "--comment", "Slow\x1b[2J"])
    assert rated.exit_code == 0, rated.output
    assert "down, Slow\\u001b[2J" in CliRunner().invoke(main, ["show", "s"]).output
