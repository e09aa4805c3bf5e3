"""A resumable tool is entered again, and no step that has finished runs twice."""

from dataclasses import dataclass
from datetime import date
from itertools import count

import pytest

from tests.kit import Process, S, agent_of, results_of, statuses
from turnlog import (
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    Provide,
    Redact,
    StoreError,
    ToolError,
    tool,
)
from turnlog.stores import MemoryStore
from turnlog.testing import call


@dataclass
class Quote:
    fee: int


def changing(ran):
    def quote() -> Quote:
        ran.append("quote")
        return Quote(50)

    async def book(day):
        ran.append("book")
        return day

    @tool(resumable=True)
    async def change(ctx: Context):
        fee = (await ctx.step("quote", quote)).fee
        day = await ctx.input(f"It costs {fee}. Which day?", date)
        return await ctx.step("book", book, day.isoformat())

    return [change]


async def test_a_question_waits_for_a_valid_answer_in_any_process():
    ran = []
    first = agent_of(call("change"), tools=changing(ran))
    [wait] = (await first.run("Go", **S)).pending
    assert (wait.kind, wait.reason, wait.role) == ("input", "It costs 50. Which day?", "user")
    assert wait.schema == {"type": "string", "format": "date"}
    other = agent_of("OK", tools=changing(ran), store=first.store)
    for wrong in 5, "Monday":
        with pytest.raises(InvalidAnswer, match="does not fit"):
            await other.run(Provide(wait.id, wrong), **S)
    await other.run(Provide(wait.id, date(2027, 3, 1)), **S)
    assert (ran, (await results_of(other))[0].output) == (["quote", "book"], "2027-03-01")


async def test_a_question_that_is_declined_says_which_steps_stand():
    agent = agent_of(call("change"), "OK", tools=changing([]))
    await agent.run(Deny((await agent.run("Go", **S)).pending[0].id), **S)
    [result] = await results_of(agent)
    assert (result.status, result.partial, "stand: quote" in result.reason) == (
        "denied",
        True,
        True,
    )


@pytest.mark.parametrize("how", ["die_before", "die_after"])
async def test_a_crash_at_any_append_repeats_no_step(how):
    outcomes = set()
    for crash_at in count():
        ran, store, appends = [], MemoryStore(), count()
        process = Process(
            store, lambda batch, n=appends, at=crash_at: how if next(n) == at else None
        )
        options = {"tools": changing(ran)}
        options["then"] = lambda request: "OK" if request.messages[-1].results else call("change")
        agent, result = agent_of(store=process, **options), None
        while result is None or result.pending:
            try:
                inputs = [Provide(result.pending[0].id, "2027-03-01")] if result else ["Go"]
                result = await agent.run(*inputs, key="k", **S)
            except StoreError:
                agent = agent_of(store=store, **options)
        assert ran == ["quote", "book"][: len(ran)]
        outcomes |= {(status, len(ran) == 2) for _, status in await statuses(agent)}
        if not process.dead:
            break
    assert ("ok", False) not in outcomes and {status for status, _ in outcomes} == {"ok", "unknown"}


async def test_steps_in_a_loop_and_steps_that_failed_come_back_as_they_were():
    tries = []

    def flaky():
        tries.append(1)
        if len(tries) < 3:
            raise ToolError("Busy")
        return len(tries)

    @tool(resumable=True)
    async def persist(ctx: Context):
        while True:
            try:
                done = await ctx.step("try", flaky)
            except ToolError:
                continue
            return [done, await ctx.input("Sure?", bool), await ctx.input("Sure?", bool)]

    agent = agent_of(call("persist"), "OK", tools=[persist])
    result = await agent.run("Go", **S)
    for answer in True, False:
        result = await agent.run(Provide(result.pending[0].id, answer), **S)
    assert ((await results_of(agent))[0].output, len(tries)) == ([3, True, False], 3)


@pytest.mark.parametrize("resumable", [False, True])
async def test_a_misuse_is_an_error_that_names_its_cause(resumable, caplog):
    async def misuse(ctx: Context):
        await ctx.step("ask", ctx.input, "Sure?")

    agent = agent_of(call("misuse"), "OK", tools=[tool(misuse, resumable=resumable)])
    await agent.run("Go", **S)
    assert await statuses(agent) == [("misuse", "error")]
    assert ("inside a step" if resumable else "resumable=True") in caplog.text


async def test_a_question_and_its_answer_pass_the_guards():
    card = "4111 1111 1111 1111"

    @tool(resumable=True)
    async def ask(ctx: Context):
        return await ctx.input(f"Is it {card}?", list[str])

    agent = agent_of(call("ask"), "OK", tools=[ask], middleware=[Redact()])
    [wait] = (await agent.run("Go", **S)).pending
    for _ in range(2):
        assert (await agent.run(Provide(wait.id, [f"No, {card}"]), **S)).text == "OK"
    assert card.encode() not in await agent.export("s")


async def test_a_call_that_has_begun_its_work_cannot_be_edited():
    async def charge(ctx: Context, cents: int):
        await ctx.step("charge", lambda: cents)
        await ctx.input("Receipt?", bool)

    def deploy(version, *script):
        return agent_of(
            *script,
            tools=[tool(charge, resumable=True, approval=True, version=version)],
            store=store,
        )

    store = MemoryStore()
    [wait] = (await deploy(1, call("charge", cents=900)).run("Go", **S)).pending
    [question] = (await deploy(1).run(Approve(wait.id), **S)).pending
    [again] = (await deploy(2).run(Provide(question.id, True), **S)).pending
    with pytest.raises(InvalidAnswer, match="cannot be edited"):
        await deploy(2).run(Approve(again.id, {"cents": 1}), **S)
