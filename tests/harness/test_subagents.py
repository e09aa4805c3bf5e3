"""Waits, rules, events, usage, budgets, cancels and recovery all pass through sub-agents."""

import asyncio
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.harness.team import following, team
from tests.kit import Process, Shop, agent_of, collect, results_of, standing_text, statuses
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    ModelError,
    PendingCalls,
    Provide,
    Reply,
    StoreError,
    UnknownSession,
    Usage,
    result_text,
)
from turnlog.harness import Files, Permissions, Rule
from turnlog.testing import call

S = {"session": "s"}


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "ledger").touch()
    return tmp_path / "ledger"


@pytest.fixture
def shop():
    return Shop()


def worker(store, ledger, die_in=""):
    command = [sys.executable, "-m", "tests.harness.team", store, ledger, die_in]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])


def family(shop, *lines, children=1, child=None, **options):
    """A parent that delegates once, or several times at once, to a child with these lines."""
    helper = Agent(following(*lines), name="child", tools=shop.tools, **(child or {}))
    calls = [call("child", task=f"Task {n}.") for n in range(children)]
    return Agent(following(calls), tools=[helper], **{"store": "memory://"} | options)


async def descent(agent, session="s"):
    """The ids of the calls that lead down to the deepest sub-agent."""
    ids = []
    while True:
        history = await agent.history(session, child=ids[-1] if ids else None)
        if "task" not in history[1].calls[0].args:
            return ids
        ids.append(history[1].calls[0].id)


async def endings(agent):
    """How the turn of each sub-agent ended, from the top down."""
    logs = [await agent.events("s", child=id) for id in await descent(agent)]
    return [events[-1].result.reason for events in logs]


async def test_another_process_approves_a_call_three_deep(shared_store_url, ledger):
    async with team(shared_store_url, ledger) as agent:
        [wait] = (await agent.run("Refund A1.", **S)).pending
        assert (wait.name, wait.args, wait.session) == ("refund", {"cents": 500}, "s")
        assert (wait.path, wait.reason) == (
            ("manager", "clerk", "teller"),
            "Refunds need a manager",
        )
        assert await agent.pending("s") == [wait]
        assert await statuses(agent) == []
        assert worker(shared_store_url, ledger).stdout == "completed refunded 500\n"
        assert await statuses(agent) == [("manager", "ok")]
        repeat = await agent.run(Approve(wait.id), **S)
        assert (repeat.text, repeat.usage.requests) == ("refunded 500", 9)
    assert ledger.read_text().split() == ["lookup", "refund"]


async def test_after_a_kill_three_deep_the_cut_off_call_is_unknown(shared_store_url, ledger):
    async with team(shared_store_url, ledger) as agent:
        await agent.run("Refund A1.", **S)
        assert worker(shared_store_url, ledger, "refund").returncode == -signal.SIGKILL
        assert "outcome of this call is unknown" in (await agent.run(**S)).text
        teller = (await descent(agent))[-1]
        assert await statuses(agent, child=teller) == [("lookup", "ok"), ("refund", "unknown")]
    assert ledger.read_text().split() == ["lookup", "refund"]


async def test_a_new_message_after_a_kill_ends_every_subagent(sqlite_url, ledger):
    assert worker(sqlite_url, ledger, "lookup").returncode == -signal.SIGKILL
    async with team(sqlite_url, ledger) as agent:
        await agent.run("Never mind.", **S)
        assert await statuses(agent) == [("manager", "unknown")]
        assert await endings(agent) == ["cancelled"] * 3
    assert ledger.read_text().split() == ["lookup"]


@pytest.mark.parametrize("fault", ["die_before", "die_after"])
async def test_a_crash_at_any_append_repeats_no_work_and_loses_no_answer(tmp_path, fault):
    async def finish(agent):
        result = await agent.run("Refund A1.", key="k", **S)
        return await agent.run(Approve(result.pending[0].id), **S) if result.pending else result

    for count in range(999):
        ledger, faults = tmp_path / f"{count}", iter([*[None] * count, fault])
        ledger.touch()
        dying = Process(fault=lambda batch, faults=faults: next(faults))
        try:
            await finish(team(dying, ledger, store_retry_seconds=0))
            break
        except StoreError:
            pass
        agent = team(dying.shared, ledger)
        result = await finish(agent)
        settled = dict(await statuses(agent, child=(await descent(agent))[-1]))
        assert (result.reason, list(settled)) == ("completed", ["lookup", "refund"]), count
        for name, status in settled.items():
            runs = ledger.read_text().count(name)
            assert (status, runs) in [("ok", 1), ("unknown", 0), ("unknown", 1)], count
        assert await endings(agent) == ["completed"] * 3
    assert count > 20


async def test_rules_cover_subagents_at_any_depth(ledger):
    agent = team("memory://", ledger, middleware=[Permissions(deny=["lookup", "refund"])])
    assert "was denied" in (await agent.run("Refund A1.", **S)).text
    assert ledger.read_text() == ""


async def test_an_edit_three_deep_is_validated_and_checked_against_the_rules(ledger):
    rules = Permissions(deny=[Rule("refund", cents=lambda cents: cents > 900)])
    agent = team("memory://", ledger, middleware=[rules])
    for session, cents, outcome in ("a", 100, "refunded 100"), ("b", 1000, "was denied"):
        [wait] = (await agent.run("Refund A1.", session=session)).pending
        with pytest.raises(InvalidAnswer, match="cents"):
            await agent.run(Approve(wait.id, {"cents": "many"}), session=session)
        assert (
            outcome in (await agent.run(Approve(wait.id, {"cents": cents}), session=session)).text
        )
    assert ledger.read_text().count("refund") == 1


async def test_a_childs_own_rules_cannot_loosen_its_parents(shop):
    child = {"middleware": [Permissions(allow=["*"])]}
    agent = family(shop, call("lookup"), child=child, middleware=[Permissions(deny=["lookup"])])
    await agent.run("Go.")
    assert shop.ran == []


async def test_approving_a_delegation_does_not_approve_the_childs_calls(shop):
    agent = family(shop, call("lookup"), middleware=[Permissions(ask=["*"])])
    [first] = (await agent.run("Go.", **S)).pending
    [second] = (await agent.run(Approve(first.id), **S)).pending
    assert (first.name, second.name, shop.ran) == ("child", "lookup", [])
    assert (await agent.run(Approve(second.id), **S)).text == "A1 shipped"


async def test_children_run_at_the_same_time_each_on_its_own_log():
    everyone = asyncio.Barrier(3)

    async def meet() -> str:
        await everyone.wait()
        return "met"

    child = Agent(following(call("meet")), name="child", tools=[meet])
    agent = agent_of([call("child", task=task) for task in "abc"], "Done.", tools=[child])
    await agent.run("Go.", **S)
    logs = [await agent.history("s", child=result.id) for result in await results_of(agent)]
    assert [(log[0].text, log[-1].text) for log in logs] == [(task, "met") for task in "abc"]
    assert [info.session for info in await agent.sessions()] == ["s"]


async def test_the_waits_of_parallel_children_are_answered_one_at_a_time(shop):
    agent = family(shop, [call("refund", cents=5), call("pick_date")], children=2)
    waits = (await agent.run("Go.", **S)).pending
    assert [wait.kind for wait in waits] == ["approval", "external"] * 2
    with pytest.raises(PendingCalls):
        await agent.run("Hello?", **S)
    with pytest.raises(InvalidAnswer):
        await agent.run(Provide(waits[0].id, "made up"), **S)
    answers = [Deny(waits[0].id), Provide(waits[1].id, "May"), Approve(waits[2].id)]
    for count, answer in enumerate(answers, 1):
        assert (await agent.run(answer, **S)).pending == waits[count:]
    result = await agent.run(Provide(waits[3].id, "June"), **S)
    assert result.text == "This call was denied and did not run. + May + refunded 5 + June"
    assert (shop.ran, len(agent.model.requests)) == (["refund 5"], 2)


async def test_a_child_may_wait_more_often_than_a_call_may_start(shop):
    agent = family(shop, *[call("refund", cents=n) for n in range(6)])
    result = await agent.run("Go.", **S)
    while result.pending:
        result = await agent.run(Approve(result.pending[0].id), **S)
    assert shop.ran == [f"refund {n}" for n in range(6)]


@pytest.mark.parametrize("whose", ["child", "parent"])
async def test_a_childs_wait_expires_and_recovery_finishes_the_turn(shop, whose):
    options = {"expires_in": 0.05}
    options = {"child": options} if whose == "child" else options
    agent = family(shop, call("refund", cents=5), **options)
    [wait] = (await agent.run("Go.", **S)).pending
    await asyncio.sleep(wait.expires_at - time.time() + 0.01)
    with pytest.raises(InvalidAnswer, match="expired"):
        await agent.run(Approve(wait.id), **S)
    [result] = await agent.recover()
    assert "This call expired" in result.text and shop.ran == []


@pytest.mark.parametrize("how", ["cancel", "message"])
async def test_cancelling_a_wait_three_deep_ends_every_subagent(ledger, how):
    agent = team("memory://", ledger)
    [wait] = (await agent.run("Refund A1.", **S)).pending
    await (agent.cancel("s") if how == "cancel" else agent.run("No.", if_pending="cancel", **S))
    assert await endings(agent) == ["cancelled"] * 3
    with pytest.raises(InvalidAnswer):
        await agent.run(Approve(wait.id), **S)
    assert ledger.read_text().split() == ["lookup"]


async def test_a_parent_is_not_told_that_a_child_which_did_work_never_ran(ledger):
    agent = team("memory://", ledger)
    await agent.run("Refund A1.", **S)
    await agent.run("No.", if_pending="cancel", **S)
    told = result_text(agent.model.requests[-1].messages[2].results[0])
    assert "did not run" not in told and "stands" in told


async def test_a_cancel_from_elsewhere_reaches_a_running_child(shop, sqlite_url):
    async with (
        family(shop, call("slow"), store=sqlite_url) as agent,
        agent_of(store=sqlite_url) as other,
    ):
        running = asyncio.create_task(agent.run("Go.", **S))
        await shop.gate.reached.wait()
        await other.cancel("s")
        assert (await running).reason == "cancelled"
        assert await statuses(agent) == [("child", "unknown")]
        assert await statuses(agent, child=(await descent(agent))[0]) == [("slow", "unknown")]


async def test_a_time_limit_on_the_delegation_ends_the_child(shop):
    child = Agent(following(call("slow")), name="child", tools=shop.tools)
    agent = agent_of(call("child", task="Go."), "Done.", tools=[child.as_tool(timeout=1)])
    assert (await agent.run("Go.", **S)).text == "Done."
    [result] = await results_of(agent)
    assert result.status == "unknown"
    assert (await agent.events("s", child=result.id))[-1].result.reason == "cancelled"


async def test_events_come_nested_and_a_childs_text_is_not_the_parents(ledger):
    agent = team("memory://", ledger)
    [wait] = (await agent.run("Refund A1.", **S)).pending
    events = await collect(agent.stream(Approve(wait.id), **S))
    nested = next(e for e in events if e.type == "subagent" and e.innermost.type == "tool_result")
    assert (nested.name, nested.event.name, nested.event.event.name) == wait.path
    assert nested.innermost.output == "refunded 500"
    assert standing_text(events) == ["refunded 500"]


async def test_a_childs_tokens_count_against_its_parents_budget(shop):
    costly = Reply((call("lookup"),), Usage(400, 0))
    result = await family(shop, *[costly] * 9, token_budget=1000).run("Go.")
    assert (result.reason, result.stop_reason) == ("limit", "token budget")
    assert shop.ran == ["lookup"] * 3
    assert 1200 < result.usage.total_tokens < 1300


async def test_a_child_that_fails_or_runs_out_of_steps_is_an_error_to_its_parent(shop):
    failing = family(shop, ModelError("sk-made-up is wrong", "auth"))
    assert (await failing.run("Go.")).text == "Error: The sub-agent's model failed (auth)."
    looping = family(shop, *[call("lookup")] * 9, child={"max_steps": 2})
    assert (
        await looping.run("Go.")
    ).text == "Error: The sub-agent ended as max_steps. It had run lookup, and that stands."


async def test_a_childs_structured_output_is_the_result():
    class Verdict(BaseModel):
        ok: bool

    child = agent_of(lambda request: call(request.tools[0].name, ok=True), name="c", output=Verdict)
    agent = agent_of(call("c", task="Judge."), "Done.", tools=[child])
    await agent.run("Go.", **S)
    assert (await results_of(agent))[0].output == {"ok": True}


async def test_nesting_stops_at_a_depth_of_eight():
    deepest = agent = Agent(following("Bottom."), name="deep")
    for _ in range(9):
        agent = Agent(following(call("deep", task="Go.")), name="deep", tools=[agent])
    async with agent:
        assert "nest 8 deep at most" in (await agent.run("Go.")).text
    assert deepest.model.requests == []


async def test_a_child_has_the_sessions_user_deps_state_and_workspace(tmp_path):
    def mark(ctx: Context) -> None:
        ctx.root.state["seen"] = [ctx.user, ctx.deps, ctx.agent]

    files, write = Files(tmp_path / "w"), call("write_file", path="f", content="from the child")
    child = agent_of([call("mark"), write], "Done.", name="c", tools=[mark], middleware=[files])
    model = following(call("c", task="Go."), call("read_file", path="f"))
    agent = Agent(model, tools=[child], middleware=[files], store="memory://")
    assert (await agent.run("Go.", user="ann", deps=7, **S)).text == "from the child"
    assert await agent.state("s", user="ann") == {"seen": ["ann", 7, "c"]}


async def test_a_childs_log_is_copied_and_deleted_with_its_session(ledger):
    agent = team("memory://", ledger)
    [wait] = (await agent.run("Refund A1.", **S)).pending
    ids = await descent(agent)
    await agent.restore(await agent.export("s"), session="copy")
    await agent.delete("s")
    with pytest.raises(UnknownSession):
        await agent.history("s", child=ids[-1])
    assert (await agent.run(Approve(wait.id), session="copy")).text == "refunded 500"
    assert ledger.read_text().split() == ["lookup", "refund"]
