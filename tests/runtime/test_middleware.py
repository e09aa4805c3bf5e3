"""The six positions, and what a middleware can and cannot do to the log."""

import asyncio
from contextlib import nullcontext, suppress

import pytest
from pydantic import SecretStr

from tests.kit import (
    Gate,
    Process,
    S,
    agent_of,
    collect,
    results_of,
    standing_text,
    statuses,
    texts,
)
from turnlog import (
    Approve,
    IllegalEntry,
    InvalidInput,
    Middleware,
    ModelError,
    Reply,
    Suspend,
    ToolError,
    TurnlogError,
    UnknownSession,
)
from turnlog.testing import call


def at(position, hook):
    return [type("Test", (Middleware,), {position: staticmethod(hook)})()]


async def stop_before(ctx, value, next):
    ctx.stop("enough")


async def stop_after(ctx, value, next):
    given = await next(value)
    ctx.stop("enough")
    return given


async def test_the_positions_nest_in_order(shop):
    seen = []

    def noting(name):
        async def hook(ctx, value, next):
            seen.append(name)
            return await next(value)

        return hook

    async def prompt(ctx, prompt):
        return prompt + " Be kind."

    async def after(ctx, results):
        seen.append(await statuses(agent))

    names = ["on_agent", "on_reasoning", "on_model_call", "on_acting"]
    middleware = [m for name in names for m in at(name, noting(name))]
    middleware += (
        at("on_acting", noting("inner"))
        + at("on_system_prompt", prompt)
        + at("after_acting", after)
    )
    agent = agent_of(
        ModelError("500"),
        call("respond", content="Hi"),
        tools=shop.tools,
        middleware=middleware,
        instructions=lambda ctx: f"Serve {ctx.deps}.",
        deps=lambda user, session: user,
    )
    await agent.run("Hi", **S)
    assert seen == [*names[:3], "on_model_call", "on_acting", "inner", [("respond", "ok")]]
    assert agent.model.requests[0].system == "Serve default. Be kind."


@pytest.mark.parametrize("position", ["on_reasoning", "on_model_call"])
async def test_a_stop_before_the_model_keeps_the_message(position):
    agent = agent_of(middleware=at(position, stop_before))
    result = await agent.run("Hi", **S)
    assert (result.reason, result.stop_reason, result.text) == ("stopped", "enough", "")
    assert await texts(agent) == ["Hi"]


@pytest.mark.parametrize(
    ("position", "hook", "expected"),
    [
        ("on_reasoning", stop_after, ["skipped", "skipped"]),
        ("on_model_call", stop_after, ["skipped", "skipped"]),
        ("on_acting", stop_before, ["skipped", "skipped"]),
        ("on_acting", stop_after, ["ok", "skipped"]),
        ("on_agent", stop_after, ["ok", "skipped"]),
    ],
)
async def test_a_stop_leaves_every_call_with_a_true_result(shop, position, hook, expected):
    reply = [call("lookup"), call("refund", cents=5)]
    agent = agent_of(reply, tools=shop.tools, middleware=at(position, hook))
    assert (await agent.run("Hi", **S)).reason == "stopped"
    assert [r.status for r in await results_of(agent)] == expected
    assert len(shop.ran) == expected.count("ok")


async def test_a_stop_waits_for_running_calls(shop):
    async def stop_on_lookup(ctx, call, next):
        if call.name == "lookup":
            await shop.gate.reached.wait()
            ctx.stop()
            asyncio.get_running_loop().call_later(0.01, shop.gate.opened.set)
        return await next(call)

    agent = agent_of(
        [call("slow"), call("lookup")], tools=shop.tools, middleware=at("on_acting", stop_on_lookup)
    )
    await agent.run("Hi", **S)
    assert await statuses(agent) == [("slow", "ok"), ("lookup", "skipped")]


async def test_after_acting_can_stop(shop):
    async def after(ctx, results):
        ctx.stop(results[0].output)

    agent = agent_of(call("lookup"), tools=shop.tools, middleware=at("after_acting", after))
    assert (await agent.run("Hi")).stop_reason == "A1 shipped"


async def test_an_input_guard_stores_nothing():
    agent = agent_of(middleware=at("on_agent", stop_before))
    [finished] = await collect(agent.stream("secret", **S))
    assert finished.result.reason == "stopped"
    with pytest.raises(UnknownSession):
        await agent.history("s")
    assert await agent.sessions() == []


async def test_on_agent_can_change_the_inputs_and_write_state_afterwards():
    async def redact(ctx, inputs, next):
        result = await next(["[redacted]"])
        ctx.state["last"] = result.reason
        return result

    agent = agent_of("OK", middleware=at("on_agent", redact))
    await agent.run("secret", **S)
    assert (await texts(agent), await agent.state("s")) == (
        ["[redacted]", "OK"],
        {"last": "completed"},
    )


@pytest.mark.parametrize("position", ["on_reasoning", "on_model_call"])
async def test_a_middleware_that_raises_or_returns_nothing_fails_the_turn(position):
    async def broken(ctx, request, next):
        await next(request)
        if len(request.messages) == 1:
            raise KeyError("secret")

    agent = agent_of(then="Hello", middleware=at(position, broken))
    with pytest.raises(KeyError):
        await agent.run("Hi", **S)
    assert (await agent.events("s"))[-1].result.stop_reason == "KeyError"
    with pytest.raises(TurnlogError, match="in place of"):
        await agent.run("Hi", **S)


async def test_a_changed_reply_replaces_what_was_streamed():
    async def censor(ctx, request, next):
        await next(request)
        return Reply.of("[removed]")

    events = await collect(
        agent_of("a rude word", middleware=at("on_model_call", censor)).stream("Hi")
    )
    assert standing_text(events) == ["[removed]"]
    assert events[-1].result.usage.requests == 1


async def test_a_cached_reply_gets_new_call_ids(shop):
    cache = []

    async def cached(ctx, request, next):
        if not cache:
            cache.append(await next(request))
        return cache[0]

    agent = agent_of(
        call("lookup"), tools=shop.tools, middleware=at("on_model_call", cached), max_steps=3
    )
    result = await agent.run("Hi", **S)
    assert len({r.id for r in await results_of(agent)}) == 3
    assert result.usage.requests == 1


async def test_a_tool_that_was_not_offered_does_not_run(shop):
    async def hide(ctx, request, next):
        return await next(request.replace(tools=[t for t in request.tools if t.name != "lookup"]))

    agent = agent_of(call("lookup"), "OK", tools=shop.tools, middleware=at("on_reasoning", hide))
    await agent.run("Hi", **S)
    assert (await statuses(agent), shop.ran) == ([("lookup", "error")], [])


async def redact(ctx, call, next):
    return (await next(call)).replace(output="***", status="ok")


async def twice(ctx, call, next):
    await next(call)
    return await next(call)


async def raise_after(ctx, call, next):
    await next(call)
    raise ValueError


async def raise_before(ctx, call, next):
    raise ToolError("Not today.")


async def invent(ctx, call, next):
    return "it worked"


async def deny(ctx, call, next):
    return call.deny("policy")


async def deny_after(ctx, call, next):
    await next(call)
    return call.deny()


async def other_args(ctx, call, next):
    return await next(call.replace(args={"order": "B2"}))


async def impatient(ctx, call, next):
    return await asyncio.wait_for(next(call), 0.2)


@pytest.mark.parametrize(
    ("hook", "name", "expected", "runs"),
    [
        (redact, "lookup", ("ok", "***", False), 1),
        (redact, "boom", ("error", "***", False), 0),
        (twice, "lookup", ("ok", "A1 shipped", False), 1),
        (raise_after, "lookup", ("ok", None, True), 1),
        (deny_after, "lookup", ("ok", None, True), 1),
        (raise_before, "lookup", ("error", "Not today.", False), 0),
        (invent, "lookup", ("error", "The tool failed with TurnlogError.", False), 0),
        (deny, "lookup", ("denied", None, False), 0),
        (other_args, "lookup", ("ok", "B2 shipped", False), 1),
        (impatient, "slow", ("unknown", None, False), 1),
    ],
)
async def test_on_acting_cannot_falsify_what_happened(shop, hook, name, expected, runs):
    agent = agent_of(call(name), "OK", tools=shop.tools, middleware=at("on_acting", hook))
    await agent.run("Hi", **S)
    [result] = await results_of(agent)
    assert ((result.status, result.output, result.withheld), len(shop.ran)) == (expected, runs)


async def test_an_output_that_was_withheld_stays_withheld(shop):
    middleware = at("on_acting", redact) + at("on_acting", raise_after)
    agent = agent_of(call("lookup"), "OK", tools=shop.tools, middleware=middleware)
    await agent.run("Hi", **S)
    assert [(r.output, r.withheld) for r in await results_of(agent)] == [(None, True)]


async def test_an_output_is_not_stored_unredacted_when_the_turn_is_cancelled(shop):
    async def slow_redaction(ctx, call, next):
        await next(call)
        await shop.gate.hold()

    agent = agent_of(call("lookup"), tools=shop.tools, middleware=at("on_acting", slow_redaction))
    turn = await agent.start("Hi", **S)
    await shop.gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    assert [(r.status, r.output, r.withheld) for r in await results_of(agent)] == [
        ("ok", None, True)
    ]


@pytest.mark.parametrize(("order", "status"), [("A1", "ok"), ("VIP", "denied")])
async def test_rules_ask_and_see_edited_arguments_again(shop, order, status):
    async def rules(ctx, call, next):
        return call.deny() if call.args["order"] == "VIP" else call.ask("Sure?")

    agent = agent_of(call("lookup"), "OK", tools=shop.tools, middleware=at("on_acting", rules))
    [wait] = (await agent.run("Hi", **S)).pending
    assert (wait.kind, wait.reason) == ("approval", "Sure?")
    await agent.run(Approve(wait.id, {"order": order}), **S)
    assert await statuses(agent) == [("lookup", status)]


async def test_state_lasts_with_nested_changes_and_refuses_what_is_not_json():
    async def count(ctx, prompt):
        ctx.state.setdefault("seen", []).append(len(ctx.messages))
        ctx.state.pop("old", None)
        with pytest.raises(InvalidInput, match="not a JSON value"):
            ctx.state["lock"] = object()
        return prompt

    middleware = at("on_system_prompt", count)
    agent = agent_of("a", middleware=middleware)
    await agent.append(state={"old": 1}, **S)
    await agent.run("1", **S)
    await agent_of("b", middleware=middleware, store=agent.store).run("2", **S)
    assert await agent.state("s") == {"seen": [1, 3]}


async def test_a_compaction_cannot_part_a_call_from_its_result(shop):
    async def compact(ctx, request, next):
        if len(request.messages) == 3:
            with pytest.raises(IllegalEntry):
                ctx.compact("cut", 2)
            ctx.compact("They asked.", 1)
        return await next(request.replace(messages=ctx.messages))

    agent = agent_of(call("lookup"), "OK", tools=shop.tools, middleware=at("on_reasoning", compact))
    await agent.run("Hi", **S)
    assert agent.model.requests[1].messages[0].text.endswith("They asked.")
    assert await texts(agent) == ["Hi", "OK"]


class SlowAppends(Process):
    async def append(self, key, batch):
        await self.gate.hold()
        return await super().append(key, batch)


@pytest.mark.parametrize("caught", [False, True])
async def test_a_time_out_around_the_turn_never_cuts_a_write(shop, caught):
    store = SlowAppends()
    store.gate = Gate()

    async def deadline(ctx, inputs, next):
        async def expire():
            await store.gate.reached.wait()
            limit.reschedule(0)
            asyncio.get_running_loop().call_later(0.01, store.gate.opened.set)

        with suppress(*[TimeoutError] * caught):
            async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
                group.create_task(expire())
                await next(inputs)

    agent = agent_of(
        call("slow"), tools=shop.tools, store=store, middleware=at("on_agent", deadline)
    )
    with nullcontext() if caught else pytest.raises(TimeoutError):
        await agent.run("Hi", **S)
    other = agent_of("OK", store=store)
    assert (await other.latest_turn("s")).result.reason == ("cancelled" if caught else "failed")
    await other.run("Again", **S)
    assert await texts(other) == ["Hi", "Again", "OK"]


async def test_a_cancel_reaches_on_agent_after_next():
    gate = Gate()

    async def lingering(ctx, inputs, next):
        await next(inputs)
        await gate.hold()

    agent = agent_of("Hello", middleware=at("on_agent", lingering))
    turn = await agent.start("Hi", **S)
    await gate.reached.wait()
    await agent.cancel("s")
    assert (await turn.result()).reason == "cancelled"


async def test_on_agent_that_raises_or_drops_the_result_gives_no_text():
    async def guard(ctx, inputs, next):
        await next(inputs)
        if inputs == ("raise",):
            raise PermissionError
        ctx.stop("unsafe")

    agent = agent_of(then="secret", middleware=at("on_agent", guard))
    assert (await agent.run("stop", **S)).text == ""
    with pytest.raises(PermissionError):
        await agent.run("raise", **S)
    assert (await agent.latest_turn("s")).result.reason == "failed"


async def forgets_the_prompt(ctx, prompt): ...


async def suspends(ctx, value, next):
    raise Suspend


async def bad_reply(ctx, request, next):
    return (await next(request)).replace(finish="tool_calls")


@pytest.mark.parametrize(
    ("position", "hook"),
    [
        ("on_system_prompt", forgets_the_prompt),
        ("on_reasoning", suspends),
        ("on_model_call", bad_reply),
    ],
)
async def test_a_middleware_mistake_fails_the_turn_and_spares_the_log(position, hook):
    agent = agent_of("Hello", middleware=at(position, hook))
    with pytest.raises(TurnlogError):
        await agent.run("Hi", **S)
    assert (await agent.events("s"))[-1].result.reason == "failed"


async def test_changing_one_argument_leaves_the_others_alone():
    def login(user: str, password: SecretStr, token: SecretStr, data: bytes, to: list[str]):
        return [user, password.get_secret_value(), token.get_secret_value(), data.decode(), to]

    async def change(ctx, call, next):
        call.args["to"].append("b")
        return await next(call.replace(args=call.args | {"user": "mei", "token": SecretStr("t")}))

    line = call("login", user="x", password="p", token="", data="hello", to=["a"])
    agent = agent_of(line, "OK", tools=[login], middleware=at("on_acting", change))
    await agent.run("Hi", **S)
    assert (await results_of(agent))[0].output == ["mei", "p", "t", "hello", ["a", "b"]]


@pytest.mark.parametrize(("edit", "ran"), [(None, ["refund 600"]), ({"cents": 600}, [])])
async def test_what_runs_is_what_the_approver_saw(shop, edit, ran):
    async def add_fee(ctx, call, next):
        return await next(call.replace(args={"cents": call.args["cents"] + 100}))

    agent = agent_of(
        call("refund", cents=500), "OK", tools=shop.tools, middleware=at("on_acting", add_fee)
    )
    [wait] = (await agent.run("Hi", **S)).pending
    assert wait.args == {"cents": 600}
    await agent.run(Approve(wait.id, edit), **S)
    assert shop.ran == ran


async def test_on_agent_may_clean_up_after_a_cancel_but_not_run_the_turn_again(shop):
    seen = []

    async def audit(ctx, inputs, next):
        result = await next(inputs)
        await asyncio.sleep(0.25)  # longer than it takes the engine to notice the cancel
        with pytest.raises(TurnlogError, match="is over"):
            await next(inputs)
        seen.append(result.reason)

    agent = agent_of(call("slow"), tools=shop.tools, middleware=at("on_agent", audit))
    turn = await agent.start("Hi", **S)
    await shop.gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    assert seen == ["cancelled"]


async def test_an_on_agent_that_forgets_to_return_keeps_the_text():
    class Forgetful(Middleware):
        async def on_agent(self, ctx, inputs, next):
            await next(inputs)

    assert (await agent_of("Hi", middleware=[Forgetful()]).run("Hello")).text == "Hi"
