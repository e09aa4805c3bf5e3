"""Erasure and redaction reach what lies beside a session: files, forks and operators' notes."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from tests.kit import Gate, Process, S, agent_of, texts
from tests.server.live import by_header, served
from turnlog import InvalidInput, Message, Sessions, StoreError
from turnlog.cli import main
from turnlog.harness import Files, Shell, Workspace
from turnlog.server import create_app
from turnlog.stores import MemoryStore
from turnlog.testing import call

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
CARD = Message.user("My card is SECRET_card_ 4111", id="m")


def writing(root):
    def answer(request):
        is_done = request.messages[-1].role == "tool"
        return "OK" if is_done else call("write_file", path="a/b.txt", content="Hers")

    return agent_of(then=answer, middleware=[Files(root)])


def files(root):
    return len([*root.rglob("b.txt")])


async def test_a_users_folders_go_with_them_and_no_one_elses(tmp_path):
    agent, team = writing(tmp_path), ACME | {"team": "red"}
    for where in agent, *map(agent.scoped, (ACME, team, GLOBEX)):
        await where.run("Write", user="ada")
    await agent.run("Write", user="ada2")
    assert files(tmp_path) == 5
    await agent.scoped(ACME).erase_user("ada")
    assert files(tmp_path) == 3
    assert files(Workspace(tmp_path).folder("ada", tenant=GLOBEX)) == 1
    await agent.prune(0)
    await agent.erase_user("ada")
    assert [*tmp_path.iterdir()] == [Workspace(tmp_path).folder("ada2")]


async def test_a_subagents_folder_goes_but_no_link_is_followed_and_shared_files_stay(tmp_path):
    own, shared = Workspace(tmp_path / "own"), Workspace(tmp_path, shared=True)
    (tmp_path / "b.txt").write_text("Everyone's")
    (own.folder("ada") / "link").symlink_to(tmp_path)
    (own.folder("ada") / "locked").mkdir(0o500)
    coder = agent_of(name="coder", middleware=[Shell(own)])
    await agent_of(tools=[coder], middleware=[Files(shared)]).erase_user("ada")
    assert (files(tmp_path), [*own.root.iterdir()]) == (1, [])


def test_the_command_erases_files_if_it_is_given_the_agent(tmp_path, sqlite_url):
    workspace, source = Workspace(tmp_path / "work"), tmp_path / "erasing_agent.py"
    source.write_text(
        "from turnlog import Agent, harness\n"
        f"agent = Agent('openai:gpt-4o', middleware=[harness.Files({str(workspace.root)!r})])"
    )
    agent = agent_of("Hello", store=sqlite_url).sync
    agent.run("Hi", user="ada")
    agent.aclose()
    folder = workspace.folder("ada")
    command = ["erase-user", "ada", "--store", sqlite_url, "--agent", str(source)]
    assert "Deleted 1 session" in CliRunner().invoke(main, command).output
    assert not folder.exists()


@pytest.mark.parametrize("named", ["s", "fork of fork"])
async def test_a_message_goes_from_every_session_that_shares_it(database, named):
    async with agent_of(then="OK", store=database.url) as agent:
        await agent.run("Hello", **S)
        await agent.run(CARD, **S)
        await agent.fork(await agent.fork("s", to="fork"), to="fork of fork")
        await agent.fork("s", turn=2, to="earlier")
        await agent.run(Message.user("Another message", id="m"), session="earlier")
        await agent.run(Message.user("Unrelated", id="m"), session="other")
        await agent.redact(named, "m")
        assert database.secrets() == set()
        assert await texts(agent, "fork") == ["Hello", "OK", "[redacted]", "OK"]
        assert "Another message" in await texts(agent, "earlier")
        assert "Unrelated" in await texts(agent, "other")


async def test_a_fork_that_is_made_during_a_redaction_lacks_the_message():
    gate = Gate()

    class Slow(MemoryStore):
        async def acquire(self, key, *arguments):
            if key.session == "copy":
                await gate.hold()
            return await super().acquire(key, *arguments)

    agent = agent_of("OK", store=Slow())
    await agent.run(CARD, **S)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(agent.fork("s", to="copy"))
        await gate.reached.wait()
        await agent.redact("s", "m")
        gate.opened.set()
    assert await texts(agent, "copy") == ["[redacted]", "OK"]


async def delegated(store):
    clerk = agent_of("Done", name="clerk")
    agent = agent_of(call("clerk", task="Go"), "OK", tools=[clerk], store=store)
    await agent.scoped(ACME).run("Hi", **S)
    return agent


async def with_logs(store):
    return {key.session async for key in store.logs() if key.user == "default"}


async def test_a_copy_that_is_refused_leaves_no_sub_agent_behind():
    agent = await delegated(MemoryStore())
    with pytest.raises(InvalidInput, match="outside this scope"):
        await agent.scoped(GLOBEX).restore(await agent.export("s"), session="copy")
    await agent.fork("s", to="fork")
    assert await with_logs(agent.store) == {"s", "fork"}


@pytest.mark.parametrize("verb", ["erase_user", "redact", "prune"])
async def test_what_a_crash_leaves_of_a_fork_is_found(verb):
    agent = await delegated(MemoryStore())
    dying = Process(agent.store, lambda batch: "die_before" if batch.info else None)
    with pytest.raises(StoreError):
        await Sessions(dying).fork("s", to="copy")
    assert "copy" in await with_logs(agent.store)
    asked = (await agent.history("s"))[1]
    arguments = {"erase_user": ["default"], "redact": ["s", asked.id], "prune": [0]}
    await getattr(agent, verb)(*arguments[verb])
    assert await with_logs(agent.store) <= {"s"}


@pytest.fixture
async def site(database):
    """An agent with a session of ada's, and the ways of an operator and of ada to it."""
    agent = agent_of(then="OK", store=database.url)
    await agent.run(CARD, user="ada", **S)
    async with served(create_app(agent, authenticate=by_header, recover_every=None)) as http:

        async def ask(who, method, path, body=None, **query):
            headers, params = {"x-user": who}, {"user": "ada"} | query
            reply = await http.request(
                method, f"/api{path}", json=body, headers=headers, params=params
            )
            assert reply.ok, await reply.text()
            return await reply.json(content_type=None)

        yield agent, ask


async def test_operators_notes_are_exported_and_lose_what_is_redacted(site, database):
    agent, ask = site
    for id, text in ("a", "Gave SECRET_card_ 4111, twice."), ("b", "SECRET_rude_"), ("c", "Polite"):
        await ask("boss", "POST", "/sessions/s/notes", {"id": id, "text": text})
    await agent.redact("s", "m", user="ada")
    await agent.redact("s", "b", user="ada")
    assert database.secrets() == set()
    header = json.loads((await agent.export_user("ada")).splitlines()[0])
    notes = header["operator_notes"]["s"]
    assert [note["text"] for note in notes] == ["Gave[redacted], twice.", "[redacted]", "Polite"]
    assert await ask("boss", "GET", "/sessions/s/notes") == {"notes": notes}


async def test_an_operators_copy_is_not_listed_for_the_user_but_is_redacted(site, database):
    agent, ask = site
    await ask("boss", "POST", "/sessions/s/fork", {"to": "copy"})
    for who, names in ("ada", ["s"]), ("boss", ["copy", "s"]):
        for path in "/sessions", "/search":
            page = await ask(who, "GET", path, q="4111", limit=len(names))
            assert sorted(info["session"] for info in page["sessions"]) == names
            assert page["next"] is None
    await agent.redact("s", "m", user="ada")
    assert database.secrets() == set()
