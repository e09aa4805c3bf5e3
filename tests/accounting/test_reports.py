import asyncio
import csv
import io
import json
import random
from collections import Counter
from datetime import date

import pytest
from click.testing import CliRunner
from pytest import approx

from tests.accounting.models import (
    GPT_4O,
    Moderation,
    Summaries,
    agent_with,
    ask,
    dime,
    model,
    reply,
)
from tests.kit import Gate, Process, S
from tests.server.live import served
from turnlog import (
    Agent,
    Approve,
    InvalidInput,
    Message,
    Middleware,
    ModelError,
    Result,
    Sessions,
    UnknownSession,
    Usage,
    tool,
)
from turnlog.cli import main
from turnlog.server import Caller, create_app
from turnlog.session import entries as e
from turnlog.testing import call

DAY = 86_400
NEW_YEAR = 1_798_761_600  # 2027-01-01, in UTC


def turn(at, seconds=1.0, reason="completed", model="openai:gpt-4o"):
    """A session's entries, with no charges, as turnlog 0.1 wrote them."""
    answer = Message.assistant("Hello", id=f"m{at}").replace(model=model)
    return [
        e.Began(1, "agent", at=at),
        e.Replied(answer, Usage(900, 100, requests=1), at=at + seconds),
        e.Ended(Result(reason, 1), at=at + seconds),
    ]


def column(report, name):
    return {tuple(row.group.values()): getattr(row, name) for row in report.rows}


async def test_a_turn_with_a_summary_and_a_suspension_counts_once(store_url, shop):
    script = [reply("A summary"), reply(call("refund", cents=5)), reply("A summary")]
    async with agent_with(model(*script), Summaries(), tools=shop.tools, store=store_url) as agent:
        [wait] = (await agent.run("Refund", **S)).pending
        assert (await agent.report()).total.outcomes == {"suspended": 1}
        await agent.run(Approve(wait.id), **S)
        for usage in await agent.usage("s"), await agent.usage(user="default"), await agent.usage():
            assert (usage.total_tokens, usage.cost) == (4000, approx(4 * GPT_4O))
            assert usage.by("purpose")["summary"].total_tokens == 2000
        total = (await agent.report()).total
        assert (total.turns, total.outcomes, total.tool_calls) == (1, {"completed": 1}, 1)


async def test_a_store_with_six_methods_has_reports():
    agent = agent_with(dime(), store=Process())
    for count in 1, 2:
        await agent.run("Hi", labels={"tenant": "acme"})
        assert column(await agent.report("label:tenant"), "requests") == {("acme",): count}


async def test_rewound_turns_count_and_a_fork_adds_only_its_own(shop):
    script = dime(reply("One"), reply("Two"), reply(call("refund", cents=5)))
    agent = agent_with(script, tools=shop.tools)
    await agent.run("1", **S)
    await agent.run("2", **S)
    await agent.rate("s", "up")
    await agent.rewind("s", turn=2)
    await agent.run("3", **S)
    before = await agent.report()
    await agent.fork("s", to="copy")
    assert await agent.report() == before
    await agent.run("4", session="copy")
    assert [(await agent.usage(name)).requests for name in ("s", "copy", None)] == [3, 1, 4]
    assert (await agent.report()).total.outcomes == {"completed": 3, "suspended": 1}


async def test_copies_with_no_mark_count_once_for_as_long_as_one_is_left(store_url):
    async with Sessions(store_url) as sessions:
        await sessions.create(turn(NEW_YEAR), session="a", user="mei")
        for name in "bc":
            await sessions.restore(await sessions.export("a", user="mei"), session=name)
        for name in "abc":
            assert (await sessions.usage()).cost == approx(GPT_4O)
            assert (await sessions.usage(user="mei")).requests == 1
            await sessions.delete(name, user="mei")
        assert (await sessions.usage(), (await sessions.report()).rows) == (Usage(), [])


async def test_old_tokens_with_no_model_are_counted_and_have_no_cost():
    sessions, (began, *rest) = Sessions("memory://"), turn(NEW_YEAR)
    spent = e.Spent(Usage(50, 5, requests=1), at=NEW_YEAR)
    await sessions.create([began, spent, *rest], session="s", user="default")
    for usage in await sessions.usage("s"), await sessions.usage():
        assert (usage.total_tokens, usage.cost) == (1055, None)
        assert usage.by("model")["openai:gpt-4o"].cost == approx(GPT_4O)
    total = (await sessions.report()).total
    assert (total.cost, total.known_cost, total.unpriced_requests) == (None, approx(GPT_4O), 1)


async def test_what_guards_spend_outside_turns_counts():
    agent = agent_with(model(), Moderation(dime()))
    blocked = await agent.run("rude", labels={"tenant": "acme"}, **S)
    assert (blocked.reason, blocked.usage.cost) == ("stopped", approx(0.1))
    assert await agent.history("s") == []
    await agent.run("Hi", key="once", **S)
    await agent.run("Hi", key="once", **S)
    await agent.steer("Quickly", **S)
    with pytest.raises(InvalidInput):
        await agent.append("rude", **S)
    usage = await agent.usage(labels={"tenant": "acme"})
    assert {name: part.requests for name, part in usage.by("purpose").items()} == {
        "moderation": 5,
        "step": 1,
    }


async def test_tools_and_ratings_are_counted_by_model_and_in_subagents(shop):
    clerk = agent_with(dime(reply(call("boom"))), name="clerk", tools=shop.tools)
    calls = reply(call("lookup"), call("boom"), call("clerk", task="Try"))
    agent = agent_with(model(calls), tools=[clerk, *shop.tools])
    await agent.run("Hi", **S)
    await agent.rate("s", "up")
    assert (await agent.report()).total.ratings_up == 1
    await agent.rate("s", "down")
    tools, models = await agent.report("tool"), await agent.report("model")
    assert column(tools, "tool_calls") == {("boom",): 2, ("clerk",): 1, ("lookup",): 1}
    assert column(tools, "tool_failures") == {("boom",): 2, ("clerk",): 0, ("lookup",): 0}
    gpt, own = models.rows[:2]
    assert (gpt.turns, gpt.requests, gpt.ratings_up, gpt.ratings_down) == (1, 2, 0, 1)
    assert (own.group, own.cost) == ({"model": "own:dime"}, approx(0.2))
    assert column(models, "tool_calls") == {(gpt.group["model"],): 3, ("own:dime",): 1}


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_subagent_in_the_background_counts_however_it_ends(is_cancelled):
    gate = Gate()
    clerk = agent_with(dime(reply(call("none")), gate.line(reply("Found"))), name="clerk")
    tools = [clerk.as_tool(background=True)]
    async with agent_with(model(reply(call("clerk", task="Look"))), tools=tools) as agent:
        await agent.run("Hi", **S)
        await gate.reached.wait()
        await agent.cancel("s", background=True) if is_cancelled else gate.opened.set()
    assert (await agent.usage()).by("purpose")["subagent"].requests == (1 if is_cancelled else 2)
    assert column(await agent.report("tool"), "tool_calls") == {("clerk",): 1, ("none",): 1}


async def test_latency_leaves_out_the_time_between_runs():
    sessions = Sessions("memory://")
    for n in range(1, 101):
        again = e.Resumed(1, "retry", "agent", at=NEW_YEAR + 5000)
        end = e.Ended(Result("completed", 1), at=NEW_YEAR + 5000 + n / 2)
        entries = [*turn(NEW_YEAR + n, n / 2, "failed"), again, end]
        await sessions.create(entries, session=str(n), user="mei")
    total = (await sessions.report()).total
    assert (total.outcomes, total.latency_mean) == ({"completed": 100}, approx(50.5))
    assert (total.latency_p50, total.latency_p95) == approx((50, 95), rel=0.2)


async def test_every_way_to_ask_agrees_with_counting_by_hand(store_url):
    rng, known = random.Random(7), {}
    async with Sessions(store_url) as sessions:
        for step in range(80):
            name, user = str(rng.randrange(30)), rng.choice(["mei", "ana"])
            if (user, name) not in known:
                at = NEW_YEAR + rng.uniform(0, 4 * DAY)
                await sessions.create(turn(at, 0), session=name, user=user)
                known[user, name] = (at, {})
            if rng.random() < 0.15:
                await sessions.delete(name, user=user)
                del known[user, name]
            elif rng.random() < 0.8:
                label = {rng.choice(["tenant", "plan"]): rng.choice(["a", "b", ""])}
                await sessions.label(label, session=name, user=user)
                known[user, name][1].update(label)
            since, until = (
                rng.choice([None, NEW_YEAR + rng.choice(days) * DAY])
                for days in ([0.5, 1, 1.25], [1.75, 3, 3.5])
            )
            wanted = rng.choice([{}, {}, {"tenant": "a"}, {"tenant": "b", "plan": "a"}])
            by, who = rng.choice(["tenant", "plan"]), rng.choice([None, None, "mei"])
            expected = Counter(
                (f"2027-01-0{1 + int(at - NEW_YEAR) // DAY}", labels.get(by))
                for (owner, _), (at, labels) in known.items()
                if who in (None, owner) and wanted.items() <= labels.items()
                if (since or 0) <= at < (until or 2e9)
            )
            chosen = {"user": who, "labels": wanted, "since": since, "until": until}
            report = await sessions.report(["day", f"label:{by}"], **chosen)
            assert column(report, "turns") == column(report, "requests") == expected, step
            assert (await sessions.usage(**chosen)).requests == expected.total()
        before = await sessions.report("day,label:plan")
        await sessions.reindex()
        assert await sessions.report("day,label:plan") == before


async def test_a_sessions_usage_takes_the_same_filters():
    sessions = Sessions("memory://")
    await sessions.create(turn(NEW_YEAR), session="s", user="default")
    assert (await sessions.usage("s", since=date(2027, 1, 1))).requests == 1
    assert await sessions.usage("s", since="2027-01-02") == Usage()
    assert await sessions.usage("s", labels={"tenant": "acme"}) == Usage()
    with pytest.raises(UnknownSession):
        await sessions.usage("s", user="other")
    with pytest.raises(InvalidInput, match="label:NAME, not by 'tenant'"):
        await sessions.report("tenant")
    with pytest.raises(InvalidInput, match=r"`since` \(2027-02-01\) is later than `until`"):
        await sessions.report("day", since="2027-02-01", until="2027-01-01")


async def test_any_text_is_a_label_or_a_tools_name(store_url):
    value = "\0'\";--" + "".join(random.Random(1).choices("一二三😀🙂🎉", k=200))
    async with agent_with(model(reply(call("no\0such" * 900))), store=store_url) as agent:
        await agent.run("Hi", labels={value: value})
        assert column(await agent.report([f"label:{value}"]), "tool_failures") == {(value,): 1}
        assert (await agent.usage(since=-1e300, until=1e300)).requests == 2


async def test_an_erased_users_labels_leave_the_tables(tmp_path):
    async with agent_with(dime(), store=f"sqlite:///{tmp_path}/a.db") as agent:
        for user in "mei", "ana":
            await agent.run("Hi", user=user, labels={"email": f"{user}@example.com"})
        await agent.report()
        await agent.erase_user("mei")
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("a.db*"))
        assert b"ana@example" in stored and b"mei@example" not in stored
        assert (await agent.usage()).requests == 1


async def test_a_scope_holds_and_users_see_no_spending():
    agent = agent_with(dime())
    for tenant in "acme", "other", "other":
        await agent.run("Hi", user=tenant, labels={"tenant": tenant, "plan": tenant}, **S)
    callers = {
        "boss": Caller("boss", operator=True),
        "lead": Caller("lead", operator=True, scope={"tenant": "acme"}),
        "acme": Caller("acme"),
    }
    app = create_app(agent, authenticate=lambda request: callers[request.headers["x-user"]])
    async with served(app) as client:
        boss, lead, user = map(client.of, callers)
        assert (await boss.get("/api/usage"))["cost"] == approx(0.3)
        assert (await boss.get("/api/sessions/s/usage?user=other"))["requests"] == 2
        for query, requests in ("", 1), ("?user=other", 0), ("?label=tenant:other", 0):
            assert (await lead.get(f"/api/usage{query}"))["requests"] == requests
            assert (await lead.get(f"/api/report{query}"))["total"]["requests"] == requests
        for by in "tenant", "plan":
            rows = (await lead.get(f"/api/report?by=label:{by}"))["rows"]
            assert [row["group"] for row in rows] == [{f"label:{by}": "acme"}]
        for by in "by=day,model&by=purpose", "by=day&by=model&by=purpose":
            assert (await boss.get(f"/api/report?{by}"))["by"] == ["day", "model", "purpose"]
        await lead.get("/api/sessions/s/usage?user=other", 404)
        await boss.get("/api/report?since=yesterday", 400)
        for path in "usage", "sessions/s/usage", "report", "report.csv":
            await user.get(f"/api/{path}", 403)


def test_the_command_keeps_text_as_text_in_every_form():
    names = ["=cmd|' /C calc'!A0", " @SUM(A1)", "+1", "-1", "a;=1,\n\x1b[2J[red]"]
    agent = agent_with(dime(), store=None)
    for name in names:
        agent.run_sync("Hi", labels={"tenant": name})
    agent.sync.aclose()

    def report(*options):
        done = CliRunner().invoke(main, ["report", "--by", "label:tenant", *options])
        assert done.exit_code == 0 and "\x1b" not in done.output, done.output
        return done.stdout

    rows = list(csv.DictReader(io.StringIO(report("--csv"))))
    assert [row["label:tenant"] for row in rows[:4]] == ["'" + name for name in sorted(names[:4])]
    assert {(row["completed"], row["cost"]) for row in rows} == {("1", "0.1")}
    groups = [row["group"]["label:tenant"] for row in json.loads(report("--json"))["rows"]]
    assert groups == sorted(names)
    *lines, total = report().splitlines()
    assert len(lines) == 1 + len(names) and "[red]" in lines[-1]
    assert total.startswith("total") and "$0.5000" in total and "5 completed" in total


def test_the_commands_add_up_a_session_and_say_what_was_cut_off():
    async def never(request):
        await asyncio.Event().wait()

    class GivesUp(Middleware):
        async def on_input(self, ctx, message):
            asking = asyncio.create_task(ask(ctx, slow, "moderation"))
            while not slow.requests:
                await asyncio.sleep(0.01)
            asking.cancel()
            await asyncio.wait([asking])
            return message

    slow = dime(never)
    for user, guards in ("mei", [GivesUp()]), ("ana", []):
        agent = agent_with(dime(), *guards, store=None)
        agent.run_sync("Hi", user=user, **S)
        agent.sync.aclose()

    def spent(*arguments):
        figures = json.loads(CliRunner().invoke(main, ["usage", *arguments]).stdout)
        return figures["requests"], figures["cost"], figures["cut_off_requests"]

    assert (spent("s", "--user", "mei"), spent()) == ((1, 0.1, 1), (2, 0.2, 1))
    assert spent("--label", "tenant:acme") == spent("--until", "1d") == (0, 0, 0)
    table = CliRunner().invoke(main, ["report"])
    assert "$0.2000 + ?" in table.stdout and "cut off" in table.stderr


async def test_a_turn_that_is_stopped_in_its_first_request_counts_under_that_model():
    asked = asyncio.Event()

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    agent = agent_with(dime(never))
    running = await agent.start("Hi", **S)
    await asked.wait()
    await agent.cancel("s")
    await running.result()
    rows = (await agent.report("model")).rows
    assert [(row.group, row.turns) for row in rows] == [({"model": "own:dime"}, 1)]


@pytest.mark.parametrize(("first", "last"), [("s", "copy"), ("copy", "s")])
async def test_the_latest_rating_counts_in_whichever_copy_it_was_given(store_url, first, last):
    async with agent_with(model(), store=store_url) as agent:
        await agent.run("Hi", **S)
        await agent.fork("s", to="copy")
        for session, rating, counts in (first, "up", (1, 0)), (last, "down", (0, 1)):
            await agent.rate(session, rating)
            for user in None, "default":
                total = (await agent.report(user=user)).total
                assert (total.ratings_up, total.ratings_down) == counts


async def test_a_turn_whose_request_is_refused_counts_under_the_model_that_it_asked():
    agent = agent_with(model(ModelError("No.", "bad_request", retryable=False)))
    with pytest.raises(ModelError):
        await agent.run("Hi", **S)
    [row] = (await agent.report(by=["model"])).rows
    assert (row.group, row.outcomes) == ({"model": "openai:gpt-4o"}, {"failed": 1})


async def test_a_background_call_counts_under_the_model_that_made_it(shop):
    tools = [tool(shop.slow, background=True)]
    async with agent_with(model(call("slow")), tools=tools) as agent:
        await agent.run("Go", **S)
        await agent.run("Well?", model=dime(), **S)
        await agent.report()  # so that the call is open from one reading to the next
        shop.gate.opened.set()
    calls = {row.group["model"]: row.tool_calls for row in (await agent.report(by=["model"])).rows}
    assert calls == {"openai:gpt-4o": 1, "own:dime": 0}


async def test_a_calls_latency_leaves_out_its_wait_for_a_person(shop):
    clerk = Agent(model(call("refund", cents=5)), name="clerk", tools=shop.tools)
    agent = agent_with(model(call("clerk", task="Refund")), tools=[clerk.as_tool()])
    [wait] = (await agent.run("Go", **S)).pending
    await agent.run(Approve(wait.id), **S)
    head, *lines = map(json.loads, (await agent.export("s")).splitlines())
    answered = next(line["at"] for line in lines if line["type"] == "answered")
    for line in lines:  # as if the approval had taken a day
        if line.get("at", 0) >= answered:
            line["at"] += DAY
    later = Sessions("memory://")
    await later.restore("\n".join(map(json.dumps, [head, *lines])).encode())
    latency = {
        row.group["tool"]: row.latency_mean for row in (await later.report(by=["tool"])).rows
    }
    assert 0 < latency["clerk"] < DAY / 2
