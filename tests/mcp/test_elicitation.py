"""A server's question is a wait for input, in the protocol of 2026 and in the one before it."""

import asyncio
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.kit import S, results_of
from tests.mcp.shops import HttpShop, agent_with
from turnlog import Deny, InvalidAnswer, Provide
from turnlog.testing import call

every_protocol = pytest.mark.parametrize("asker", ["http", "sessions"], indirect=True)


class Asker(HttpShop):
    def command(self):
        return [sys.executable, str(Path(__file__).with_name("asker.py")), *super().command()[2:]]


@pytest.fixture(scope="module")
def askers():
    with ExitStack() as running:
        yield cache(lambda kind: running.enter_context(Asker(kind)))


@pytest.fixture
def asker(request, askers):
    return askers(request.param).reset()


async def booking(agent, name="Mei", session="s", **args):
    agent.model.script.append(call("shop__book", name=name, **args))
    return (await agent.run("Go", session=session)).pending


@every_protocol
async def test_each_question_waits_for_a_valid_answer_and_the_call_begins_once(asker):
    async with agent_with(asker.toolset(), store="memory://") as agent:
        [wait] = await booking(agent, times=2)
        assert (wait.kind, wait.reason) == ("input", "shop asks: Which seat for Mei?")
        with pytest.raises(InvalidAnswer, match="row"):
            await agent.run(Provide(wait.id, {"row": "front"}), **S)
        [wait] = (await agent.run(Provide(wait.id, {"row": 1}), **S)).pending
        await agent.run(Provide(wait.id, {"row": 2, "side": "window"}), **S)
        [result] = await results_of(agent)
    assert (result.output, asker.noted("begun")) == ("1 aisle;2 window;", ["begun Mei"])


@every_protocol
async def test_another_process_goes_on_only_if_no_connection_holds_the_question(asker):
    async with agent_with(asker.toolset(), store="memory://") as first:
        [wait] = await booking(first)
    async with agent_with(asker.toolset(), store=first.store) as other:
        await other.run(Provide(wait.id, {"row": 1}), **S)
        [result] = await results_of(other)
    assert result.status == ("unknown" if asker.kind == "sessions" else "ok")
    assert asker.noted("begun") == ["begun Mei"]


@every_protocol
async def test_a_declined_question_is_not_in_the_way_of_the_next(asker):
    async with agent_with(asker.toolset(), store="memory://") as agent:
        await agent.run(Deny((await booking(agent))[0].id), **S)
        [result], [wait] = await results_of(agent), await booking(agent, "Bob", "t")
    assert (result.status, result.partial, "Bob" in wait.reason) == ("denied", True, True)


@pytest.mark.parametrize("asker", ["sessions"], indirect=True)
async def test_a_question_that_names_no_call_is_for_the_only_one_that_runs(asker):
    async with agent_with(asker.toolset(), store="memory://") as agent:
        [wait] = await booking(agent, apart=True)
        await agent.run(Provide(wait.id, {"row": 1}), **S)
        assert (await results_of(agent))[0].output == "1 aisle;"


@pytest.mark.parametrize("asker", ["sessions"], indirect=True)
@pytest.mark.parametrize("apart", [False, True])
async def test_nobody_is_shown_the_question_of_a_call_beside_theirs(asker, apart, monkeypatch):
    monkeypatch.setattr("turnlog.tools.mcp.switchboard.SORTING_SECONDS", 0.1)
    async with asker.toolset() as server:
        agents = {name: agent_with(server, store="memory://") for name in ("Mei", "Bob", "Ann")}
        waits = await asyncio.gather(
            *(booking(agent, name, apart=apart) for name, agent in agents.items())
        )
    for name, asked in zip(agents, waits, strict=True):
        own = [f"shop asks: Which seat for {name}?"]
        assert [wait.reason for wait in asked] in ([own, []] if apart else [own])
