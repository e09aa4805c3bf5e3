"""What a run asks of its process: its share of the event loop, and of the garbage collector."""

import asyncio
import gc

from turnlog import Agent
from turnlog.runtime.pacing import RUNS_IN_A_PASS
from turnlog.runtime.turn import TurnRunner
from turnlog.testing import ScriptedModel


async def test_a_crowd_begins_in_order_and_a_few_at_a_time():
    begun, counts = [], [0]
    agent = Agent(
        ScriptedModel(then="Hello."),
        store="memory://",
        deps=lambda user, session: begun.append(int(session)),
    )
    crowd = asyncio.gather(*(agent.run("Hi", session=str(number)) for number in range(40)))
    while not crowd.done():
        await asyncio.sleep(0)
        assert len(begun) - counts[-1] <= 2 * RUNS_IN_A_PASS
        counts.append(len(begun))
    assert begun == list(range(40))
    assert {result.text for result in crowd.result()} == {"Hello."}


async def test_a_run_that_is_cancelled_in_line_stores_nothing_and_holds_up_nobody():
    agent = Agent(ScriptedModel(then="Hello."), store="memory://")
    runs = [asyncio.create_task(agent.run("Hi", session=str(number))) for number in range(40)]
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    runs[30].cancel()
    await asyncio.wait(runs)
    assert {info.session for info in await agent.sessions()} == set(map(str, range(40))) - {"30"}


async def test_a_finished_run_is_freed_without_the_garbage_collector():
    agent = Agent(ScriptedModel(then="Hello."), store="memory://")
    gc.disable()
    try:
        await agent.run("Hi", session="freed")
        await asyncio.sleep(0)
        assert not [o for o in gc.get_objects() if type(o) is TurnRunner and "freed" in o.key]
    finally:
        gc.enable()
