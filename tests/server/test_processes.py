"""Real server processes: `turnlog serve`, plain uvicorn, signals and replicas."""

import asyncio
import io
import os
import re
import signal
import socket
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.server.live import agui_input, connected
from tests.server.test_limits import READS, unread
from turnlog import Sessions
from turnlog.cli import main

S = "/api/sessions/s"
SERVE = ["turnlog", "serve", "--port", "0", "replica:agent"]
UVICORN = ["uvicorn", "--port", "0", "--no-access-log", "replica:app"]


@pytest.fixture
async def start(tmp_path):
    """Starts `python -m ...` in the test's folder, and gives the process and a client."""

    async def end(process):
        if process.returncode is None:
            process.kill()
        await process.communicate()

    async def start(*command, **variables):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | variables
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", *command, cwd=tmp_path, env=env, **pipes
        )
        stack.push_async_callback(end, process)
        async for line in process.stdout:
            if url := re.search(r"http://[\d.:]+", line.decode()):
                return process, await stack.enter_async_context(connected(url[0]))
        raise AssertionError(f"{command} ended without serving.")

    async with AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize("command", [SERVE, UVICORN], ids=["serve", "uvicorn"])
async def test_sigterm_lets_followers_go_at_once_and_turns_finish(start, tmp_path, command):
    process, client = await start(*command)
    await client.post(f"{S}/messages", {"text": "go"})
    async with client.follow(f"{S}/stream") as frames:
        await frames.until("agent.tool_use")
        process.send_signal(signal.SIGTERM)
        assert await frames.next() is None
    assert process.returncode is None
    (tmp_path / "open").touch()
    assert b"Traceback" not in (await process.communicate())[0]
    assert command is UVICORN or process.returncode == 0
    async with Sessions() as sessions:
        assert (await sessions.latest_turn("s")).result.text == "done"


async def test_a_turn_that_outlasts_the_drain_is_finished_by_the_next_server(start, tmp_path):
    process, client = await start(*SERVE, "--drain", "0.2")
    async with client.request("POST", "/agui", json=agui_input("go")) as response:
        await response.content.readuntil(b"TOOL_CALL_END")
        process.send_signal(signal.SIGTERM)
        assert "shutting_down" in await response.text()
    assert b"Traceback" not in (await process.communicate())[0]
    (tmp_path / "open").touch()
    _, client = await start(*UVICORN)
    async with client.follow(f"{S}/stream") as frames:
        events = await frames.until("session.status_idle")
    assert [event["cause"] for event in events if "cause" in event] == ["start", "crash"]
    assert events[-1]["result"]["text"] == "done"


async def test_a_stored_message_whose_turn_is_cut_off_is_not_asked_for_again(start):
    process, client = await start(*SERVE, "--drain", "0.2")
    async with Sessions() as sessions:
        await sessions.append("Hello.", session="s")
    async with client.follow(f"{S}/stream") as frames:
        sending = asyncio.create_task(client.post(f"{S}/messages", {"text": "go", "wait": True}))
        await frames.until("agent.tool_use")
    process.send_signal(signal.SIGTERM)
    accepted = await sending
    assert (accepted["turn"], accepted["result"]) == (1, None)


@pytest.mark.parametrize("dies", [False, True], ids=["lives", "dies"])
async def test_a_stream_resumes_on_another_replica(start, tmp_path, postgres_url, dies):
    replicas = (start(*UVICORN, TURNLOG_STORE=postgres_url) for _ in range(2))
    (process, one), (_, other) = await asyncio.gather(*replicas)
    message = {"path": f"{S}/messages", "body": {"text": "go"}, "headers": {"idempotency-key": "k"}}
    await one.post(**message)
    async with one.follow(f"{S}/stream") as frames:
        seen = await frames.until("agent.message")  # the middle of one entry's events
    if dies:
        process.kill()
    async with other.follow(f"{S}/stream", headers={"last-event-id": frames.last_id}) as frames:
        (tmp_path / "open").touch()
        seen += await frames.until("session.status_idle")
    assert (await other.post(**message))["result"]["text"] == "done"
    assert seen == (await other.get(f"{S}/events"))["events"]
    assert [event["output"] for event in seen if "output" in event] == ["finally"]


async def test_with_no_target_it_serves_the_demo_behind_the_token_of_the_environment(start):
    _, client = await start(*SERVE[:-1], TURNLOG_TOKEN="t")
    await client.get("/api/me", 401)
    assert (await client.get("/api/me", headers={"authorization": "Bearer t"}))[
        "agent"
    ] == "support"


async def test_samples_are_added_once_and_only_for_the_demo(start):
    counts = []
    for _ in range(2):
        _, client = await start(*SERVE[:-1], "--samples", "--store", "sqlite:///samples.db")
        counts.append((await client.get("/api/inbox"))["kinds"])
    assert counts == [{"approval": 2, "external": 1, "unknown": 1, "reply": 1}] * 2
    result = CliRunner().invoke(main, ["serve", "--samples", "no_such_module:agent"])
    assert result.exit_code == 2 and "for the demo agent" in result.output


async def test_samples_stay_out_of_the_store_of_the_environment(start, tmp_path):
    _, client = await start(*SERVE[:-1], "--samples", TURNLOG_STORE="sqlite:///real.db")
    assert (await client.get("/api/inbox"))["kinds"]["approval"] == 2
    assert not list(tmp_path.rglob("*.db"))


def test_it_refuses_another_address_without_a_token():
    result = CliRunner().invoke(main, ["serve", "--host", "0.0.0.0", "no_such_module:agent"])
    assert result.exit_code == 1 and "needs a token" in result.output


def test_a_port_in_use_is_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 1 and "Cannot listen" in result.output


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's memory from /proc")
@pytest.mark.parametrize("count", [1, 200])
async def test_at_the_default_limits_a_careless_user_costs_little_memory(start, count):
    async with Sessions() as sessions:
        await sessions.append(*["x" * (20 * 2**20 // count)] * count, session="s", user="mei")
    process, client = await start("uvicorn", "--port", "0", "--no-access-log", "replica:shared")
    async with asyncio.timeout(60), AsyncExitStack() as stack:
        junk = io.BytesIO(b"[" + b"[]," * 10_000_000 + b"[]]")
        await client.of("mei").call("POST", f"{S}/messages", 413, data=junk)
        for read in READS * 20:
            stack.enter_context(await unread(client, *read))
        await client.of("omar").get("/api/sessions")
        assert peak_mib(process) < 600
