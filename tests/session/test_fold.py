"""The fold refuses what cannot have happened, and entries say which format can read them."""

import msgspec
import pytest

from tests.session.logs import BEGUN, IDLE, STANDINGS, WAITS, calling, ended, result, waiting
from turnlog import Approve, IllegalEntry, Message, Resolve
from turnlog.session import entries as e
from turnlog.session.fold import apply, fold
from turnlog.session.state import State

CALLED = [*BEGUN, calling("a")]
STARTED = [*CALLED, e.Started("a")]


@pytest.mark.parametrize(
    ("log", "entry"),
    [
        (CALLED, result("a", "ok")),  # it never began
        (CALLED, calling("b")),
        (CALLED, ended("completed")),
        (WAITS, e.Started("a")),
        (WAITS, e.Woken("a")),
        (WAITS, result("a", "ok")),
        (WAITS, e.Answered("b", Approve("b"))),
        (STARTED, e.Started("a")),
        (STARTED, result("a", "denied")),
        (STARTED, ended("suspended")),
        (STARTED, e.Deferred("a", "pay")),
        (STARTED, e.Stepped("a", "hold", done=True)),
        ([*STARTED, e.Stepped("a", "hold")], e.Stepped("a", "hold")),
        ([*STARTED, e.Resumed(1, "crash", "agent")], e.Started("a")),
        ([*STARTED, result("a", "ok")], result("a", "ok")),
        ([*STARTED, result("a", "ok")], e.Resolved(Resolve("a"), "pay")),
        (IDLE, e.Resumed(1, "retry", "agent")),
        (IDLE, e.Began(3, "agent")),
        (IDLE, e.Withheld(("m",))),
        (WAITS, e.Withheld(withdrawn=("never sent",))),
        (IDLE, e.Unscheduled("never set", fired=True)),
    ],
)
def test_an_entry_that_cannot_follow_is_refused_and_changes_nothing(log, entry):
    state = fold(log)
    with pytest.raises(IllegalEntry):
        apply(state, entry)
    assert state == fold(log)


def test_a_background_call_ends_in_any_later_turn_and_only_once():
    log = [*CALLED, e.Deferred("a", "pay"), e.Started("a"), ended("completed"), result("a", "ok")]
    state = fold(log)
    assert (state.background, state.owes_turn, state.due) == ({}, True, 0)
    with pytest.raises(IllegalEntry):
        apply(state, result("a", "ok"))


def test_a_takeover_that_format_1_kept_among_the_values_binds_too():
    state = fold([*IDLE, e.Stored({"turnlog.operator": "ann"})])
    assert (state.operator, state.values) == ("ann", {})


@pytest.mark.parametrize("standing", STANDINGS)
def test_a_snapshot_reads_back_as_the_state(standing):
    state = fold(STANDINGS[standing])
    assert msgspec.json.decode(msgspec.json.encode(state), type=State) == state


def with_wait(**changes):
    entry = waiting("a")
    return entry.replace(pending=(entry.pending[0].replace(**changes),))


@pytest.mark.parametrize(
    ("entry", "version"),
    [
        *((entry, 1) for entry in (*IDLE, *STARTED, waiting("a").replace(gate="tool#1"))),
        (with_wait(role="supervisor"), 2),
        (with_wait(id="wait_2"), 2),
        (e.Began(1, "agent", setup=e.TurnSetup(unstored=("deps=",))), 2),
        (e.Said(Message("system", ()), wakes=True), 2),
        (e.Assigned("ann"), 2),
        (e.Withheld(("m",)), 1),
        (e.Withheld(withdrawn=("m",)), 2),
    ],
)
def test_an_entry_is_stamped_with_the_oldest_format_that_can_read_it(entry, version):
    assert e.decode(e.encode(entry)[1]).v == version


def test_a_reader_that_knows_of_no_withdrawals_cannot_take_one_for_a_refusal():
    assert b'"ids"' not in e.encode(e.Withheld(withdrawn=("m",)))[1]
