"""Labels, the filters of `sessions`, and scopes, on every store."""

from datetime import UTC, date, datetime

import pytest

from tests.kit import Process, agent_of
from turnlog import Agent, Context, InvalidInput, Sessions, UnknownSession
from turnlog.stores import MemoryStore, Query
from turnlog.testing import ScriptedModel, call

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}


def tag(ctx: Context, name: str, value: str) -> dict:
    """Label the session."""
    ctx.label(**{name: value})
    return ctx.labels


async def names(agent, **filters):
    return [info.session for info in await agent.sessions(**filters)]


class Forgetful(Process):
    """A store written before there were labels."""

    async def sessions(self, query):
        return await super().sessions(query.replace(labels={}, since=None, reason=None))


@pytest.fixture(params=["built in", "six methods"])
def store(request, store_url):
    return store_url if request.param == "built in" else Forgetful(Sessions(store_url).store)


async def test_sessions_are_found_by_label_latest_first(store):
    async with agent_of(then="Hi", store=store) as agent:
        for n in range(12):
            labels = {"tenant": "acme" if n % 2 else "glo\0'bex", "tier": n % 3}
            await agent.run("Hello", session=str(n), user="mei" if n < 6 else "li", labels=labels)
        await agent.run("Again", session="1", user="mei")

        assert await names(agent, labels=ACME) == ["1", "11", "9", "7", "5", "3"]
        assert await names(agent, labels=ACME | {"tier": 0}) == ["9", "3"]
        assert await names(agent, labels={"tenant": "glo\0'bex"}, user="mei") == ["4", "2", "0"]
        assert await names(agent, labels=ACME, status="waiting") == []
        first = await agent.sessions(labels=ACME, limit=2)
        assert await names(agent, labels=ACME, after=first[-1], limit=2) == ["9", "7"]
        assert await names(agent, labels=ACME, since=first[-1].updated_at) == ["1", "11"]
        assert await names(agent, labels=ACME, until=first[-1].updated_at, limit=1) == ["9"]

        await agent.label(GLOBEX, session="9", user="li")
        await agent.delete("7", user="li")
        assert await names(agent, labels=ACME) == ["1", "11", "5", "3"]
        assert await names(agent, labels=GLOBEX) == ["9"]


async def test_the_stores_own_index_answers_a_label_query(store_url):
    async with agent_of(then="Hi", store=store_url) as agent:
        for session, labels in ("a", ACME), ("b", ACME), ("b", GLOBEX), ("c", None):
            await agent.run("Hello", session=session, labels=labels)
        assert [info.session for info in await agent.store.sessions(Query(labels=ACME))] == ["a"]


async def test_sessions_are_found_by_outcome_and_date():
    agent = agent_of(RuntimeError("no"), then="Hi")
    with pytest.raises(Exception, match="no"):
        await agent.run("Hello", session="bad")
    for n in range(3):
        await agent.run("Hello", session=str(n))
    assert await names(agent, reason="failed", limit=1) == ["bad"]
    for past in "2020-01-31", date(2020, 1, 31), datetime(2020, 1, 31, tzinfo=UTC), "1580428800":
        assert (len(await names(agent, since=past)), await names(agent, until=past)) == (4, [])


async def test_a_sub_agents_tool_labels_the_session_and_a_fork_keeps_them():
    clerk = Agent(
        ScriptedModel(call("tag", name="booking", value="B1"), "Done"), name="clerk", tools=[tag]
    )
    agent = agent_of("Hi", call("clerk", task="Look"), "Bye", tools=[clerk])
    await agent.run("Hello", session="s", labels=ACME)
    await agent.run("Look", session="s")
    await agent.rewind("s", turn=2)
    await agent.fork("s", turn=1, to="copy")
    assert await names(agent, labels=ACME | {"booking": "B1"}) == ["copy", "s"]


async def test_labels_cost_no_append_of_their_own():
    appends = []

    class Counting(MemoryStore):
        async def append(self, key, batch):
            appends.append(key.session)
            return await super().append(key, batch)

    script = [call("tag", name="a", value="b"), "Hi", call("plain"), "Hi"]
    agent = agent_of(*script, tools=[tag, plain], store=Counting())
    await agent.scoped(ACME).run("Hello", session="labeled", labels={"tier": "gold"})
    await agent.run("Hello", session="plain")
    assert appends.count("labeled") == appends.count("plain")


def plain() -> str:
    """Do nothing."""
    return ""


@pytest.mark.parametrize(
    "labels",
    [
        "acme",
        {"": "a"},
        {"a:b": "c"},
        {"a": None},
        {1: "a"},
        dict.fromkeys(map(str, range(65)), ""),
    ],
)
async def test_bad_labels_are_refused_and_nothing_is_stored(labels):
    agent = agent_of("Hi")
    with pytest.raises(InvalidInput, match="abel"):
        await agent.run("Hello", labels=labels)
    assert await agent.sessions() == []


async def test_the_labels_of_a_scope_never_change(store_url):
    script = [call("tag", name="tenant", value="globex"), "Hi"]
    async with agent_of(*script, then="Hi", tools=[tag], store=store_url) as agent:
        await agent.scoped(ACME).run("Hello", session="s")
        await agent.fork("s", turn=1, to="copy")
        for session in "s", "copy":
            with pytest.raises(InvalidInput, match="cannot be changed"):
                await agent.run("Hello", session=session, labels=GLOBEX)
            with pytest.raises(InvalidInput, match="cannot be changed"):
                await agent.label(GLOBEX, session=session)
        assert await names(agent, labels=ACME) == ["copy", "s"]


async def test_a_scope_hides_other_sessions_from_every_verb(store):
    async with agent_of(then="Hi", store=store) as agent:
        await agent.run("Secret", session="s", labels=GLOBEX)
        before, acme = await agent.export("s"), agent.scoped(ACME)
        for verb in [
            "history",
            "pending",
            "latest_turn",
            "state",
            "events",
            "head",
            "cancel",
            "fork",
            "delete",
            "export",
        ]:
            with pytest.raises(UnknownSession):
                await getattr(acme, verb)("s")
        for verb in acme.run, acme.steer, acme.append:
            with pytest.raises(UnknownSession):
                await verb("Mine now", session="s")
        with pytest.raises(InvalidInput, match="outside this scope"):
            await acme.restore(before, session="new")
        assert (await acme.sessions(), await acme.sessions(labels=GLOBEX)) == ([], [])
        assert await acme.prune(0) == 0
        assert await agent.export("s") == before
