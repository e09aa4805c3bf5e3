"""Search, on every store."""

import asyncio
from urllib.parse import quote

import pytest

from tests.feed.reading import found
from tests.kit import Gate, S, agent_of
from tests.server.live import by_header, served
from turnlog import InvalidInput, Message, Sessions, StoreError, Text, WrongKey, tool
from turnlog.feed.search import SEARCH
from turnlog.server import create_app
from turnlog.stores import Encrypted
from turnlog.testing import call

TEXTS = {
    "booking": "Please move BK-20931 to Friday; write to Mei.Lin@example.com",
    "near": "BK-11111 and XY-20931 are both for the CAFÉ on Straße 5",
    "chinese": "我想退款，订单号是Ａ１００１。",
    "apart": "退货以后再付款",
    "syntax": 'Is "this" OR that* NEAR(a b) 100% _fine_? \0 it\'s ' + "x" * 5000,
    "hindi": "मुझे किताब चाहिए",
    "marked": "Łódź, Tromsø, Đà Nẵng, مَرْحَبًا, שָׁלוֹם",
}
QUERIES = {
    "friday MOVE": ["booking"],
    "friday café": [],
    "bk-20931": ["booking"],
    "20931": ["near", "booking"],
    "2093": [],
    "mei.lin@EXAMPLE.com": ["booking"],
    "cafe strasse": ["near"],
    "退款": ["chinese"],
    "款": ["apart", "chinese"],
    "订单号 a1001": ["chinese"],
    "friday OR café": [],
    '"this OR': ["syntax"],
    "fri*": [],
    "NEAR(a b) & !fine \0 ':* \ud800": ["syntax"],
    "किताब": ["hindi"],
    "कताब": [],
    "lodz tromso da nang مرحبا שלום": ["marked"],
    "%": [],
    "": [],
}


async def test_words_codes_and_chinese_are_found_and_no_query_is_syntax(store):
    agent = agent_of(store=store)
    for session, text in TEXTS.items():
        await agent.append(Message.user(text), session=session)
    assert {query: await found(agent, query) for query in QUERIES} == QUERIES


async def test_it_sees_each_commit_and_words_from_any_turn(store):
    agent = agent_of(then="Certainly", store=store)
    assert await found(agent, "teapot") == []
    await agent.run("A teapot", **S)
    assert await found(agent, "teapot") == ["s"]
    await agent.run("And a kettle", **S)
    searches = [found(Sessions(store), "kettle teapot certainly") for _ in range(4)]
    assert await asyncio.gather(*searches) == [["s"]] * 4


async def test_it_takes_the_filters_of_sessions_and_keeps_to_a_scope(store):
    agent = agent_of(then="Hi", store=store)
    for n in range(6):
        await agent.run("Teapot", session=str(n), user=f"u{n % 2}", labels={"tenant": n % 3})
    assert await found(agent, "teapot", user="u1", reason="completed") == ["5", "3", "1"]
    assert await found(agent, "teapot", status="waiting") == []
    page = await agent.search("teapot", limit=2)
    assert page == await agent.sessions(limit=2)
    assert await found(agent, "teapot", after=page[-1], limit=3) == ["3", "2", "1"]
    assert await found(agent, "teapot", since=page[-1].updated_at) == ["5", "4"]
    assert await found(agent, "teapot", until=page[-1].updated_at, limit=1) == ["3"]
    await agent.label({"tenant": 1}, session="0", user="u0")
    assert await found(agent, "teapot", labels={"tenant": 1}) == ["0", "4", "1"]
    scoped = agent.scoped({"tenant": "0"})
    assert await found(scoped, "teapot") == ["3"]
    assert await found(scoped, "teapot", labels={"tenant": 1}) == []


async def test_it_forgets_what_is_rewound_or_deleted(store):
    clerk = agent_of("The ledger", name="clerk")
    agent = agent_of("Hi", call("clerk", task="Look"), then="Hi", tools=[clerk], store=store)
    await agent.run("Teapot", **S)
    await agent.run("Kettle", **S)
    await agent.append(*map(str, range(300)), **S)
    assert await found(agent, "kettle ledger 299") == ["s"]
    await agent.run("Saucer", rewind=2, **S)
    for _ in range(2):
        assert [await found(agent, word) for word in ("kettle", "ledger", "299")] == [[], [], []]
        assert await found(agent, "teapot saucer") == ["s"]
        await agent.reindex()
    await agent.delete("s")
    assert await found(agent, "teapot") == []
    await agent.run("Spoon", **S)
    assert (await found(agent, "teapot"), await found(agent, "spoon")) == ([], ["s"])


async def test_it_forgets_a_message_that_was_queued_and_then_rewound():
    gate = Gate()
    agent = agent_of(gate.line("Hi"), then="Hi")
    await agent.start("Teapot", **S)
    await gate.reached.wait()
    await agent.start("Kettle", if_running="queue", labels={"tier": "gold"}, **S)
    gate.opened.set()
    await agent.aclose()
    assert await found(agent, "kettle", labels={"tier": "gold"}) == ["s"]
    await agent.rewind("s", turn=2)
    assert (await found(agent, "kettle"), await found(agent, "teapot")) == ([], ["s"])


async def test_a_deleted_session_leaves_no_text_in_the_file(sqlite_url, tmp_path):
    async with agent_of(then="Hi", store=sqlite_url) as agent:
        await agent.run("Marmalade", session="secretive")
        await agent.search("marmalade")
        await agent.delete("secretive")
        data = b"".join(file.read_bytes() for file in tmp_path.glob("*.db*"))
    assert b"turnlog_search" in data and b"marmalade" not in data.lower()


async def test_it_forgets_what_is_redacted_or_erased(store_url):
    async with agent_of(then="Hi", store=store_url) as agent:
        await agent.run("Marmalade", user="mei", **S)
        assert await found(agent, "marmalade") == ["s"]
        await agent.redact("s", (await agent.history("s", user="mei"))[0].id, user="mei")
        rows = "SELECT info FROM turnlog_search"
        [(row,)] = await agent.store.database().fetch(rows)
        assert b"Marmalade" not in row
        assert (await found(agent, "marmalade"), await found(agent, "hi")) == ([], ["s"])
        assert await found(agent, "redacted") == []
        await agent.erase_user("mei")
        assert not await agent.store.database().fetch(rows)


async def test_an_encrypted_store_has_no_index_in_its_file(sqlite_url, tmp_path):
    async with agent_of(then="Hi", store=sqlite_url) as plain:
        await plain.run("Marmalade", **S)
        await plain.search("marmalade")
    async with agent_of(then="Hi", store=Encrypted(sqlite_url, [bytes(range(32))])) as agent:
        await agent.rotate_keys()
        await agent.run("More marmalade", session="new")
        assert await found(agent, "marmalade") == ["new", "s"]
        data = b"".join(file.read_bytes() for file in tmp_path.glob("*.db*"))
    assert b"turnlog_search" not in data and b"marmalade" not in data.lower()
    async with Sessions(sqlite_url) as keyless:
        with pytest.raises(WrongKey):
            await keyless.search("marmalade")


async def test_postgres_gives_the_same_page_however_common_a_word_is(postgres_url, monkeypatch):
    monkeypatch.setattr("turnlog.feed.search.RECENT", 10)
    async with agent_of(store=postgres_url) as agent:
        for n in range(30):
            await agent.append(" ".join(f"by{d}" for d in (1, 2, 4) if n % d == 0), session=str(n))
        for d in 1, 2, 4:
            expected = [str(n) for n in reversed(range(0, 30, d))]
            assert await found(agent, f"by{d}", limit=7) == expected[:7]


async def test_a_rebuild_that_is_cut_off_goes_on(store):
    agent, steps = agent_of(store=store), []
    await asyncio.gather(*(agent.append("Teapot", session=str(n)) for n in range(300)))

    def cut_off(done, total):
        steps.append((done, total))
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await agent.reindex(progress=cut_off)
    assert 0 < steps[0][0] < steps[0][1] == 300
    await agent.reindex(resume=True, progress=lambda *step: steps.append(step))
    assert steps[1][1] == 300 - steps[0][0]
    assert len(await agent.search("teapot", limit=1000)) == 300


async def test_redis_keeps_its_index_where_it_is_told(redis_url, postgres_url, caplog, tmp_path):
    async with agent_of(store=f"{redis_url}&index={quote(postgres_url, safe='')}") as agent:
        await agent.append("Teapot", **S)
        assert await found(agent, "teapot") == ["s"]
        assert not (tmp_path / ".turnlog").exists()
        async with Sessions(redis_url) as elsewhere:
            await elsewhere.append("Kettle", **S)
            assert await found(elsewhere, "teapot kettle") == ["s"]
        assert await found(agent, "teapot kettle") == ["s"]
    assert "the same index=" in caplog.text
    with pytest.raises(InvalidInput, match="index="):
        Sessions(f"{redis_url}&index=memory://")


async def test_an_end_users_search_matches_only_what_they_see(shop):
    clerk = agent_of("The ledger", name="clerk")
    script = (
        call("lookup", order="B2"),
        call("clerk", task="Audit"),
        call("respond", content="Soon"),
    )
    agent = agent_of(*script, then="Hi", tools=[*shop.tools, clerk])
    await agent.run(Message("system", (Text("Flagged"),)), "Teapot", user="mei", **S)
    await agent.run("Teapot", session="theirs", user="li")
    async with served(create_app(agent, authenticate=by_header)) as client:

        async def search(user, words):
            page = await client.of(user).get(f"/api/search?q={quote(words)}")
            return [each["session"] for each in page["sessions"]]

        assert await search("boss", "teapot") == ["theirs", "s"]
        assert await search("mei", "teapot") == await search("mei", "soon") == ["s"]
        for hidden in "B2", "shipped", "audit", "ledger", "flagged":
            assert (await search("boss", hidden), await search("mei", hidden)) == (["s"], [])
        await client.of("mei").get("/api/search?q=teapot&user=li", 403)
        await client.of("mei").get("/api/search?q=" + "a" * 1001, 400)


async def test_a_call_that_a_fork_leaves_behind_has_not_failed(shop):
    tools = [tool(shop.slow, background=True), shop.boom]
    async with agent_of([call("slow"), call("boom")], then="OK", tools=tools) as agent:
        await agent.run("Go", **S)
        await agent.fork("s", to="copy")
        shop.gate.opened.set()
    assert await agent.search("", failed_tool="slow") == []
    assert {info.session for info in await agent.search("", failed_tool="boom")} == {"s", "copy"}


async def test_tables_of_an_earlier_release_go_with_a_deletion(sqlite_url, monkeypatch):
    async with Sessions(sqlite_url) as sessions:
        for session in "s", "other":
            await sessions.append(f"A teapot for {session}", session=session)
        with monkeypatch.context() as earlier:
            earlier.setattr(type(SEARCH), "version", 1)
            await sessions.search("teapot")
        await sessions.delete("s")
        tables = "SELECT name FROM sqlite_master WHERE name = 'turnlog_search'"
        assert not await sessions.store.database().fetch(tables)
        assert await found(sessions, "teapot") == ["other"]


async def test_tables_of_a_later_release_are_left_alone(sqlite_url, monkeypatch):
    async with Sessions(sqlite_url) as sessions:
        await sessions.append("A teapot", **S)
        with monkeypatch.context() as later:
            later.setattr(type(SEARCH), "version", 1000)
            await sessions.search("teapot")
        with pytest.raises(StoreError, match="later release"):
            await sessions.search("teapot")
        await sessions.reindex()
        assert await found(sessions, "teapot") == ["s"]
