"""Users of one name in two tenants, and sessions from before there were scopes."""

import json

import pytest

from tests.kit import agent_of
from turnlog import Agent, Approve, Context, InvalidInput, InvalidSetup, Middleware, Price, tool
from turnlog.harness import Budget, Files, Notes, Workspace
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call, check, replay

ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}
MEI = {"user": "mei"}


def priced(*script):
    model = ScriptedModel(*script, then="OK")
    model.price = Price(input=1, output=1)
    return model


def saving(*texts):
    return [step for text in texts for step in (call("save_note", name="door", text=text), "OK")]


async def three_meis(store):
    """An agent with a note on the mei of no tenant, on acme's and on globex's."""
    middleware = [Notes(), Budget(5, per="user")]
    agent = Agent(priced(*saving("OLD", "ACME", "GLOBEX")), middleware=middleware, store=store)
    await agent.run("Hi", session="old", **MEI)
    await agent.scoped(ACME).run("Hi", session="a", **MEI)
    await agent.scoped(GLOBEX).run("Hi", session="g", **MEI)
    return agent


async def doors(agent):
    notes = [await Notes.read(agent.store, "mei", tenant=each) for each in (None, ACME, GLOBEX)]
    return [each.get("door") for each in notes]


async def test_a_session_has_the_notes_of_the_scope_in_which_it_began(store_url):
    async with await three_meis(store_url) as agent:
        assert "door" not in ((await agent.requests("g", **MEI))[0].system or "")
        await agent.fork("a", to="copy", **MEI)
        await agent.scoped(ACME, owner="mei").run("Hi", session="old", **MEI)
        for session, door in ("old", "OLD"), ("a", "ACME"), ("copy", "ACME"), ("g", "GLOBEX"):
            await agent.run("Again", session=session, **MEI)  # as a worker with no scope does
            assert f'"door": "{door}"' in (await agent.requests(session, **MEI))[-1].system


async def test_export_and_erasure_keep_to_the_scope_and_are_whole_without_one(store_url):
    async with await three_meis(store_url) as agent:
        await agent.prune(0)
        header = json.loads(await agent.export_user("mei"))
        assert (header["notes"], header["tenants"]) == (
            {"door": "OLD"},
            [
                {"labels": ACME, "notes": {"door": "ACME"}},
                {"labels": GLOBEX, "notes": {"door": "GLOBEX"}},
            ],
        )
        own = json.loads(await agent.scoped(ACME).export_user("mei"))
        assert (own["notes"], own["tenants"]) == ({}, header["tenants"][:1])
        await agent.scoped(ACME).erase_user("mei")
        assert await doors(agent) == ["OLD", None, "GLOBEX"]
        await agent.erase_user("mei")
        assert await doors(agent) == [None, None, None]


@pytest.mark.parametrize("has_sessions", [True, False])
async def test_erasing_a_user_in_their_only_tenant_leaves_no_log(has_sessions):
    middleware, store = [Notes(), Budget(5, per="user")], MemoryStore()
    acme = Agent(priced(*saving("ACME")), middleware=middleware, store=store).scoped(ACME)
    await acme.run("Hi", **MEI)
    if not has_sessions:
        await acme.prune(0)
    await acme.erase_user("mei")
    assert [key async for key in store.logs() if key.user == "mei"] == []


async def test_pruning_takes_a_tenants_notes_with_its_last_session_and_no_others():
    agent = await three_meis("memory://")
    await agent.delete("g", **MEI)
    await agent.scoped(ACME).prune(0, notes=True)
    assert await doors(agent) == ["OLD", None, "GLOBEX"]
    await agent.scoped(ACME, owner="mei").run("Hi", session="old", **MEI)
    await agent.scoped(ACME).prune(0, notes=True)
    assert await doors(agent) == [None, None, "GLOBEX"]


@pytest.mark.parametrize("verb", ["erase_user", "prune"])
async def test_a_new_session_gives_a_scope_nothing_from_before_scopes(tmp_path, verb):
    workspace = Workspace(tmp_path / "files")
    middleware = [Notes(), Files(workspace), Budget(5, per="user")]
    agent = Agent(priced(*saving("OLD")), middleware=middleware, store="memory://")
    await agent.run("Hi", labels=GLOBEX, **MEI)
    (letter := workspace.folder("mei") / "letter.txt").write_text("Hers")
    await agent.prune(0)
    before = {key async for key in agent.store.logs() if key.user == "mei"}

    acme = agent.scoped(ACME)
    await acme.run("Hi", **MEI)
    assert b"OLD" not in await acme.export_user("mei")
    assert await (acme.prune(0, notes=True) if verb == "prune" else acme.erase_user("mei")) == 1

    assert before <= {key async for key in agent.store.logs()}
    assert (await doors(agent), letter.exists()) == (["OLD", None, None], True)


@pytest.mark.parametrize(
    "names", [{"user": "mei", "session": "\0notes"}, {"user": "\0budget", "session": "s"}]
)
async def test_no_session_takes_a_name_under_which_notes_or_budgets_are_kept(names):
    acme = (await three_meis("memory://")).scoped(ACME)
    with pytest.raises(InvalidInput, match="logs of its own"):
        await acme.run("Hi", **names)
    with pytest.raises(InvalidInput, match="logs of its own"):
        await acme.delete(**names)
    with pytest.raises(InvalidInput, match="logs of its own"):
        await acme.fork("a", to="\0notes", **MEI)


async def test_a_session_that_was_stored_under_such_a_name_still_opens(shop, monkeypatch):
    agent = agent_of(call("refund", cents=5), "Done", tools=shop.tools)
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr("turnlog.log.logs._OWN_NAMES", set())
        await agent.run("Refund", session="\0store", **MEI)
    [wait] = await agent.waiting()
    assert (await agent.run(Approve(wait.id), session="\0store", **MEI)).text == "Done"
    assert b"refunded 5" in await agent.export_user("mei")
    assert await agent.erase_user("mei") == 1


async def test_each_tenants_user_has_a_folder(tmp_path):
    workspace = Workspace(tmp_path / "files")
    script = [call("write_file", path="a.txt", content="SECRET"), "OK"]
    agent = agent_of(*script, call("read_file", path="a.txt"), "OK", middleware=[Files(workspace)])
    await agent.scoped(ACME).run("Write", **MEI)
    await agent.scoped(GLOBEX).run("Read", session="g", **MEI)
    assert b"SECRET" not in await agent.export("g", **MEI)
    assert (workspace.folder("mei", tenant=ACME) / "a.txt").read_text() == "SECRET"
    assert list(workspace.folder("mei").iterdir()) == []


async def test_each_tenants_user_has_a_budget():
    agent = Agent(priced(), middleware=[Budget(0.0005, per="user")], store="memory://")
    reasons = [(await agent.scoped(ACME).run("Hi " * 50, **MEI)).reason for _ in range(40)]
    assert (reasons[0], reasons[-1]) == ("completed", "limit")
    assert (await agent.scoped(GLOBEX).run("Hi " * 50, **MEI)).reason == "completed"


@pytest.mark.parametrize("tenants", [[None], ["acme"], ["acme", "globex"]])
async def test_pruning_notes_gives_no_budget_back(tenants):
    agent = Agent(priced(), middleware=[Budget(0.0005, per="user")], store="memory://")
    desks = [agent.scoped({"tenant": name}) if name else agent for name in tenants]
    for desk in desks:
        reasons = [(await desk.run("Hi " * 50, user="mei")).reason for _ in range(40)]
        assert (reasons[0], reasons[-1]) == ("completed", "limit")
    await agent.prune(0, notes=True)
    assert await agent.sessions() == []
    for desk in desks:
        assert (await desk.run("Hi " * 50, user="mei")).reason == "limit"
        await desk.erase_user("mei")
        assert (await desk.run("Hi " * 50, user="mei")).reason == "completed"


async def test_guards_and_sub_agents_know_the_tenant():
    seen = []

    class Guard(Middleware):
        async def on_input(self, ctx, message):
            seen.append((ctx.tenant, ctx.labels))
            return message

    def look(ctx: Context) -> None:
        """Look around."""
        seen.append((ctx.tenant, ctx.labels))

    clerk = Agent(ScriptedModel(call("look"), "Done"), name="clerk", tools=[look])
    acme = agent_of(call("clerk", task="Go"), "OK", tools=[clerk], middleware=[Guard()]).scoped(
        ACME
    )
    await acme.append("Hi", session="appended")
    await acme.run("Hi")
    assert seen == [(ACME, ACME)] * 3


async def test_no_tool_moves_a_session_that_a_scope_has_written_to():
    def move(ctx: Context) -> None:
        """Move the session."""
        ctx.label(**GLOBEX)

    agent = agent_of("Hi", *[call("move"), "OK"] * 2, tools=[move])
    await agent.run("Private", session="s", labels=ACME)
    for runner in agent.scoped(ACME), agent:
        await runner.run("Move", session="s")
        assert await agent.scoped(GLOBEX).sessions() == []
    with pytest.raises(InvalidInput, match="cannot be changed"):
        await agent.label(GLOBEX, session="s")


async def test_a_budget_refuses_an_unlabeled_session_before_anything_runs():
    paid, store = [], MemoryStore()

    @tool(approval=True)
    def pay() -> None:
        """Pay."""
        paid.append(1)

    old = Agent(priced(call("pay")), name="a", tools=[pay], store=store)
    [wait] = (await old.run("Pay", session="s", **MEI)).pending
    new = Agent(priced(), name="a", tools=[pay], store=store, middleware=[Budget(5, per="tenant")])
    [obstacle] = await check(new)
    assert "no such label" in obstacle.why
    with pytest.raises(InvalidSetup, match="no such label"):
        await new.run(Approve(wait.id), session="s", **MEI)
    assert (paid, await new.pending("s", **MEI)) == ([], [wait])

    result = await new.scoped(ACME, owner="mei").run(Approve(wait.id), session="s", **MEI)
    assert (result.reason, paid) == ("completed", [1])
    assert [info.session for info in await new.scoped(ACME).sessions()] == ["s"]


async def test_a_replayed_first_turn_has_its_tenants_notes():
    agent = await three_meis("memory://")
    model = priced()
    await replay(Agent(model, middleware=[Notes()]), agent, session="g", **MEI)
    assert '"door": "GLOBEX"' in model.requests[0].system
