"""Each of the checker's rules fires on a record that was tampered with."""

import json

import pytest
from msgspec.structs import replace

from chaos.checker import LAST_MESSAGE, violations
from chaos.ledger import Abandoned, Effect, Lagged, Ledger, Steered, TimerSet
from chaos.shop import Planner, shop
from chaos.worker import Caller
from turnlog import Message, Request, ToolCall
from turnlog.models.protocol import Deltas
from turnlog.stores import MemoryStore


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
async def record(ledger):
    """The events and the ledger of an approved refund."""
    async with shop(MemoryStore(), ledger, busy_seconds=1) as agent:
        await Caller(agent, ledger, seed=1).order("s1", "refund", "job1")
        return await agent.events("s1"), ledger.lines()


def broken(events, lines):
    return {wrong.rule for wrong in violations({"s1": events}, lines)}


def test_a_true_record_passes(record):
    assert broken(*record) == set()


@pytest.mark.parametrize(
    ("lost", "rule"),
    [
        ("turn_finished", "acknowledged turn lost"),
        ("message", "acknowledged turn lost"),
        ("answered", "effect without approval"),
        ("tool_result", "call without its one result"),
        ("tool_call", "effect that is in no log"),
    ],
)
def test_a_lost_event_is_found(record, lost, rule):
    events, lines = record
    assert rule in broken([event for event in events if event.type != lost], lines)


def test_a_ledger_that_disagrees_is_found(record):
    events, lines = record
    effect = next(line for line in lines if isinstance(line, Effect))
    assert broken(events, [*lines, effect]) == {"effect twice"}
    assert broken(events, [line for line in lines if line != effect]) == {"untrue result"}
    assert broken(events, [*lines, Steered("s1", "note1")]) == {"acknowledged turn lost"}


def test_a_log_that_repeats_or_denies_is_found(record):
    events, lines = record
    denied = [replace(e, status="denied") if e.type == "tool_result" else e for e in events]
    assert broken(denied, lines) == {"untrue result"}
    assert "message stored twice" in broken(events * 2, lines)


def test_a_result_that_was_lost_needlessly_is_found(record):
    events, lines = record
    calls = [event.id for event in events if event.type == "tool_call"]

    def all_end(status):
        return [replace(e, status=status) if e.type == "tool_result" else e for e in events]

    assert broken(all_end("unknown"), lines) == broken(events, [*lines, Abandoned(calls)]) == set()
    assert broken(all_end("unknown"), [*lines, Abandoned(calls)]) == {
        "unknown though its worker lived"
    }
    assert "expired early" in broken(all_end("expired"), lines)


def test_lag_excuses_only_what_was_in_the_lagged_writes(record):
    events, lines = record
    lines = [*lines, Steered("s1", "note1")]
    assert broken(events, [*lines, Lagged("s1", "inbox", ['{"text":"note1"}'])]) == set()
    for other in Lagged("s1", "inbox", ['{"text":"note2"}']), Lagged("s2", "inbox", ["note1"]):
        assert broken(events, [*lines, other]) == {"acknowledged turn lost"}


def test_lag_excuses_a_missing_result_only_if_a_sub_agents_log_lost_it(record):
    events, lines = record
    *_, result = (event for event in events if event.type == "tool_result")
    events = [event for event in events if event is not result]

    def lag(part, id):
        entry = {
            "type": "settled",
            "result": {"type": "tool_result", "id": id, "name": "refund", "status": "ok"},
        }
        return [*lines, Lagged("s1", part, [json.dumps(entry)])]

    assert broken(events, lag("call_1", result.id)) == set()
    for other in lag("", result.id), lag("call_1", "another"):
        assert broken(events, other) == {"call without its one result"}


async def lasting(ledger, kind):
    """The events of a job whose waits have been answered, and whose timers have fired."""
    async with shop(MemoryStore(), ledger, busy_seconds=1) as agent:
        caller = Caller(agent, ledger, seed=0)
        await caller.order("s1", kind, "job1")
        await agent.aclose()
        await caller.answer(await agent.pending("s1"))
        await agent.aclose()
        for timer in await agent.timers("s1"):
            await agent.schedule(timer.text, after=0, key=timer.key, session="s1")
        await agent.recover()
        return await agent.events("s1")


async def test_a_timer_that_is_lost_or_fires_twice_is_found(ledger):
    events, lines = await lasting(ledger, "escalate"), ledger.lines()
    [fired] = [e for e in events if e.type == "message" and e.role == "system"]
    assert broken(events, [*lines, TimerSet("s1", fired.text)]) == set()
    assert broken([*events, fired], lines) == {"timer fired twice"}
    assert broken([e for e in events if e is not fired], lines) == {"timer lost"}
    unset = [e for e in events if e is not fired and e.type != "scheduled"]
    assert broken(unset, lines) == broken(events, [*lines, TimerSet("s1", "t")]) == {"timer lost"}
    last = replace(fired, message=Message.user(LAST_MESSAGE))
    assert broken([last, *events], [*lines, TimerSet("s1", fired.text)]) == {"timer lost"}


async def test_a_repeated_step_and_a_background_call_with_two_results_or_none_are_found(ledger):
    events, lines = await lasting(ledger, "defer"), ledger.lines()
    step = next(line for line in lines if isinstance(line, Effect) and line.step)
    result = next(e for e in events if e.type == "tool_result" and e.id == step.call)
    assert (broken(events, lines), broken(events, [*lines, step])) == (set(), {"step ran twice"})
    for tampered in [*events, result], [event for event in events if event is not result]:
        assert broken(tampered, lines) == {"background call without its one result"}


async def test_an_unpaired_request_is_noted(ledger):
    model, orphan = Planner(ledger), Message("assistant", (ToolCall("call_1", "ship"),))
    with pytest.raises(AssertionError):
        await model.generate(Request(model, "", [orphan]), Deltas())
    assert broken([], ledger.lines()) == {"unpaired request"}
