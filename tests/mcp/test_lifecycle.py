"""Servers that die, restart and refuse; and connections used and closed from anywhere."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.mcp.shops import agent_with, alive, until, use
from turnlog import InvalidInput
from turnlog.testing import call
from turnlog.tools.mcp import MCPServer, MCPUnavailable

stdio = pytest.mark.parametrize("shop", ["stdio"], indirect=True)

SECRET = "hunter2-9f8e7d"


async def child_of(agent):
    return int((await use(agent, "shop__pid")).output)


@pytest.mark.parametrize("shop", ["http", "sessions"], indirect=True)
async def test_a_restart_between_calls_goes_unnoticed(shop):
    async with agent_with(shop.toolset()) as agent:
        await use(agent, "shop__refund", order="A", cents=1)
        shop.restart()
        assert (await use(agent, "shop__refund", order="B", cents=2)).status == "ok"
    assert shop.noted("refund") == ["refund A 1", "refund B 2"]


@pytest.mark.parametrize("shop", ["sessions"], indirect=True)
async def test_a_forgotten_session_may_also_be_refused_with_400(shop):
    async with agent_with(shop.toolset()) as agent:
        await agent.run("hi")
        (shop.folder / "forget").touch()
        assert (await use(agent, "shop__refund", order="A", cents=1)).status == "ok"
    assert shop.noted("refund") == ["refund A 1"] and shop.noted("forgot")


@pytest.mark.parametrize("shop", ["stdio", "http", "sessions"], indirect=True)
async def test_a_call_whose_server_dies_is_unknown_and_not_sent_again(shop):
    async with agent_with(shop.toolset()) as agent:  # its server calls the tool idempotent
        result = await use(agent, "shop__crash", times=1)
        assert (result.status, result.output) == ("unknown", None)
        if hasattr(shop, "process"):
            shop.process.wait()
            shop.start()
        assert (await use(agent, "shop__pid")).status == "ok"
    assert shop.noted("crash") == ["crash"]


@stdio
@pytest.mark.parametrize(("crashes", "status"), [(1, "ok"), (9, "unknown")])
async def test_an_idempotent_call_is_sent_once_more(shop, crashes, status):
    async with agent_with(shop.toolset(idempotent=["crash"])) as agent:
        assert (await use(agent, "shop__crash", times=crashes)).status == status
    assert shop.noted("crash") == ["crash", "crash"]


@stdio
async def test_a_child_that_dies_while_idle_is_started_again(shop):
    async with agent_with(server := shop.toolset()) as agent, asyncio.timeout(60):
        os.kill(await child_of(agent), signal.SIGKILL)
        while len(shop.noted("list")) < 2:  # no call is needed to notice it
            await server.tools()
            await asyncio.sleep(0.01)
        assert (await use(agent, "shop__refund", order="A", cents=1)).status == "ok"
    assert shop.noted("refund") == ["refund A 1"]


async def test_while_a_known_server_is_down_runs_go_on_and_its_calls_do_not_run(shop):
    async with agent_with(shop.toolset()) as agent:
        await agent.run("hi")
        shop.kill()
        result = await use(agent, "shop__refund", order="A", cents=1)
        assert result.status == "error" and "did not run: could not connect" in result.output
        assert (await agent.run("hi")).reason == "completed"
        shop.start()
        assert (await use(agent, "shop__refund", order="B", cents=2)).status == "ok"


async def test_a_known_server_that_hangs_does_not_hold_up_runs(shop, monkeypatch):
    monkeypatch.setattr("turnlog.tools.mcp.connection.REFRESH_WAIT_SECONDS", 0.05)
    async with agent_with(server := shop.toolset(connect_timeout=3600)) as agent:
        before = await server.tools()
        await server.aclose()
        shop.freeze()
        try:
            assert (await agent.run("hi")).reason == "completed"
            assert await server.tools() == before
        finally:
            shop.thaw()
        assert (await use(agent, "shop__pid")).status == "ok"


@pytest.mark.parametrize(("code", "status"), [(403, "error"), (429, "error"), (504, "unknown")])
async def test_a_gateway_s_status_says_whether_the_call_may_have_run(shop, code, status):
    (shop.folder / "status").write_text(str(code))
    async with agent_with(shop.toolset()) as agent:
        result = await use(agent, "shop__refund", order="A", cents=1)
    assert result.status == status and f"HTTP {code}" in (result.output or result.reason)
    assert shop.noted("gateway") == ["gateway"]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["no-such-program"], "'no-such-program' was not found"),
        ([sys.executable, "-c", "pass"], "Connection closed"),
    ],
)
async def test_a_server_that_cannot_start_is_named_and_nothing_is_stored(command, why):
    async with agent_with(MCPServer("shop", command=command[0], args=command[1:])) as agent:
        with pytest.raises(MCPUnavailable, match=f"'shop'.*{why}"):
            await agent.run("go")
        assert await agent.sessions() == []


async def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        async with MCPServer("shop", url=url, connect_timeout=0.2) as server:
            with pytest.raises(MCPUnavailable, match=r"no answer within 0\.2 s"):
                await server.tools()


async def test_closing_ends_a_child_that_is_still_starting(tmp_path):
    mute = "import os, sys; open(str(os.getpid()), 'w'); sys.stdin.read()"
    (folder := tmp_path / "child").mkdir()
    async with agent_with(
        MCPServer("m", command=sys.executable, args=["-c", mute], cwd=folder)
    ) as agent:
        run = asyncio.create_task(agent.run("go"))
        await until(lambda: os.listdir(folder))
        run.cancel()
        await asyncio.wait([run])
    assert not alive(int(*os.listdir(folder)))


async def test_headers_are_sent_and_stay_out_of_errors(shop):
    (shop.folder / "token").write_text(f"Bearer {SECRET}")
    async with shop.toolset(headers={"Authorization": f"Basic {SECRET}"}) as wrong:
        with pytest.raises(MCPUnavailable, match="HTTP 401") as raised:
            await wrong.tools()
    server = shop.toolset(headers={"Authorization": f"Bearer {SECRET}\n"})
    async with agent_with(server) as agent:
        for protocol in (False, True):
            result = await use(agent, "shop__fail", text=f"bad key {SECRET}", protocol=protocol)
            assert "bad key ***" in result.output
        shown = [server, vars(server), await server.tools()]
    assert SECRET not in repr(shown) + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("headers", [{"Key": f"{SECRET}\r\nHost: b"}, {f"Key: {SECRET}": ""}])
def test_a_malformed_header_is_refused_without_being_shown(headers):
    with pytest.raises(InvalidInput, match="header") as raised:
        MCPServer("shop", url="http://127.0.0.1/mcp", headers=headers)
    assert SECRET not in str(raised.value)


@stdio
async def test_a_child_gets_its_own_variables_which_stay_out_of_errors(shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for the child")
    async with agent_with(server := shop.toolset(env={"TOKEN": SECRET})) as agent:
        assert (await use(agent, "shop__variable", name="TOKEN")).output == SECRET
        assert (await use(agent, "shop__variable", name="OPENAI_API_KEY")).output == "unset"
        assert (await use(agent, "shop__fail", text=f"bad {SECRET}")).output == "bad ***"
        assert SECRET not in repr([vars(server), await server.tools()])


@stdio
async def test_another_task_closes_it_and_it_opens_again(shop, caplog):
    agent = agent_with(shop.toolset())
    for _ in range(2):
        child = await asyncio.create_task(child_of(agent))
        await asyncio.create_task(agent.aclose())
        assert not alive(child)
    assert caplog.messages == []


@stdio
def test_loops_threads_and_sync_verbs_share_one_child(shop):
    agent = agent_with(shop.toolset())
    first, second = asyncio.run(child_of(agent)), asyncio.run(child_of(agent))
    agent.model.then = lambda asked: "ok" if asked.messages[-1].results else call("shop__pid")
    with ThreadPoolExecutor(4) as threads:
        turns = list(threads.map(agent.run_sync, "abcd"))
    others = {int(agent.sync.history(turn.session)[2].results[0].output) for turn in turns}
    assert others == {first} == {second}
    agent.sync.aclose()
    assert not alive(first)


async def test_closing_one_agent_does_not_cut_the_call_of_another(shop):
    server = shop.toolset()
    async with agent_with(server) as busy:
        busy.model.script.append(call("shop__pack"))
        async for event in busy.stream("go"):
            if event.type == "tool_progress":
                closing = asyncio.create_task(agent_with(server).aclose())
                await asyncio.wait([closing], timeout=0.2)
                (shop.folder / "go").touch()
        await closing
        assert busy.model.requests[-1].messages[-1].results[0].output == "packed"


@stdio
async def test_a_server_that_is_dropped_ends_its_child(shop):
    async with agent_with() as agent:
        agent.model.script.append(call("shop__pid"))
        await agent.run("go", tools=[shop.toolset()])
        child = int(agent.model.requests.pop().messages[-1].results[0].output)

    def collected():
        gc.collect()
        return not alive(child)

    await until(collected)


FORKS_AND_NEVER_CLOSES = """
import asyncio, os, sys, warnings
from tests.mcp.shops import StdioShop, agent_with, use

warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
agent = agent_with(StdioShop(sys.argv[1]).toolset(), store="memory://")
show = lambda: print(asyncio.run(use(agent, "shop__pid")).output, flush=True)
show()
if os.fork():
    os.wait()
show()
"""


def test_a_fork_has_its_own_child_and_an_exit_ends_them_quietly(tmp_path):
    command = [sys.executable, "-c", FORKS_AND_NEVER_CLOSES, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stderr == ""
    before, forked, after = map(int, done.stdout.split())
    assert before == after != forked
    assert not alive(before) and not alive(forked)
