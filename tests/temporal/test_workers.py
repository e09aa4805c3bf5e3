"""`turnlog worker` processes that are killed, stopped and absent."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.worker import Replayer

from tests.kit import statuses
from tests.mcp.shops import until
from tests.servers import free_port
from turnlog import Approve, Sessions, TurnlogError
from turnlog.temporal import TemporalAgent
from turnlog.temporal.workflow import SessionWorkflow

COMMAND = [sys.executable, "-m", "turnlog", "worker", str(Path(__file__).with_name("clerk.py"))]


class Workers(list):
    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment

    def start(self, *options):
        self.append(subprocess.Popen([*COMMAND, *options], cwd=self.folder, env=self.environment))
        return self[-1]

    def ledger(self):
        file = self.folder / "ledger"
        return file.read_text().split() if file.exists() else []


@pytest.fixture
def workers(temporal_server, tmp_path, name):
    started = Workers(
        tmp_path, os.environ | {"CLERK": name, "TEMPORAL_ADDRESS": temporal_server.address}
    )
    yield started
    for process in started:
        process.kill()
        process.wait()


async def ended(process):
    await until(lambda: process.poll() is not None)
    return process.returncode


async def drained(client, remote, session="s"):
    await client.get_workflow_handle(remote.workflow_id(session)).result()


async def transcript(session="s"):
    async with Sessions() as sessions:
        history = await sessions.history(session)
    return [message.text for message in history if message.text]


@pytest.mark.parametrize(("tool", "status", "runs"), [("ship", "unknown", 1), ("resend", "ok", 2)])
async def test_a_worker_killed_in_a_tool_is_replaced(workers, remote, tool, status, runs):
    first = workers.start()
    turn = asyncio.create_task(remote.run(tool, session="s"))
    await until(workers.ledger)
    first.kill()
    await ended(first)
    (workers.folder / "go").touch()
    workers.start()
    result = await turn
    assert (result.reason, result.turn) == ("completed", 1)
    assert await transcript() == [tool, status]
    assert workers.ledger() == ["ship"] * runs


@pytest.mark.parametrize(
    ("tool", "status", "runs"), [("ship_later", "unknown", 1), ("resend_later", "ok", 2)]
)
async def test_a_worker_killed_in_a_background_call_is_replaced(
    workers, client, remote, tool, status, runs
):
    first = workers.start()
    assert (await remote.run(tool, session="s")).text == "deferred"
    await until(workers.ledger)
    first.kill()
    await ended(first)
    (workers.folder / "go").touch()
    workers.start()
    await drained(client, remote)
    async with Sessions() as sessions:
        assert await statuses(sessions) == [(tool, status)]
    assert (await transcript(), workers.ledger()) == ([tool, "deferred", "heard"], ["ship"] * runs)


async def test_a_workflow_that_the_first_release_began_goes_on(workers, client, remote, released):
    environment = workers.environment
    workers.environment = environment | {"PYTHONPATH": str(released)}
    old, handle = workers.start(), client.get_workflow_handle(remote.workflow_id("s"))
    await remote.send("ship", session="s")
    await until(workers.ledger)
    await remote.cancel("s")
    assert (await remote.run("hold", session="s")).reason == "suspended"
    run_id = (await handle.describe()).run_id
    assert "turnlog 0.1" in (workers.folder / "versions").read_text()
    old.kill()
    await ended(old)
    workers.environment = environment
    workers.start()
    await remote.schedule("refund", after=3600, session="s")
    assert (await handle.describe()).run_id == run_id
    await Replayer(workflows=[SessionWorkflow]).replay_workflow(await handle.fetch_history())


async def test_an_approval_given_while_no_worker_runs_takes_effect_once(workers, client, remote):
    first = workers.start()
    (wait,) = (await remote.run("refund", session="s")).pending
    first.kill()
    await ended(first)
    await asyncio.gather(*(remote.send(Approve(wait.id), session="s", by="ann") for _ in range(3)))
    assert workers.ledger() == []
    workers.start()
    workers.start()
    await drained(client, remote)
    assert await transcript() == ["refund", "ok"]
    assert workers.ledger() == ["refund"]


async def test_a_shutdown_hands_the_turn_on_and_does_not_cancel_it(workers, remote):
    first = workers.start("--grace", "0")
    turn = asyncio.create_task(remote.run("resend", session="s"))
    await until(workers.ledger)
    first.send_signal(signal.SIGTERM)
    assert await ended(first) == 0
    async with Sessions() as sessions:
        assert (await sessions.latest_turn("s")).status == "running"
    (workers.folder / "go").touch()
    workers.start()
    assert ((await turn).reason, await transcript()) == ("completed", ["resend", "ok"])


async def test_a_cancel_reaches_a_turn_whose_worker_is_dead(workers, client, name):
    remote = TemporalAgent(client, name, heartbeat_seconds=1)  # so the dead lease still stands
    first = workers.start()
    await remote.send("resend", session="s")
    await until(workers.ledger)
    first.kill()
    await remote.cancel("s")
    workers.start()
    await drained(client, remote)
    async with Sessions() as sessions:
        assert (await sessions.latest_turn("s")).result.reason == "cancelled"


async def test_a_turn_that_kills_every_worker_is_given_up(workers, client, name):
    remote = TemporalAgent(client, name, heartbeat_seconds=1)
    turn = asyncio.create_task(remote.run("poison", session="s"))
    while not turn.done():
        process = workers.start()
        await until(lambda: turn.done() or process.poll() is not None)  # noqa: B023
    with pytest.raises(TurnlogError, match="lost 4 workers"):
        await turn
    assert workers.ledger() == ["poison"] * 4
    async with Sessions() as sessions:
        assert (await sessions.latest_turn("s")).result.reason == "failed"
    assert (await remote.run("refund", session="s")).reason == "suspended"


def test_the_command_says_why_it_cannot_work(tmp_path):
    def complaint(*options, **variables):
        command = [*COMMAND, "--address", f"127.0.0.1:{free_port()}", *options]
        environment = os.environ | {"CLERK": "clerk"} | variables
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 1
        return done.stderr

    assert "Temporal does not answer at 127.0.0.1:" in complaint()
    assert "ends with its worker" in complaint("--store", "memory://")
    assert "ends with its worker" in complaint("--store", "memory://", TURNLOG_KEYS="ab" * 32)
