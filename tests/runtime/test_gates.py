"""An approval passes only the gate that its giver was shown, for what they saw."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.kit import Process, S, agent_of, on_entry, statuses
from turnlog import (
    Approve,
    Context,
    Deny,
    Gate,
    InvalidAnswer,
    InvalidInput,
    Middleware,
    Provide,
    StoreError,
    Suspend,
    tool,
)
from turnlog.stores import MemoryStore
from turnlog.testing import call

TWO = [Gate("user", "Refund this?"), Gate("supervisor", when=lambda ctx, a: a["cents"] > 500)]


def refunds(paid, **options):
    def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return tool(refund, **options)


class Asks(Middleware):
    def __init__(self, reason=None, role=None):
        self.reason, self.role, self.saw = reason, role, []

    async def on_acting(self, ctx, call, next):
        self.saw.append(call.approval is not None)
        return await next(call) if call.approval else call.ask(self.reason, role=self.role)


async def approve_all(agent, result, **options):
    """Approve wait after wait, and return them."""
    waits = []
    while result.pending:
        waits += result.pending
        result = await agent.run(Approve(waits[-1].id, **options), **S)
    return waits


@pytest.mark.parametrize(("cents", "roles"), [(5, ["user"]), (900, ["user", "supervisor"])])
async def test_gates_wait_in_order_and_only_the_first_has_the_calls_id(cents, roles):
    paid = []
    agent = agent_of(call("refund", cents=cents), "OK", tools=[refunds(paid, approval=TWO)])
    waits = await approve_all(agent, await agent.run("Go", **S))
    call_id = (await agent.history("s"))[1].calls[0].id
    assert ([wait.role for wait in waits], paid) == (roles, [cents])
    assert [(w.id == call_id, w.call_id) for w in waits] == [(r == "user", call_id) for r in roles]


async def test_a_repeated_answer_to_the_first_gate_does_not_pass_the_second():
    paid = []
    agent = agent_of(call("refund", cents=900), tools=[refunds(paid, approval=TWO)])
    [first] = (await agent.run("Go", **S)).pending
    [second] = (await agent.run(Approve(first.id), **S)).pending
    assert (await agent.run(Approve(first.id), **S)).pending == [second]
    with pytest.raises(InvalidAnswer):
        await agent.run(Approve(first.id, always=True), **S)
    assert paid == []


async def test_each_middleware_has_a_gate_of_its_own_and_sees_only_its_own_approval():
    paid, stack = [], [Asks("Sure?"), Asks("Sure?")]
    tools = [refunds(paid, approval=lambda ctx, args: "It is large.")]
    agent = agent_of(call("refund", cents=900), "OK", tools=tools, middleware=stack)
    waits = await approve_all(agent, await agent.run("Go", **S))
    assert ([wait.reason for wait in waits], paid) == (["Sure?", "Sure?", "It is large."], [900])
    assert [each.saw for each in stack] == [[False, True, True, True], [False, True, True]]


@pytest.mark.parametrize(
    ("role", "operator", "approval", "waits"),
    [
        (None, True, True, 1),
        ("supervisor", True, True, 1),
        ("user", True, True, 2),
        (None, False, True, 2),
        (None, True, "A reason of its own", 2),
    ],
)
async def test_only_an_operators_approval_also_passes_a_plain_approval(
    role, operator, approval, waits
):
    tools, stack = [refunds([], approval=approval)], [Asks(role=role)]
    agent = agent_of(call("refund", cents=9), "OK", tools=tools, middleware=stack)
    assert len(await approve_all(agent, await agent.run("Go", **S), operator=operator)) == waits


async def test_an_edit_voids_the_other_approvals():
    paid = []
    agent = agent_of(call("refund", cents=900), "OK", tools=[refunds(paid, approval=TWO)])
    [first] = (await agent.run("Go", **S)).pending
    [second] = (await agent.run(Approve(first.id), **S)).pending
    waits = await approve_all(agent, await agent.run(Approve(second.id, {"cents": 800}), **S))
    assert ([(wait.role, wait.args) for wait in waits], paid) == ([("user", {"cents": 800})], [800])


async def test_an_edit_cannot_slip_past_the_role_that_the_new_arguments_need():
    class BySize(Middleware):
        async def on_acting(self, ctx, call, next):
            if call.approval:
                return (await next(call)).replace(output="redacted")
            return call.ask(role="supervisor" if call.args["cents"] > 500 else "user")

    for edit, roles in (900, ["supervisor"]), (6, []):
        paid = []
        agent = agent_of(
            call("refund", cents=5), "OK", tools=[refunds(paid)], middleware=[BySize()]
        )
        [first] = (await agent.run("Go", **S)).pending
        waits = await approve_all(agent, await agent.run(Approve(first.id, {"cents": edit}), **S))
        assert ([wait.role for wait in waits], paid) == (roles, [edit])
        assert (await agent.history("s"))[2].results[0].output == "redacted"


async def test_arguments_that_change_behind_a_gate_are_shown_to_it():
    class AddFee(Middleware):
        async def on_acting(self, ctx, call, next):
            return await next(call.replace(args={"cents": call.args["cents"] + 100}))

    paid = []
    stack = [Asks("Sure?"), AddFee()]
    agent = agent_of(call("refund", cents=5), "OK", tools=[refunds(paid)], middleware=stack)
    waits = await approve_all(agent, await agent.run("Go", **S))
    assert ([wait.args["cents"] for wait in waits], paid) == ([5, 105], [105])
    assert "arguments have changed" in waits[1].reason


class Cents(BaseModel):
    amount: int


def dollars():
    class Cents(BaseModel):
        amount: float

    return Cents


@pytest.mark.parametrize("change", ["schema", "nested", "version", "gate removed", "unused"])
async def test_an_approval_is_for_the_tool_as_it_was(change):
    def deploy(new, *script):
        def refund(amount, money, note=""):
            paid.append(amount)

        refund.__annotations__ = {
            "amount": float if new and change in ("schema", "gate removed") else int,
            "money": dollars() if new and change == "nested" else Cents,
            "note": int if new and change == "unused" else str,
        }
        version = 2 if new and change == "version" else 1
        approval = not (new and change == "gate removed")
        return agent_of(
            *script, tools=[tool(refund, approval=approval, version=version)], store=store
        )

    paid, store = [], MemoryStore()
    line = call("refund", amount=500, money={"amount": 1})
    [wait] = (await deploy(False, line).run("Go", **S)).pending
    agent = deploy(True, "OK")
    result = await agent.run(Approve(wait.id), **S)
    if change != "unused":
        assert (paid, "tool has changed" in result.pending[0].reason) == ([], True)
        await agent.run(Approve(result.pending[0].id), **S)
    assert paid == [500]


async def test_a_gate_has_its_own_deadline_and_a_denial_ends_the_call():
    gates = [Gate("user", expires_in=60), Gate("supervisor")]
    agent = agent_of(call("refund", cents=1), "OK", tools=[refunds([], approval=gates)])
    [first] = (await agent.run("Go", **S)).pending
    [second] = (await agent.run(Approve(first.id), **S)).pending
    assert (round(first.expires_at - first.created_at), second.expires_at) == (60, None)
    await agent.run(Deny(second.id), **S)
    assert await statuses(agent) == [("refund", "denied")]


async def test_a_result_may_name_the_call_whose_id_the_tool_passed_on():
    ids = []

    @tool(approval=True)
    def ship(ctx: Context):
        ids.append(ctx.call_id)
        raise Suspend

    agent = agent_of(call("ship"), "OK", tools=[ship])
    [first] = (await agent.run("Go", **S)).pending
    [second] = (await agent.run(Approve(first.id), **S)).pending
    with pytest.raises(InvalidAnswer):
        await agent.run(Deny(first.id), **S)
    assert second.id != ids[0]
    assert (await agent.run(Provide(ids[0], "shipped"), **S)).text == "OK"


async def test_a_sub_agents_gates_wait_in_its_parent():
    paid = []
    clerk = agent_of(
        call("refund", cents=900), "Paid", name="clerk", tools=[refunds(paid, approval=TWO)]
    )
    agent = agent_of(call("clerk", task="x"), "OK", tools=[clerk.as_tool(approval=[Gate("lead")])])
    waits = await approve_all(agent, await agent.run("Go", **S))
    assert ([wait.role for wait in waits], paid) == (["lead", "user", "supervisor"], [900])


@pytest.mark.parametrize("approval", [["user"], 5, [Gate, Gate]])
def test_what_is_no_gate_is_refused(approval):
    with pytest.raises(InvalidInput, match="list of Gates"):
        refunds([], approval=approval)


def test_a_condition_in_the_place_of_a_role_or_a_reason_is_refused():
    for arguments in (lambda ctx, args: True,), ("user", lambda ctx, args: True), ("",):
        with pytest.raises(InvalidInput):
            Gate(*arguments)


# A gate is its owner (a middleware, or the tool), a role, and the amount above which it applies.
gates = st.tuples(st.sampled_from([None, "user", "supervisor"]), st.sampled_from([0, 0, 50]))
deploys = st.tuples(st.lists(gates, max_size=2), st.lists(gates, max_size=3), st.integers(1, 2))
crashes = st.none() | st.tuples(
    st.sampled_from(["answered", "waited", "started"]), st.sampled_from(["die_before", "die_after"])
)
moves = st.one_of(
    st.tuples(st.just("approve"), st.sampled_from([None, None, None, 10, 90]), crashes),
    st.tuples(st.just("approve"), st.none(), crashes),
    st.tuples(st.just("repeat"), st.integers(0, 9), crashes),
    st.tuples(st.just("deploy"), deploys, st.none()),
)


class Over(Middleware):
    def __init__(self, place, role, floor):
        self.place, self.role, self.floor = place, role, floor

    async def on_acting(self, ctx, call, next):
        if call.args["cents"] > self.floor:
            return call.ask(self.place, role=self.role)
        return await next(call)


@settings(max_examples=300)
@given(deploys, st.sampled_from([10, 90]), st.lists(moves, max_size=10))
def test_the_body_never_runs_unless_every_gate_that_applies_has_approved(deploy, cents, moves):
    store, approved, answers, runs = MemoryStore(), set(), [], []
    shown_under = {}  # the version of the tool when each wait began

    def places():
        yield from ((f"middleware {n}", *gate) for n, gate in enumerate(deploy[0]))
        yield from ((f"tool {n}", *gate) for n, gate in enumerate(deploy[1]))

    def refund(cents: int):
        needed = {(p, role, cents, deploy[2]) for p, role, floor in places() if cents > floor}
        runs.append(needed - approved)

    async def run(*inputs, crash=None):
        stack = [Over(*gate) for gate in places() if gate[0].startswith("middleware")]
        approval = [
            Gate(role, place, lambda ctx, args, floor=floor: args["cents"] > floor)
            for place, role, floor in places()
            if place.startswith("tool")
        ]
        agent = agent_of(
            then=lambda request: "OK" if len(request.messages) > 1 else call("refund", cents=cents),
            tools=[tool(refund, approval=approval, version=deploy[2])],
            middleware=stack,
            store=Process(store, on_entry(*crash)) if crash else store,
        )
        with suppress(StoreError):
            await agent.run(*inputs, **S)
        waits = await agent_of(store=store).pending("s")
        for wait in waits:
            shown_under.setdefault(wait.id, deploy[2])
        return waits

    def approval_of(wait, edit=None):
        place = " ".join(wait.reason.split()[-2:])
        approved.add((place, wait.role, edit or wait.args["cents"], shown_under[wait.id]))
        return Approve(wait.id, edit and {"cents": edit})

    async def play():
        nonlocal deploy
        waits = await run("Go")
        for move, value, crash in moves:
            if move == "deploy":
                deploy = value
            elif move == "repeat" and answers:
                with suppress(InvalidAnswer):
                    waits = await run(answers[value % len(answers)], crash=crash)
            elif move == "approve" and waits:
                answers.append(approval_of(waits[0], value))
                waits = await run(answers[-1], crash=crash)
        for _ in range(12):  # and with every approval given, the call does end
            if not (waits := await run()):
                return
            await run(approval_of(waits[0]))
        raise AssertionError("It asks for ever.")

    asyncio.run(play())
    assert runs in ([], [set()])


@pytest.mark.parametrize("where", ["tool", "middleware"])
async def test_a_users_approval_passes_no_gate_that_a_deploy_has_given_to_staff(where):
    def deploy(role, *script):
        approval = where == "tool" and ([Gate(role)] if role else True)
        stack = [Asks(role=role)] if where == "middleware" else []
        return agent_of(
            *script, tools=[refunds(paid, approval=approval)], middleware=stack, store=store
        )

    paid, store = [], MemoryStore()
    [wait] = (await deploy("user", call("refund", cents=5)).run("Go", **S)).pending
    [again] = (await deploy(None).run(Approve(wait.id), **S)).pending
    assert (again.role, paid) == (None, [])
