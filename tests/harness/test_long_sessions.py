"""Cost does not rise with the age of a session or of the process. It is counted, never timed."""

import asyncio
import gc
import runpy
from collections import Counter
from pathlib import Path

from tests.kit import Process, agent_of
from tests.models.mock import Call, MockProvider, Say
from turnlog import Key, Message
from turnlog.harness import Compaction, assemble, view
from turnlog.stores import open_store

SUMMARY_ENTRY = b'{"type":"compacted"'
EXAMPLE = Path(__file__).parents[2] / "examples" / "long_support_session.py"
ANSWER = "您的订单已发货，预计明天送达。"


async def test_turn_500_of_the_support_example_costs_what_turn_50_did(redis_url, monkeypatch):
    def answer(request):
        is_step = "tools" in request.body
        return Say(Call("respond", {"content": ANSWER})) if is_step else "用户查询了多个订单。"

    example, store, costs = runpy.run_path(EXAMPLE), Process(open_store(redis_url)), []
    with MockProvider(default=answer) as provider:  # it refuses a request that is not fully paired
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        async with example["support_agent"]("dashscope:qwen-plus", store) as agent:
            for number in range(1, 501):
                provider.requests.clear()
                store.appends, store.entries_read = [], 0
                text, usage = await example["converse"](agent, "s", number)
                *summaries, step = provider.requests
                assert (text, usage.requests) == (ANSWER, 1 + len(summaries))
                assert step.body["stream"] and all("tools" not in r.body for r in summaries)
                written = [entry for batch in store.appends for entry in batch.entries]
                # A summary shares the next reply's append if that reply comes at once.
                alone = [b for b in store.appends if b.entries[-1].startswith(SUMMARY_ENTRY)]
                costs.append(
                    {
                        "requests": len(provider.requests),
                        "bytes sent": sum(len(request.raw) for request in provider.requests),
                        "appends": len(store.appends) - len(alone),
                        "entries written": len(written),
                        "bytes written": sum(map(len, written)),
                        "entries read": store.entries_read,
                    }
                )
            assert len(await agent.history("s")) == 1500
    await store.shared.aclose()
    assert 500 < sum(cost["requests"] for cost in costs) < 550
    for measure in costs[0]:
        early, late = ([cost[measure] for cost in part] for part in (costs[25:75], costs[450:]))
        assert max(late) <= 1.02 * max(early) and min(late) <= 1.02 * min(early), measure


async def test_a_new_process_reads_only_what_follows_the_compaction(sqlite_url):
    options = {"then": "Fine.", "middleware": [Compaction(20_000)]}
    async with agent_of(store=sqlite_url, **options) as agent:
        said = [make(f"Line {n}.") for n in range(2500) for make in (Message.user, str)]
        await agent.append(*said, session="s")
        await agent.run("This turn compacts.", session="s")
        await agent.run("This one follows.", session="s")
    store, key = Process(open_store(sqlite_url)), Key("default", "s")
    before = (await store.read(key, 0, 0)).version
    async with agent_of(store=store, **options) as agent:
        await agent.run("Go on.", session="s")
        [request] = agent.model.requests
    assert request.messages[-3].text == "This one follows."
    assert before > 5000 and store.entries_read < 10
    assert sum(len(batch.entries) for batch in store.appends) == 4
    await store.shared.aclose()


async def test_a_step_measures_only_the_messages_that_are_new(monkeypatch):
    measured, measure = Counter(), view.message_tokens
    monkeypatch.setattr(view, "message_tokens", lambda m: measured.update([m.id]) or measure(m))
    agent = agent_of(then="Fine.", middleware=[Compaction()])
    for _ in range(50):
        await agent.run("Hello.", session="s")
    assert list(measured.values()) == [1] * 99


async def test_ten_thousand_sessions_leave_no_task_and_memory_levels_off(sqlite_url):
    async def objects_after(sessions):
        for _ in range(sessions // 100):
            await asyncio.gather(*(agent.run("Hello.") for _ in range(100)))
            agent.model.requests.clear()
        gc.collect()
        return len(gc.get_objects()), len(asyncio.all_tasks())

    async with agent_of(then="Fine.", middleware=assemble(), store=sqlite_url) as agent:
        early, early_tasks = await objects_after(3000)
        late, late_tasks = await objects_after(7000)
    assert late - early < 3500  # so under half an object for each session
    assert late_tasks <= early_tasks < 5
