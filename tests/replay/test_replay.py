"""A stored turn is run again from its true past, with the log in place of tools and people."""

import asyncio

import pytest

from tests.kit import Gate, Process, S, Shop, agent_of
from turnlog import (
    Approve,
    Context,
    Deny,
    InvalidInput,
    Middleware,
    ModelError,
    OutcomeUnknown,
    Price,
    Provide,
    Sessions,
    Settings,
    Tool,
    ToolError,
    UnknownSession,
    result_text,
    tool,
)
from turnlog.harness import Budget, Compaction, Notes, Permissions
from turnlog.testing import call, replay

LOOKUP, REFUND = call("lookup", order="A1"), call("refund", cents=500)


def prompts(agent):
    """What a model was sent, apart from ids, which each run mints anew."""
    return [
        (
            request.system,
            [
                (m.role, m.text, [c.arguments for c in m.calls], [*map(result_text, m.results)])
                for m in request.messages
            ],
        )
        for request in agent.model.requests
    ]


async def differences(source, *script, tools=None, **options):
    """Replay under a new agent, whose tools must not run."""
    shop = Shop()
    new = agent_of(*script, tools=shop.tools if tools is None else tools, **options)
    report = await replay(new, source)
    assert shop.ran == []
    return [turn.group for turn in report.turns]


async def assert_repeats(old, *script, **options):
    """The same script gives the same turns, and the model the very same requests."""
    new = agent_of(*script, **options)
    report = await replay(new, old)
    assert report.passed, report
    assert prompts(new) == prompts(old)
    return report


@pytest.fixture
async def refunded(shop):
    agent = agent_of(LOOKUP, REFUND, "Refunded", "Bye", tools=shop.tools, store=Process())
    waiting = await agent.run("Refund A1", **S)
    await agent.run(Approve(waiting.pending[0].id), **S)
    await agent.run("Thanks", **S)
    return agent


async def test_no_tool_or_observer_runs_and_no_store_is_written(refunded):
    class Observer:
        async def observe(self, events):
            told.extend(events)

    told, shop, own = [], Shop(), Process()
    written = len(refunded.store.appends)
    script = LOOKUP, REFUND, "Refunded", "Bye"
    options = {"tools": shop.tools, "store": own, "observers": [Observer()]}
    report = await assert_repeats(refunded, *script, **options)
    assert [(t.session, t.turn, t.same, t.difference) for t in report.turns] == [
        ("s", 1, True, None),
        ("s", 2, True, None),
    ]
    assert (shop.ran, told, own.appends, len(refunded.store.appends)) == ([], [], [], written)
    assert report.usage[0] == report.usage[1] == report.spent


async def test_each_turn_starts_from_its_true_past(refunded):
    new = agent_of(call("boom"), "Bye", tools=Shop().tools)
    report = await replay(new, refunded)
    assert [turn.same for turn in report.turns] == [False, True]
    assert prompts(new)[-1] == prompts(refunded)[-1]


@pytest.mark.parametrize(
    ("script", "group"),
    [
        ([REFUND, LOOKUP, "Other words"], None),
        ([[REFUND, LOOKUP], "Done"], None),
        ([call("lookup"), call("refund", '{"cents": 500.0}'), "Done"], None),
        ([LOOKUP, call("refund", cents=5)], "`refund` is called with another `cents`"),
        ([LOOKUP, call("refund", '{"cen')], "`refund` is called with broken arguments"),
        ([LOOKUP, "No."], "`refund` is no longer called"),
        ([LOOKUP, LOOKUP], "`lookup` is called more often"),
        ([LOOKUP, call("slow")], "`slow` is called where `refund` was"),
        ([LOOKUP, REFUND, call("slow")], "`slow` is now called"),
        ([ModelError("no", "filtered")], "The turn fails (filtered)"),
    ],
)
async def test_calls_match_in_any_order_and_the_first_that_does_not_ends_the_turn(
    refunded, script, group
):
    assert await differences(refunded, *script, "Bye") == [group, None]


async def test_another_ending_differs(refunded):
    found = await differences(refunded, LOOKUP, REFUND, "Bye", max_steps=2)
    assert found == ["The turn ends as `max_steps`, not `completed`", None]


async def test_new_rules_and_schemas_show_as_differences(refunded):
    def lookup(order: int) -> str: ...

    denying, asking = Permissions(deny=["refund"], allow=["*"]), Permissions(ask=["lookup"])
    found = await differences(refunded, LOOKUP, REFUND, "Bye", middleware=[denying])
    assert found == ["`refund` is now denied", None]
    found = await differences(refunded, LOOKUP, "Bye", middleware=[asking])
    assert found == ["`lookup` now waits for approval", None]
    assert await differences(refunded, LOOKUP, "Bye", tools=[lookup]) == [
        "`lookup` now fails",
        None,
    ]


async def test_a_call_that_was_denied_or_still_waits_must_not_get_through(shop):
    old = agent_of(REFUND, "Sorry", REFUND, tools=shop.tools)
    await old.run(Deny((await old.run("Refund", **S)).pending[0].id, "Too late"), **S)
    await old.run("Please", **S)
    await assert_repeats(old, REFUND, "Sorry", REFUND, tools=shop.tools)
    ungated = [shop.refund.replace(approval=False)]
    assert await differences(old, then=REFUND, tools=ungated) == ["`refund` would now run"] * 2
    assert shop.ran == []


async def test_edits_outside_results_and_failures_are_given_as_they_were(shop):
    def lost():
        raise OutcomeUnknown("no reply")

    def sold_out():
        raise ToolError("Sold out")

    script = [REFUND, call("pick_date"), call("lost"), call("sold_out"), call("nope")], "Done"
    tools = [*shop.tools, lost, sold_out]
    old = agent_of(*script, tools=tools)
    a, b = (await old.run("Go", **S)).pending
    await old.run(Provide(b.id, {"day": 3}), **S)
    await old.run(Approve(a.id, {"cents": 4}), **S)
    await assert_repeats(old, *script, tools=tools)
    assert shop.ran == ["refund 4"]


async def test_a_wait_that_expired_expires_again(shop):
    old = agent_of(REFUND, "It expired", tools=shop.tools, expires_in=0)
    await old.run("Refund", **S)
    await old.recover()
    await assert_repeats(old, REFUND, "It expired", tools=shop.tools, expires_in=3600)


async def test_a_tools_changes_of_state_and_its_stop_are_repeated():
    def verify(ctx: Context, level: int) -> str:
        ctx.state["level"] = level
        if level == 2:
            ctx.stop("handed over")
        return "ok"

    class Count(Middleware):
        def after_acting(self, ctx, results):
            ctx.state["steps"] = ctx.state.get("steps", 0) + 1

    script = call("ping"), call("verify", level=1), "Hi", call("verify", level=2)
    options = {
        "tools": [verify, tool(lambda: "pong", name="ping")],
        "instructions": lambda ctx: str(sorted(ctx.state.items())),
        "middleware": [Count()],
    }
    old = agent_of(*script, **options)
    await old.run("one", **S)
    assert (await old.run("two", **S)).reason == "stopped"
    await assert_repeats(old, *script, **options)


async def test_a_middlewares_stop_is_not_taken_for_a_tools(shop):
    class Stop(Middleware):
        def after_acting(self, ctx, results):
            ctx.stop()

    old = agent_of(LOOKUP, tools=shop.tools, middleware=[Stop()])
    await old.run("Go")
    assert await differences(old, LOOKUP, middleware=[Stop()]) == [None]
    assert await differences(old, LOOKUP, "On") == ["The turn ends as `completed`, not `stopped`"]


async def test_messages_that_came_in_mid_turn_come_at_the_same_place(shop):
    gate = Gate()
    old = agent_of(call("slow"), gate.line("Done"), REFUND, "Refunded", tools=shop.tools)
    turn = asyncio.create_task(old.run("Go", **S))
    for held, text in (shop.gate, "Hurry"), (gate, "And refund it"):
        await held.reached.wait()
        await old.steer(text, **S)
        held.opened.set()
    (wait,) = (await turn).pending
    await old.run("Still there?", if_pending="queue", **S)
    await old.run(Approve(wait.id), **S)
    await assert_repeats(old, call("slow"), "Done", REFUND, "Refunded", tools=Shop().tools)


async def test_a_turn_that_was_cut_short_is_compared_as_far_as_it_went(shop):
    old = agent_of(
        call("slow"), REFUND, LOOKUP, then=ModelError("no", "filtered"), tools=shop.tools
    )
    turn = asyncio.create_task(old.run("one", **S))
    await shop.gate.reached.wait()
    await old.cancel(**S)
    await turn
    await old.run("two", **S)
    for text in "three", "four":
        with pytest.raises(ModelError):
            await old.run(text, if_pending="cancel", **S)
    report = await replay(agent_of(call("slow"), REFUND, LOOKUP, tools=Shop().tools), old)
    assert report.counts == {"same": 3, "different": 0, "varying": 0, "skipped": 1}


async def test_a_sub_agent_does_not_run_and_its_tokens_are_not_compared(shop):
    clerk = agent_of(REFUND, "Refunded", name="clerk", tools=shop.tools)
    script = call("clerk", task="Refund it"), "Done"
    old = agent_of(*script, tools=[clerk])
    await old.run(Approve((await old.run("Go", **S)).pending[0].id), **S)
    report = await assert_repeats(old, *script, tools=[clerk])
    assert (len(clerk.model.requests), shop.ran) == (2, ["refund 500"])
    assert report.usage[0].requests == report.usage[1].requests == 2


async def test_middleware_and_deps_run_and_know_that_it_is_a_replay(refunded):
    class Watch(Middleware):
        async def on_acting(self, ctx, call, next):
            seen.append((ctx.replaying, ctx.deps, len(await ctx.history())))
            return f"<{(await next(call)).output}>"

    seen = []
    options = {"middleware": [Watch()], "deps": lambda user, session: session}
    new = agent_of(LOOKUP, REFUND, then="Bye", tools=Shop().tools, **options)
    assert (await replay(new, refunded)).passed
    assert seen[0] == (True, "s", 2)
    assert new.model.requests[1].messages[-1].results[0].output == "<A1 shipped>"


async def test_a_turns_own_settings_and_tools_hold_but_the_model_is_the_new_one():
    old = agent_of(call("pick"), "Picked")
    extra = {"tools": [Tool.from_schema({}, name="pick")], "settings": Settings(temperature=0.3)}
    waiting = await old.run("Go", **S, **extra)
    await old.run(Provide(waiting.pending[0].id, "red"), **S)
    assert (await replay(new := agent_of(call("pick"), "Picked"), old)).passed
    assert new.model.requests[1].settings.temperature == 0.3


async def test_summaries_rewinds_and_notes_are_part_of_the_past():
    def reply(request):
        is_first = len(request.messages) == 1 and request.messages[0].text == "remember"
        return call("save_note", name="city", text="Oslo") if is_first else "word " * 200

    old = agent_of(then=reply, middleware=[Compaction(1500), Notes()])
    await old.run("remember", session="earlier")
    for n in range(8):
        await old.run(f"message {n}", **S)
    await old.run("edited", rewind=7, **S)
    del old.model.requests[:2]
    new = agent_of(then=reply, middleware=[Compaction(1500), Notes()])
    assert (await replay(new, old, session="s")).counts["same"] == 9
    assert prompts(new) == prompts(old)
    assert "Oslo" in new.model.requests[0].system
    assert "summary" in {request.purpose for request in new.model.requests}


async def test_text_is_compared_only_by_a_judge(shop):
    old = agent_of(call("respond", content="It costs $5"), tools=shop.tools)
    await old.run("Price?")
    new = agent_of(then=call("respond", content="It is free"), tools=shop.tools)
    assert (await replay(new, old)).passed
    judge = agent_of("Same.", "**DIFFERENT**: the price.", "Hard to say").model
    found = [(await replay(new, old, judge=judge)).turns[0].difference for _ in range(3)]
    assert found == [
        None,
        "The reply says something else: the price.",
        "The judge gave no verdict: Hard to say",
    ]
    assert "It is free" in judge.requests[0].messages[0].text


@pytest.mark.parametrize(
    ("ignore", "same"), [("lookup", True), (["lookup.order"], True), (["order"], False)]
)
async def test_arguments_can_be_left_out_of_the_comparison(refunded, ignore, same):
    new = agent_of(call("lookup", order="B2"), REFUND, then="Bye", tools=Shop().tools)
    assert (await replay(new, refunded, ignore=ignore)).turns[0].same == same


async def test_a_call_whose_arguments_were_redacted_matches_by_its_name(refunded):
    await Sessions(refunded.store.shared).redact("s", (await refunded.history("s"))[1].id)
    found = await differences(refunded, call("lookup", order="B2"), REFUND, "Done", "Bye")
    assert found == [None, None]


async def test_repeats_tell_variance_from_a_change(refunded):
    new = agent_of("No", LOOKUP, REFUND, "Done", then=LOOKUP, tools=Shop().tools)
    report = await replay(new, refunded, repeat=3)
    assert [(turn.runs, turn.varies) for turn in report.turns] == [(2, True), (3, False)]
    assert list(report.groups) == ["`lookup` is now called"]


async def test_sessions_are_chosen_and_replayed_at_once():
    old = agent_of(then="Hi")
    await old.run("Hi", session="a", labels={"tenant": "red"})
    await old.run("Hi", session="b", user="mei")
    await old.fork("a", to="copy")
    between = await old.now()
    await old.run("Later", session="a")

    async def chosen(source=old, **which):
        report = await replay(agent_of(then="Hi"), source, **which)
        return sorted((turn.session, turn.turn) for turn in report.turns)

    assert await chosen() == [("a", 1), ("a", 2), ("b", 1)]
    assert await chosen(labels={"tenant": "red"}) == await chosen(limit=1) == [("a", 1), ("a", 2)]
    assert await chosen(old.scoped({"tenant": "red"})) == [("a", 1), ("a", 2)]
    assert await chosen(user="mei") == await chosen(session="b", user="mei") == [("b", 1)]
    assert await chosen(since=between) == [("a", 2)]
    assert await chosen(session="copy") == [("copy", 1)]
    with pytest.raises(UnknownSession):
        await chosen(session="b")

    async def together(request):
        if len(request.messages) == 1:
            await both.wait()
        return "Hi"

    both, steps = asyncio.Barrier(2), []
    await replay(agent_of(then=together), old, progress=lambda *step: steps.append(step))
    assert steps == [(done, 3) for done in range(4)]


async def test_the_spending_limit_stops_it_and_needs_a_price():
    old = agent_of(then="Hi")
    for _ in range(5):
        await old.run("Hi", **S)
    new = agent_of(then="Hi")
    report = await replay(new, old, max_cost=2.5)
    assert (len(report.turns), report.passed) == (1, False) and "no known price" in str(report)
    new.model.price = Price(input=0, output=1_000_000)
    report = await replay(new, old, max_cost=2.5)
    assert (len(report.turns), report.spent.cost, report.passed) == (3, 3, False)


async def test_what_cannot_be_replayed_is_never_a_pass(refunded):
    assert not (await replay(refunded, Sessions("memory://"))).passed
    with pytest.raises(ModelError, match="wrong key"):
        await replay(agent_of(ModelError("wrong key", "auth")), refunded)
    for wrong in {"repeat": 0}, {"max_cost": float("nan")}, {"since": "soon"}:
        with pytest.raises(InvalidInput):
            await replay(refunded, refunded, **wrong)


@pytest.mark.parametrize("scoped", [False, True])
async def test_each_run_has_the_labels_that_it_was_given(scoped):
    seen = {False: [], True: []}

    @tool(approval=True)
    def pay() -> str:
        return "paid"

    def instructions(ctx):
        seen[ctx.replaying].append(dict(ctx.labels))
        return ""

    def new_agent():
        return agent_of(call("pay"), "Paid.", "Bye.", tools=[pay], instructions=instructions)

    old, acme = new_agent(), {"tenant": "acme"}
    caller = old.scoped(acme) if scoped else old
    waiting = await caller.run("Pay", labels=None if scoped else acme, **S)
    await caller.run(Approve(waiting.pending[0].id), labels={"desk": "a"}, **S)
    await caller.run("Thanks", labels={"desk": "b"}, **S)
    assert [turn.same for turn in (await replay(new_agent(), old)).turns] == [True, True]
    assert seen[True] == seen[False] == [acme, acme | {"desk": "a"}, acme | {"desk": "b"}]


@pytest.mark.parametrize("per", ["session", "user", "tenant"])
async def test_a_budget_counts_only_what_the_replayed_turn_spends(per):
    def new_agent(dollars):
        budget, settings = Budget(dollars, per=per), Settings(max_tokens=50)
        agent = agent_of(then="word " * 40, middleware=[budget], settings=settings)
        agent.model.price = Price(input=100, output=100)
        return agent

    old = new_agent(0.02)
    while (await old.run("Hi", labels={"tenant": "acme"}, **S)).reason == "completed":
        pass
    assert {turn.same for turn in (await replay(new_agent(0.02), old)).turns} == {True}
    assert {turn.same for turn in (await replay(new_agent(0.001), old)).turns} == {False}


async def test_a_call_that_was_redacted_by_its_id_matches_what_no_other_call_does():
    def book(flat: str) -> str:
        return "booked"

    def new_agent(*flats):
        return agent_of([call("book", flat=flat) for flat in flats], "Done.", tools=[book])

    old = new_agent("12B", "3A")
    await old.run("Book", **S)
    await old.redact("s", (await old.history("s"))[1].calls[0].id)
    assert (await replay(new_agent("3A", "12B"), old)).turns[0].same
    assert not (await replay(new_agent("12B", "4C"), old)).turns[0].same
