"""The verbs without asyncio: in threads, under a running loop, after a fork, and on Ctrl-C."""

import asyncio
import contextvars
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit import S, agent_of
from turnlog import Sessions, UnknownSession, tool
from turnlog.testing import call


def python(code, *args):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code, *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_every_verb_blocks():
    agent = agent_of(then="Hello there")
    assert agent.run_sync("Hi", **S).text == "Hello there"
    assert agent.sync.start("Hi", **S).result().turn == 2
    with agent.sync.stream("Hi", **S) as stream:
        assert "".join(e.text for e in stream if e.type == "text_delta") == "Hello there"
    with agent.sync.follow("s") as follower:
        assert next(follower).type == "turn_started"
    assert len(agent.sync.history("s")) == 6
    with pytest.raises(UnknownSession):
        agent.sync.pending("nothing")
    agent.sync.aclose()


def test_threads_share_an_agent_and_keep_their_context_variables():
    caller = contextvars.ContextVar("caller")

    def whoami() -> str:
        return caller.get()

    def script(request):
        results = request.messages[-1].results
        return results[0].output if results else call("whoami")

    agent = agent_of(then=script, tools=[whoami], store=None)

    def turn(name):
        caller.set(name)
        return agent.run_sync("Who?", **S).text

    names = [f"thread {n}" for n in range(8)]
    assert list(ThreadPoolExecutor(8).map(turn, names)) == names


async def test_it_works_under_a_running_loop_beside_the_async_verbs():
    agent = agent_of("a", "b", store=None)
    await agent.run("1", **S)
    assert agent.run_sync("2", **S).turn == 2
    await agent.aclose()


PRELUDE = """
import os, sys, threading
from turnlog import Agent
from turnlog.testing import ScriptedModel, call
"""

FORK = """
def pid(): return os.getpid()
agent = Agent(ScriptedModel(*[call("pid"), "OK"] * 2), tools=[pid])
agent.run_sync("parent", session="s")
if not (child := os.fork()):
    agent.run_sync("child", session="s")
    os._exit(0)
os.waitpid(child, 0)
agent.run_sync("parent", session="s")
outputs = [r.output for m in agent.sync.history("s") for r in m.results]
print(outputs == [os.getpid(), child, os.getpid()])
"""


def test_it_works_after_a_fork():
    assert python(PRELUDE + FORK).communicate()[0] == "True\n"


HANG = """
def hang():
    print("hanging", flush=True)
    threading.Event().wait()
Agent(ScriptedModel(call("hang")), tools=[hang]).run_sync("Go", session="s")
"""


def test_ctrl_c_cancels_the_turn_and_a_hung_tool_does_not_keep_the_process():
    process = python(PRELUDE + HANG)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    assert Sessions().sync.events("s")[-1].result.reason == "cancelled"


def test_import_loads_no_client_driver_or_server():
    heavy = (
        "aiohttp",
        "pycurl",
        "pydantic",
        "sqlite3",
        "redis",
        "asyncpg",
        "starlette",
        "mcp",
        "rich",
        "click",
    )
    code = f"import sys, turnlog; print([name for name in {heavy} if name in sys.modules])"
    assert python(code).communicate() == ("[]\n", "")


async def test_closing_drains_turns_that_were_started_without_asyncio():
    release = threading.Event()
    agent = agent_of(call("wait"), "Done", tools=[tool(lambda: release.wait(), name="wait")])
    agent.sync.start("Go", **S)
    asyncio.get_running_loop().call_later(0.01, release.set)
    await agent.aclose()
    assert (await agent.latest_turn("s")).result.text == "Done"
