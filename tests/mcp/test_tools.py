"""What a model is offered of a server, and what its calls give."""

import asyncio
import socket

import pytest

from tests.mcp.shops import HttpShop, StdioShop, agent_with, until, use
from tests.models.mock import Call, MockProvider, Say
from turnlog import Agent, Approve, InvalidAnswer, InvalidInput, Media, tool
from turnlog.testing import call
from turnlog.tools.mcp import MCPServer, MCPUnavailable


@pytest.mark.parametrize("shop", ["stdio", "http", "sessions", "sse"], indirect=True)
async def test_every_transport_lists_calls_and_reports(shop):
    async with agent_with(shop.toolset()) as agent:
        paid = await use(agent, "shop__refund", order="订单", cents=5)
        assert (paid.status, paid.output) == ("ok", "refunded 5")
        assert shop.noted("refund") == ["refund 订单 5"]
        offered = {spec.name: spec for spec in agent.model.requests[0].tools}
        assert len(offered) == 12  # three pages
        assert offered["shop__refund"].description == "Pay money back."

        failed = await use(agent, "shop__fail", text="out of stock")
        assert (failed.status, failed.output) == ("error", "out of stock")
        refused = await use(agent, "shop__fail", text="no such order", protocol=True)
        assert refused.status == "error" and "no such order" in refused.output

        photo = await use(agent, "shop__photo", size=2_000_000)
        assert photo.media == (
            Media("image/png", b"\x89" * 2_000_000),
            Media("application/pdf", b"%PDF", name="shop://m"),
        )
        assert photo.output.splitlines() == [
            "the parcel",
            "[Resource label: shop://label]",
            "[Resource shop://n]",
            "fragile",
            "[An attachment of type audio/wav is left out, because it is not valid base64.]",
        ]

        agent.model.script.append(call("shop__pack"))
        reports = []
        async for event in agent.stream("go"):
            if event.type == "tool_progress":
                reports.append((event.message, event.done, event.total))
                (shop.folder / "go").touch()
        assert reports == [("packing", 1, 2)]
    assert shop.noted("list") == ["list"]


async def test_runs_that_begin_together_share_one_listing(shop):
    async with agent_with(server := shop.toolset()) as agent:
        await asyncio.gather(*(agent.run("hi") for _ in range(10)))
        assert await server.tools() is await server.tools()
    assert shop.noted("list") == ["list"]


@pytest.mark.parametrize("kind", ["http", "sessions"])
async def test_a_changed_list_is_noticed_and_unchanged_tools_stay_the_same_objects(kind):
    with HttpShop(kind) as shop:
        async with agent_with(server := shop.toolset()) as agent:
            before = await server.tools()
            await use(agent, "shop__grow")
            async with asyncio.timeout(60):
                while len(after := await server.tools()) == len(before):
                    await asyncio.sleep(0.01)
            assert [each.name for each in after if each not in before] == ["shop__novelty"]
            assert (await use(agent, "shop__novelty")).output == "new"


async def test_a_list_without_end_is_refused(shop, monkeypatch):
    monkeypatch.setattr("turnlog.tools.mcp.connection.MAX_PAGES", 10)
    (shop.folder / "endless").touch()
    async with shop.toolset() as server:
        with pytest.raises(MCPUnavailable, match="more than 10 pages"):
            await server.tools()


async def test_an_approval_is_answered_by_another_agent_whose_servers_differ(shop):
    async with agent_with(shop.toolset(approval=["refund"])) as first:
        first.model.script.append(call("shop__refund", order="A", cents=5))
        (wait,) = (await first.run("go", session="s")).pending
    assert shop.noted("refund") == []  # though the server calls the tool harmless

    other = shop.toolset("other", options={"refund": {"external": True}})
    async with agent_with(other, shop.toolset(approval=["refund"])) as second:
        with pytest.raises(InvalidAnswer, match="cents: 'all' is not of type 'integer'"):
            await second.run(Approve(wait.id, {"order": "A", "cents": "all"}), session="s")
        assert (await second.run(Approve(wait.id), session="s")).reason == "completed"
    assert shop.noted("refund") == ["refund A 5"]


async def test_bad_arguments_reach_neither_an_approver_nor_the_server(shop):
    async with agent_with(shop.toolset(approval=True)) as agent:
        result = await use(agent, "shop__refund", cents="x" * 10_000)
    assert result.status == "error" and len(result.output) < 1000
    assert "'order' is a required property" in result.output
    assert "is not of type 'integer'" in result.output


async def test_a_schema_that_cannot_be_checked_is_left_to_the_server_and_never_fetched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        async with agent_with(StdioShop(tmp_path).toolset(env={"SCHEMA_URL": url})) as agent:
            for name in ("pattern", "reference", "dialect"):
                assert (await use(agent, f"shop__{name}", word="été")).output == "été"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_a_function_decides_on_approval_and_single_tools_may_differ(shop):
    server = shop.toolset(
        approval=lambda ctx, args: args["cents"] > 100 and "a large sum",
        options={"pid": {"approval": False, "name": "process"}},
    )
    async with agent_with(server) as agent:
        assert (await use(agent, "process")).status == "ok"
        assert (await use(agent, "shop__refund", order="A", cents=1)).status == "ok"
        agent.model.script.append(call("shop__refund", order="B", cents=500))
        assert (await agent.run("go")).pending[0].reason == "a large sum"


async def test_a_terminal_tool_gives_its_structured_result(shop):
    async with agent_with(shop.toolset(terminal="orders.find")) as agent:
        agent.model.script.append(call("shop__orders.find", order="A"))
        result = await agent.run("go")
    assert (result.reason, result.output) == ("terminal_tool", {"order": "A", "state": "已发货"})


async def test_a_terminal_tool_that_returns_text_gives_the_turn_its_text(shop):
    async with agent_with(shop.toolset(terminal="refund")) as agent:
        agent.model.script.append(call("shop__refund", order="A", cents=5))
        assert (await agent.run("go")).text == "refunded 5"


@pytest.mark.parametrize(
    "option", ["approval", "terminal", "idempotent", "only", "exclude", "options"]
)
async def test_a_misspelt_tool_is_an_error_on_every_run_and_nothing_is_stored(shop, option):
    value = {"refnud": {"approval": True}} if option == "options" else ["refnud"]
    async with agent_with(shop.toolset(**{option: value})) as agent:
        for _ in range(2):
            with pytest.raises(MCPUnavailable, match=f"{option}= names 'refnud'.*names: refund"):
                await agent.run("go")
        assert await agent.sessions() == []


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"command": "x", "aproval": True}, "'aproval'"),
        ({"command": "x", "options": {"refund": {"aproval": True}}}, "'aproval'"),
        ({"command": "x", "approval": {"refund": False}}, "list of tool names"),
        ({"command": "x", "idempotent": lambda ctx, args: False}, "list of tool names"),
        ({"command": "x", "args": "-y server"}, "list of strings"),
        ({"command": "x", "url": "http://127.0.0.1"}, "either a command"),
        ({"url": "127.0.0.1:80/mcp"}, "begins with http"),
        ({}, "either a command"),
    ],
)
def test_bad_keywords_are_refused_at_once(keywords, complaint):
    with pytest.raises((InvalidInput, TypeError), match=complaint):
        MCPServer("shop", **keywords)


async def test_tools_can_be_chosen(shop):
    async with shop.toolset(only=["refund", "pid", "fail"], exclude="fail", prefix="") as server:
        assert [each.name for each in await server.tools()] == ["pid", "refund"]


async def test_equal_names_do_not_clash_unless_the_prefix_is_taken_away(shop):
    local = tool(lambda: "local", name="refund")
    async with agent_with(local, shop.toolset("a"), shop.toolset("b")) as agent:
        assert (await use(agent, "refund")).output == "local"
        assert (await use(agent, "b__refund", order="B", cents=2)).output == "refunded 2"
    async with agent_with(local, shop.toolset(prefix="")) as agent:
        with pytest.raises(InvalidInput, match="Two tools are named 'refund'"):
            await agent.run("go")


async def test_a_provider_takes_names_that_only_mcp_allows(shop):
    with MockProvider() as provider:
        server = shop.toolset("我的 shop", only=["orders.find"])
        async with Agent(provider.model("chat"), tools=[server]) as agent:
            provider.script(Say("hello"))
            await agent.run("hi")
            name = provider.requests[0].body["tools"][0]["function"]["name"]
            provider.script(Call(name, {"order": "A"}), Say("found"))
            await agent.run("go")
        assert "已发货" in provider.requests[-1].body["messages"][-1]["content"]


@pytest.mark.parametrize("shop", ["http", "sessions"], indirect=True)
async def test_a_cancelled_call_is_unknown_and_its_server_is_told(shop):
    async with agent_with(shop.toolset()) as agent:
        agent.model.script.append(call("shop__pack"))
        async for event in agent.stream("go", session="s"):
            if event.type == "tool_progress":
                await agent.cancel("s")
        assert (await agent.history("s"))[-1].results[0].status == "unknown"
        await until(lambda: shop.noted("pack cancelled"))
        assert (await use(agent, "shop__pid")).status == "ok"


async def test_a_call_that_times_out_is_unknown(shop):
    async with agent_with(shop.toolset(timeout=0.1)) as agent:
        assert (await use(agent, "shop__pack")).reason == "it timed out after 0.1 s"
