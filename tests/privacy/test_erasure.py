"""A user's data is exported, erased, or deleted when it has been kept for long enough."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing, suppress

import pytest

from tests.kit import Gate, Process, S, agent_of
from turnlog import Batch, Key, Middleware, Sessions, StoreError, UnknownSession, tool
from turnlog.harness import Notes
from turnlog.stores import MemoryStore, SQLiteStore, open_store
from turnlog.testing import call


def noting(store, shop, **options):
    """An agent that notes what it is told, asks for a refund, or is slow."""

    def answer(request):
        last = request.messages[-1]
        if last.role == "tool":
            return "OK"
        special = {"Refund": call("refund", cents=5), "Slow": call("slow")}
        return special.get(last.text, call("save_note", name=last.text, text="Noted"))

    return agent_of(then=answer, store=store, tools=shop.tools, middleware=[Notes()], **options)


async def names(agent):
    return sorted(info.session for info in await agent.sessions())


async def test_an_export_has_all_of_one_user_and_nothing_of_another(store_url, shop):
    async with noting(store_url, shop) as agent:
        await agent.run("Vegan", session="first", user="ada")
        await agent.run("Refund", session="second", user="ada")
        await agent.run("Not hers", session="first", user="bo")
        header, _, rest = (await agent.export_user("ada")).partition(b"\n")
        notes, sessions = {"Vegan": "Noted"}, ["first", "second"]
        assert json.loads(header) == {"user": "ada", "sessions": sessions, "notes": notes}
        assert rest == b"".join([await agent.export(name, user="ada") for name in sessions])
        assert json.loads(await agent.export_user("nobody"))["sessions"] == []


async def test_erasure_leaves_nothing_of_the_user(database, shop):
    async with noting(database.url, shop) as agent, noting(database.url, shop) as other:
        ada = {"user": "SECRET_name_"}
        await other.run("SECRET_ada_", session="idle", labels={"mail": "SECRET_label_"}, **ada)
        await agent.run("Refund", session="waits", **ada)
        await agent.run("SECRET_bo_", session="kept", user="bo")
        running = asyncio.create_task(other.run("Slow", session="runs", **ada))
        await shop.gate.reached.wait()
        await agent.steer("SECRET_steer_", session="runs", **ada)
        counts = []

        assert await agent.erase_user(**ada, progress=counts.append) == 3

        assert ((await running).reason, counts) == ("cancelled", [1, 2, 3])
        assert database.secrets() == {"bo"}
        with pytest.raises(UnknownSession):
            await other.latest_turn("idle", **ada)
        await other.run("Hello", session="idle", **ada)
        assert "SECRET" not in repr(other.model.requests[-1])


async def test_erasure_in_a_scope_leaves_no_word_that_the_tenant_had_the_user(database):
    script = [call("save_note", name="door", text="4417"), "OK"] * 3
    async with agent_of(*script, store=database.url, middleware=[Notes()]) as agent:
        acme, globex = (agent.scoped({"tenant": f"SECRET_{name}_"}) for name in ("acme", "globex"))
        for tenant in acme, globex:
            await tenant.run("Hi", user="mei")
        await acme.erase_user("mei")
        assert database.secrets() == {"globex"}

        await acme.run("I am back", user="mei")
        header = json.loads((await agent.export_user("mei")).splitlines()[0])
        assert [each["notes"] for each in header["tenants"]] == [{"door": "4417"}] * 2


async def test_an_interrupted_erasure_can_be_finished(shop):
    agent = noting("memory://", shop)
    for name in "abc":
        await agent.run("Vegan", session=name, user="ada")
    with pytest.raises(ZeroDivisionError):
        await agent.erase_user("ada", progress=lambda count: 1 / 0)
    assert await agent.erase_user("ada") == 2
    assert [key async for key in agent.store.logs() if key.user == "ada"] == []


async def test_a_scope_reaches_shared_notes_only_if_it_has_all_of_the_users_sessions(shop):
    agent = noting("memory://", shop)
    acme, globex = (agent.scoped({"tenant": name}) for name in ("acme", "globex"))
    await agent.run("Vegan", session="a", user="ada", labels={"tenant": "acme"})
    await agent.run("Tall", session="g", user="ada", labels={"tenant": "globex"})
    for _ in range(2):  # with a session in the scope, and then with none
        assert b"Tall" not in await acme.export_user("ada")
        await acme.erase_user("ada")
        assert await names(agent) == ["g"]
        assert await Notes.read(agent.store, "ada")
    await globex.erase_user("ada")
    assert await Notes.read(agent.store, "ada") == {}


async def test_a_retention_period_can_cover_waiting_sessions_and_notes(database, shop):
    async with noting(database.url, shop) as agent:
        for user in "ada", "bo":
            await agent.run(f"SECRET_{user}_", session="waits", user=user)
            await agent.run("Refund", session="waits", user=user)
        running = asyncio.create_task(agent.run("Slow", session="runs", user="bo"))
        await shop.gate.reached.wait()
        assert await agent.prune(0, notes=True) == 0
        assert await agent.prune(3600, waiting=True, notes=True) == 0
        assert await agent.prune(0, waiting=True, notes=True) == 2
        assert (await names(agent), database.secrets()) == (["runs"], {"bo"})
        shop.gate.opened.set()
        await running
        assert await agent.prune(0) == 1
        assert await Notes.read(agent.store, "bo")


async def test_pruning_outlasts_the_lease_of_a_dead_process_and_names_what_it_leaves(caplog):
    class Dying(MemoryStore):
        async def acquire(self, key, *arguments):
            page = await super().acquire(key, *arguments)
            if page is None and key.session == "dead":
                await self.renew(key, "other", 0)  # it runs out just after the first try
            return page

    agent = agent_of(then="OK", store=Dying(), lease_seconds=0.2)
    for name in "dead", "free", "live":
        await agent.append("Hi", session=name)
    for name in "dead", "live":
        assert await agent.store.lease(Key("default", name), "other", 3600)
    assert (await agent.prune(0), await names(agent)) == (2, ["live"])
    warnings = [each for each in caplog.messages if "pruned" in each]
    assert warnings == ["The session 'live' of 'default' is in use, and is not pruned."]


async def test_pruning_again_purges_the_store_if_that_was_cut_off_and_only_then():
    class Counting(MemoryStore):
        purges = 0

        async def purge(self, *, force=False):
            self.purges += 1

    agent = agent_of("OK", store=Counting())
    await agent.run("Hi")
    with pytest.raises(ZeroDivisionError):
        await agent.prune(0, progress=lambda count: 1 / 0)
    assert agent.store.purges == 0
    for _ in range(2):
        assert (await agent.prune(0), agent.store.purges) == (0, 1)


async def test_an_export_has_a_session_that_is_written_while_they_are_listed():
    class Busy(MemoryStore):
        async def sessions(self, query):
            if query.after and unwritten:
                await agent.append("Again", session=unwritten.pop())
            return await super().sessions(query.replace(limit=2))

    agent, unwritten = agent_of(store=Busy()), ["0"]
    for name in "012":
        await agent.append("Hi", session=name)
    header = json.loads((await agent.export_user("default")).splitlines()[0])
    assert sorted(header["sessions"]) == ["0", "1", "2"]


async def test_a_background_sub_agent_that_begins_after_an_erasure_stores_nothing(file):
    gate = Gate()

    class Guard(Middleware):
        async def on_input(self, ctx, message):
            await gate.hold()
            return message

    clerk = agent_of(then="OK", name="clerk", middleware=[Guard()]).as_tool(background=True)
    task = call("clerk", task="SECRET_task_")
    async with agent_of(task, then="OK", store=file.url, tools=[clerk]) as agent:
        await agent.run("Go", user="ada")
        await gate.reached.wait()
        async with Sessions(file.url) as other:
            await other.erase_user("ada")
        gate.opened.set()
    async with Sessions(file.url) as other:
        assert [key async for key in other.store.logs() if key.part.startswith("call_")] == []


async def test_sqlite_keeps_no_scrap_of_rows_that_once_moved_between_pages(file):
    store, dice = open_store(file.url), random.Random(1)
    words = {n: "".join(chr(97 + int(digit)) for digit in str(n)) for n in range(200)}

    def append(n, version):
        entry = f"SECRET_{words[n]}_".encode() + bytes(dice.randrange(900))
        return store.append(Key("ada", str(n)), Batch("log", version, [entry]))

    for version in range(20):
        await asyncio.gather(*(append(n, version) for n in dice.sample(range(200), 200)))
    await asyncio.gather(*(store.delete(Key("ada", str(n))) for n in range(0, 200, 2)))
    kept = {words[n] for n in range(1, 200, 2)}
    assert file.secrets() > kept  # which is why a deletion is not enough
    await Sessions(store).erase_user("ada")
    assert file.secrets() == kept
    await store.aclose()


async def test_sqlite_says_so_when_a_reader_keeps_erased_text_in_the_wal(file, shop):
    store = SQLiteStore(file.url.removeprefix("sqlite:///"), timeout=1)
    async with noting(store, shop) as agent:
        await agent.run("SECRET_ada_", user="ada")
        with closing(sqlite3.connect(store.path, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM turnlog_entries")
            with pytest.raises(StoreError, match="Another process"):
                await agent.erase_user("ada")
            reader.execute("COMMIT")
            await agent.erase_user("ada")
            assert file.secrets() == set()


async def test_a_background_call_that_ends_after_an_erasure_stores_nothing(file, shop):
    @tool(background=True)
    async def slow() -> str:
        with suppress(asyncio.CancelledError):
            await shop.gate.hold()
        return "SECRET_late_"

    async with agent_of(call("slow"), then="OK", store=file.url, tools=[slow]) as agent:
        await agent.run("Go", user="ada")
        await shop.gate.reached.wait()
        async with Sessions(file.url) as other:
            await other.erase_user("ada")
        shop.gate.opened.set()
    async with Sessions(file.url) as other:
        assert (await other.sessions(), file.secrets()) == ([], set())


async def test_timers_and_background_waits_count_as_waiting(shop):
    @tool(background=True, approval=True)
    def refund() -> str:
        return "Refunded"

    async with agent_of(call("refund"), then="OK", tools=[refund]) as agent:
        await agent.run("Refund", session="asks")
        await agent.run("Hi", session="sleeps")
        await agent.schedule("Follow up", after=3600, session="sleeps")
        assert await agent.prune(0) == 0
        assert await agent.prune(0, waiting=True) == 2


class Tally:
    def __init__(self):
        self.types = []

    async def observe(self, events):
        self.types += [event.type for event in events]


class Late(Process):
    """Until it `may_lease`, others get a free lease first."""

    def __init__(self, shared):
        super().__init__(shared)
        self.may_lease = True

    async def lease(self, key, owner, seconds):
        return await super().lease(key, owner, seconds) if self.may_lease else None


@pytest.mark.parametrize("eraser_is_first", [True, False])
async def test_a_message_that_is_queued_when_its_user_is_erased_is_cancelled(eraser_is_first):
    gate, tally = Gate(), Tally()
    agent = agent_of(gate.line("Hello"), then="Paid", observers=[tally])
    sender, eraser = agent_of(then="Paid", store=Late(agent.store)), Sessions(Late(agent.store))
    running = await agent.start("Hi", **S)
    await gate.reached.wait()
    queued = await sender.start("Pay my bill", if_running="queue", **S)

    second = (sender if eraser_is_first else eraser).store
    second.may_lease = False
    erasing = asyncio.create_task(eraser.erase_user("default"))
    await (erasing if eraser_is_first else queued.result())
    second.may_lease = True

    result = await queued.result()
    assert (result.reason, result.stop_reason) == ("cancelled", "the session is deleted")
    assert ((await running.result()).reason, await erasing) == ("cancelled", 1)
    assert (len(agent.model.requests), sender.model.requests) == (1, [])
    assert await agent.sessions() == []
    await agent.aclose()
    assert "turn_finished" in tally.types and "taken_over" not in tally.types
