"""The feed: every event of every session, at least once, on every store."""

import asyncio
from contextlib import aclosing

import asyncpg
import pytest

from tests.feed.reading import drained, found, said, until
from tests.kit import Gate, S, agent_of, collect
from tests.server.live import served
from turnlog import Approve, InvalidInput, Key, SessionBusy, Sessions
from turnlog import events as ev
from turnlog.feed import reading, updates
from turnlog.server import create_app
from turnlog.stores import Batch
from turnlog.testing import call


def durable(events):
    inner = [e.innermost if e.type == "subagent" else e for e in events]
    return [e for e, own in zip(events, inner, strict=True) if isinstance(own, ev.DurableEvent)]


async def test_a_new_name_gets_everything_and_then_only_what_is_new(store):
    agent = agent_of(then="Hi", store=store)
    names = [("mei", "a"), ("mei", '订\0单","status":"'), ("", "")]
    for user, session in names * 2:
        await agent.run("Hello", session=session, user=user)
    await agent.append(*map(str, range(450)), session="a", user="mei")
    events = await drained(agent)
    for user, session in names:
        own = [event for event in events if (event.user, event.session) == (user, session)]
        assert own == await agent.events(session, user=user)
    assert await drained(agent) == []

    await agent.run("More", session="a", user="mei")
    await agent.delete(names[1][1], user="mei")
    news = await drained(Sessions(store))
    assert said(news) == ["More", "Hi"]
    assert [(e.user, e.session) for e in news if e.type == "deleted"] == [names[1]]
    assert await drained(agent) == []
    assert len(said(await drained(agent, "another"))) == 460


async def test_a_batch_comes_again_until_the_next_is_asked_for(store):
    agent = agent_of(then="Hi", store=store, lease_seconds=600)
    await agent.run("One", **S)
    async with aclosing(agent.feed("audit")) as feed:
        first = await anext(feed)
    async with aclosing(agent.feed("audit")) as feed:
        assert await anext(feed) == first
        await agent.append("Two", **S)  # between the reading of a batch and its acknowledgement
        assert said(await anext(feed)) == ["Two"]
    assert said(await drained(agent)) == ["Two"]


async def test_over_http_a_receipt_acknowledges_a_batch(store):
    agent = agent_of(store=store)
    async with served(create_app(agent)) as client:

        async def read(after=None):
            body = {"name": "audit", "receipt": after and after["receipt"]}
            page = await client.post("/api/feed", body)
            return page, [event["type"] for event in page["events"]]

        await agent.append("One", **S)
        first, _ = await read()
        assert await read() == (first, ["message"])
        await agent.append("Two", "Three", **S)
        second, types = await read(first)
        assert types == ["message", "message"]
        await agent.delete("s")
        third, types = await read(second)
        assert (types, (await read(third))[1], (await read())[1]) == (["deleted"], [], [])
        for name, receipt in ("another", first["receipt"]), ("audit", "né"):
            await client.post("/api/feed", {"name": name, "receipt": receipt}, 400)


async def test_one_reader_has_a_name_at_a_time(store):
    agent = agent_of(then="Hi", store=store, busy_seconds=0)
    await agent.run("One", **S)
    async with aclosing(agent.feed("audit")) as second:
        async with aclosing(agent.feed("audit")) as first:
            batch = await anext(first)
            standby = asyncio.ensure_future(anext(second))
            for refused in drained(agent), agent.drop_feed("audit"):
                with pytest.raises(SessionBusy, match="audit"):
                    await refused
            assert not standby.done()
        assert await standby == batch


async def test_a_session_that_is_made_again_is_deleted_first(store):
    agent = agent_of(then="Hi", store=store)
    await agent.run("Old", **S)
    await drained(agent)
    await agent.delete("s")
    await agent.run("New", **S)
    deleted, *events = await drained(agent)
    assert (deleted.type, events) == ("deleted", await agent.events("s"))


async def test_a_session_that_came_and_went_between_two_readings_is_deleted(store_url):
    async with agent_of(then="Hi", store=store_url) as agent:
        await drained(agent)
        await agent.run("Brief", **S)
        await agent.delete("s")
        assert [(event.type, event.session) for event in await drained(agent)] == [("deleted", "s")]


@pytest.mark.parametrize("is_made_again", [False, True])
async def test_a_session_that_goes_just_as_it_is_read_again_is_deleted(
    store, monkeypatch, is_made_again
):
    agent, read_many = agent_of(then="Hi", store=store), updates.read_many
    await agent.run("Old", **S)
    async with aclosing(agent.feed("audit")) as feed:
        assert said(await anext(feed)) == ["Old", "Hi"]  # and never acknowledged

    async def overtaken(*arguments):
        monkeypatch.setattr(updates, "read_many", read_many)
        await agent.delete("s")
        if is_made_again:
            await agent.run("New", **S)
        return await read_many(*arguments)

    monkeypatch.setattr(updates, "read_many", overtaken)
    deleted, *events = await drained(agent)
    assert deleted.type == "deleted"
    assert events == (await agent.events("s") if is_made_again else [])
    assert await drained(agent) == []


@pytest.mark.parametrize("reads_between", [False, True])
async def test_sub_agents_events_come_as_a_stream_has_them(store, shop, reads_between):
    teller = agent_of(call("refund", cents=5), "Paid", name="teller", tools=shop.tools)
    clerk = agent_of(call("teller", task="Pay"), "Done", name="clerk", tools=[teller])
    agent = agent_of(call("clerk", task="Refund"), "Bye", tools=[clerk], store=store)
    streamed = await collect(agent.stream("Refund", **S))
    events = await drained(agent) if reads_between else []
    [wait] = await agent.pending("s")
    streamed += await collect(agent.stream(Approve(wait.id), **S))
    assert events + await drained(agent) == durable(streamed)


async def test_a_sub_agent_is_heard_while_it_runs(store):
    gate = Gate()
    clerk = agent_of(gate.line("Done"), name="clerk")
    agent = agent_of(call("clerk", task="Look"), "Bye", tools=[clerk], store=store)
    async with aclosing(agent.feed("audit")) as feed:
        turn = await agent.start("Go", **S)
        await until(feed, lambda e: e.type == "subagent" and e.event.type == "message")
        gate.opened.set()
        assert said(await until(feed, lambda e: e.type == "turn_finished")) == ["Bye"]
    await agent.aclose()
    assert turn.session == "s"


async def test_nothing_is_missed_among_many_writers(store):
    agent, sessions = agent_of(then="Hi", store=store), [str(n) for n in range(20)]

    async def write(session):
        for _ in range(3):
            await agent.run("Hello", session=session)
        await agent.append("Last", session=session)

    events, writing = [], asyncio.gather(*map(write, sessions))
    async with aclosing(agent.feed("audit")) as feed:
        while said(events).count("Last") < len(sessions):
            events += await until(feed, lambda event: True)
    await writing
    for session in sessions:
        assert [event for event in events if event.session == session] == await agent.events(
            session
        )


@pytest.mark.parametrize("is_registered", [True, False])
async def test_a_write_that_commits_late_is_not_missed(postgres_url, is_registered):
    """The slow write has done all but commit, while later ones are read and acknowledged."""
    async with agent_of(store=postgres_url) as agent:
        await (drained(agent) if is_registered else agent.sessions())
        admin = await asyncpg.connect(postgres_url)
        await admin.execute("""
            CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF position('Slow' IN encode(NEW.body, 'escape')) > 0 THEN
                    PERFORM pg_advisory_xact_lock(1);
                END IF;
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON turnlog_entries
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION slow();
            SELECT pg_advisory_lock(1)
        """)
        slow = asyncio.create_task(agent.append("Slow", session="slow"))
        while not await admin.fetch("SELECT FROM pg_locks WHERE NOT granted"):
            await asyncio.sleep(0.01)
        async with aclosing(agent.feed("audit")) as feed:
            for text in "Quick", "Quicker":
                await agent.append(text, session="quick")
                assert said(await anext(feed)) == [text]
            await admin.close()
            await slow
            assert said(await until(feed, lambda event: True)) == ["Slow"]


async def test_a_damaged_session_holds_up_no_other(store_url, caplog):
    async with agent_of(then="Hi", store=store_url) as agent:
        await agent.run("One", **S)
        page = await agent.store.read(key := Key("default", "s"), 0, 0)
        await agent.store.append(key, Batch(page.log_id, page.version, [b"{"]))
        await agent.run("Two", session="other")
        assert sorted(said(await drained(agent))) == ["Hi", "Hi", "One", "Two"]
    assert "cannot go on with 's'" in caplog.text


async def test_a_dropped_name_starts_again(store):
    agent = agent_of(then="Hi", store=store)
    await agent.run("One", **S)
    first = await drained(agent)
    await agent.search("one")
    assert await agent.feeds() == ["audit"]
    await agent.drop_feed("audit")
    assert await agent.feeds() == []
    assert await drained(agent) == first


@pytest.mark.parametrize("name", ["", "a\0", "turnlog.search", None, "x" * 201])
async def test_a_bad_name_is_refused(name):
    with pytest.raises(InvalidInput, match="name"):
        await drained(agent_of(), name)


async def test_the_feed_is_closed_to_a_scope():
    with pytest.raises(InvalidInput, match="scope"):
        await drained(agent_of().scoped({"tenant": "acme"}))


async def test_a_session_that_expires_is_deleted(redis_url):
    async with agent_of(store=f"{redis_url}&expire=1", lease_seconds=1) as agent:
        await drained(agent)
        async with aclosing(agent.feed("audit")) as feed:
            await agent.append("Brief", **S)
            await until(feed, lambda event: event.type == "deleted")


@pytest.fixture(params=["cluster_url", "pgbouncer_url"])
def deployment_url(request):
    return request.getfixturevalue(request.param)


async def test_it_works_on_a_cluster_and_behind_a_pooler(deployment_url):
    async with agent_of(then="Hi", store=deployment_url) as agent:
        for n in range(8):
            await agent.run(f"Hello w{n}", session=str(n), labels={"n": n})
        assert len(said(await drained(agent))) == 16
        assert await drained(agent) == []
        assert await found(agent, "w3") == await found(agent, "hello", labels={"n": 3}) == ["3"]


async def test_large_entries_and_long_logs_come_whole_among_small_ones(store):
    agent, texts = agent_of(store=store), {"small": ["é\0"], "long": ["a"] * 450}
    texts["large"] = ["before", "x" * 20_000, "after"]
    for session, some in texts.items():
        await agent.append(*some, session=session)
    events = await drained(agent)
    assert {name: said(e for e in events if e.session == name) for name in texts} == texts


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_name_with_many_sessions_is_dropped_and_the_others_stay(kind, request):
    async with agent_of(store=request.getfixturevalue(f"{kind}_url")) as agent:
        db, rows = agent.store.database(), "SELECT reader, count(*) FROM turnlog_feed GROUP BY 1"
        for name in "audit", "other":
            await drained(agent, name)
            known = [(name, f"{number:032x}") for number in range(4500)]
            await db.write([("INSERT INTO turnlog_feed (reader, session) VALUES ($1, $2)", known)])
        await agent.drop_feed("audit")
        assert [*map(tuple, await db.fetch(rows))] == [("other", 4500)]


async def test_each_full_batch_is_acknowledged_by_the_time_the_next_comes(store, monkeypatch):
    monkeypatch.setattr(reading, "SESSIONS", 2)
    agent, texts = agent_of(store=store), {str(n): [str(n)] for n in range(6)}
    texts |= {name: [f"{name} {n}" for n in range(650)] for name in ("long", "as long")}
    for session, some in texts.items():
        await agent.append(*some, session=session)
    async with aclosing(agent.feed("audit")) as feed:
        events = await anext(feed)
        await anext(feed)
    events += await drained(agent)
    assert {name: said(e for e in events if e.session == name) for name in texts} == texts


async def test_a_batch_of_large_sessions_ends_near_its_limit(store, monkeypatch):
    monkeypatch.setattr(updates, "FIRST", 2)
    monkeypatch.setattr(updates, "READING_BYTES", 1)
    monkeypatch.setattr(updates, "BATCH_BYTES", 50_000)
    agent = agent_of(store=store)
    for session in range(12):
        await agent.append("x" * 20_000, session=str(session))
    batches = [events async for events in agent.feed("audit", follow=False)]
    assert max(map(len, batches)) <= 5
    assert sorted(int(event.session) for events in batches for event in events) == [*range(12)]


async def test_hundreds_of_sessions_that_are_written_between_two_readings_all_come(store):
    agent, names = agent_of(store=store), [str(n) for n in range(300)]
    await drained(agent)
    for start in range(0, len(names), 30):
        await asyncio.gather(*(agent.append(n, session=n) for n in names[start : start + 30]))
    assert sorted(said(await drained(agent)), key=int) == names


async def test_a_session_that_is_deleted_before_its_batch_gives_none_of_its_text(
    store, monkeypatch
):
    monkeypatch.setattr(reading, "SESSIONS", 1)
    agent, names = agent_of(store=store), {"a", "b", "c"}
    for name in names:
        await agent.append("Known", session=name)
    await drained(agent)
    for name in names:
        await agent.append("Secret", session=name)
    feed = agent.feed("audit", follow=False)
    rest = names - {event.session for event in await anext(feed)}
    for name in rest:
        await agent.delete(name)
    events = [(event.type, event.session) async for events in feed for event in events]
    assert sorted(events) == [("deleted", name) for name in sorted(rest)]


async def test_a_deletion_is_told_of_a_session_that_was_given_and_never_acknowledged(store):
    sessions = Sessions(store)
    await sessions.append("One", **S)
    await drained(sessions)
    await sessions.delete("s")
    async with aclosing(sessions.feed("audit")) as feed:
        assert [event.type for event in await anext(feed)] == ["deleted"]
        await sessions.append("Two", **S)
        assert said(await until(feed, lambda event: event.type == "message")) == ["Two"]
    await sessions.delete("s")
    assert [event.type for event in await drained(sessions)] == ["deleted"]
