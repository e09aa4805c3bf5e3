"""A turn keeps its set-up, and is continued only by its own agent."""

import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, statuses
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    InvalidInput,
    Middleware,
    Provide,
    Request,
    Settings,
    StoreError,
    Tool,
    tool,
)
from turnlog.harness import Permissions
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call


def paying(paid, **options):
    def pay(ctx: Context):
        paid.append(ctx.deps)

    return tool(pay, approval=True, **options)


@pytest.mark.parametrize("given", ["model", "deps", "tools"])
async def test_an_answer_without_what_was_not_stored_is_refused(shop, given):
    paid, private = [], ScriptedModel(call("pay"), "OK")
    own = {given: {"model": private, "deps": "sandbox", "tools": [shop.lookup]}[given]}
    agent = agent_of(call("pay"), "OK", tools=[paying(paid)], deps=lambda user, session: "live")
    [wait] = (await agent.run("Go", **own, **S)).pending
    with pytest.raises(InvalidAnswer, match="lookup" if given == "tools" else given):
        await agent.run(Approve(wait.id), **S)
    assert (await agent.pending("s"), paid) == ([wait], [])
    assert (await agent.run(Approve(wait.id), **own, **S)).text == "OK"
    assert paid == ["sandbox" if given == "deps" else "live"]


@pytest.mark.parametrize("how", ["denied", "expired"])
async def test_without_the_set_up_a_wait_is_settled_and_the_turn_can_be_tried_again(how):
    private = ScriptedModel(call("pay"), "Sorry")
    agent = agent_of(tools=[paying([], expires_in=0 if how == "expired" else None)])
    [wait] = (await agent.run("Go", model=private, **S)).pending
    [result] = await agent.recover() if how == "expired" else [await agent.run(Deny(wait.id), **S)]
    assert (result.reason, await statuses(agent)) == ("failed", [("pay", how)])
    assert "model=" in result.stop_reason
    with pytest.raises(InvalidAnswer):
        await agent.run(**S)
    assert (await agent.run(model=private, **S)).text == "Sorry"
    assert agent.model.requests == []


async def test_a_sweep_without_the_deps_runs_no_tool_that_was_approved_before_a_crash():
    paid, store = [], MemoryStore()
    agent = agent_of(call("pay"), tools=[paying(paid)], store=store)
    [wait] = (await agent.run("Go", deps="sandbox", **S)).pending
    dying = agent_of(tools=[paying(paid)], store=Process(store, on_entry("woken", "die_after")))
    with pytest.raises(StoreError):
        await dying.run(Approve(wait.id), deps="sandbox", **S)
    assert [result.reason for result in await agent.recover()] == ["failed"]
    assert (paid, await statuses(agent)) == ([], [("pay", "skipped")])


async def test_a_name_settings_and_tools_with_no_body_are_stored(monkeypatch):
    private = ScriptedModel(call("pick"), call("pick"), "OK", "Hello")
    monkeypatch.setattr("turnlog.runtime.models.resolve", lambda m: private if m == "a:b" else m)
    pick = Tool.from_schema({"type": "object"}, name="pick", description="Pick one")
    first = agent_of()
    own = {"model": "a:b", "settings": Settings(temperature=0.1), "tools": [pick]}
    result = await first.run("Go", **own, **S)
    other = agent_of("Mine", store=first.store)
    while result.pending:
        result = await other.run(Provide(result.pending[0].id, 1), **S)
    last = private.requests[-1]
    assert (result.text, last.settings.temperature, last.tools[0].description) == (
        "OK", 0.1, "Pick one",
    )  # fmt: skip
    assert (await other.run("Next turn", **S)).text == "Mine"
    assert not other.model.requests[0].tools


async def test_the_model_may_be_a_function_of_the_context():
    models = {"red": ScriptedModel(call("pay"), "Red"), "blue": ScriptedModel("Blue")}

    async def choose(ctx):
        return models.get(ctx.user)

    agent = Agent(choose, tools=[paying([], expires_in=0)], store="memory://")
    await agent.run("Go", user="red", **S)
    assert [result.text for result in await agent.recover()] == ["Red"]
    assert (await agent.run("Go", user="blue")).text == "Blue"
    with pytest.raises(InvalidInput, match="returned None"):
        await agent.run("Go", user="green")
    with agent.override(model=ScriptedModel("Test")):
        assert (await agent.run("Go", user="red")).text == "Test"


async def test_a_side_request_goes_to_the_model_that_a_later_middleware_picks():
    tenant = ScriptedModel("Summary", "OK")

    class Summarise(Middleware):
        async def on_reasoning(self, ctx, request, next):
            await ctx.ask(Request(request.model, "", request.messages, purpose="summary"))
            return await next(request)

    class Pick(Middleware):
        async def on_reasoning(self, ctx, request, next):
            return await next(request.replace(model=tenant))

    await agent_of(middleware=[Summarise(), Pick()]).run("Hi")
    assert [request.purpose for request in tenant.requests] == ["summary", "step"]


async def test_an_unnamed_agent_recovers_only_turns_with_its_own_tools_and_rules(shop):
    def deploy(store, denied, *script):
        return agent_of(
            *script, tools=shop.tools, middleware=[Permissions(deny=[denied])], store=store
        )

    store = MemoryStore()
    with pytest.raises(StoreError):
        await deploy(Process(store, on_entry("said", "die_after")), "lookup").run("Go", **S)
    assert await deploy(store, "boom", call("lookup"), "OK").recover() == []
    assert await agent_of(call("lookup"), "OK", tools=shop.tools, store=store).recover() == []
    assert len(await deploy(store, "lookup", call("lookup"), "OK").recover()) == 1
    assert shop.ran == []


async def test_a_message_with_its_own_model_never_joins_a_turn_that_lacks_it():
    gate, private = Gate(), ScriptedModel("Private")
    agent = agent_of(gate.line(call("pay")), "Paid", tools=[paying([])])
    first = await agent.start("Go", **S)
    await gate.reached.wait()
    queued = await agent.start("Secret", model=private, if_running="queue", **S)
    gate.opened.set()
    [wait] = (await first.result()).pending
    assert ((await queued.result()).reason, await agent.recover()) == ("suspended", [])
    with pytest.raises(InvalidInput, match="cannot be queued"):
        await agent.run("Another", model=private, if_pending="queue", **S)
    await agent.run(Approve(wait.id), **S)
    assert (await agent.run(model=private, **S)).text == "Private"
    assert "Secret" not in repr(agent.model.requests[-1].messages)
