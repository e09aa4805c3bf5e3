"""The projection of a log, on entries as format 1 stored them."""

import pytest

from turnlog import Message, Result, ToolCall, ToolResult
from turnlog.session import entries as e
from turnlog.session.conversation import MessageItem, Projection
from turnlog.session.events import events_of
from turnlog.session.history import history


def turn(number, reply, result, reason="completed"):
    return [
        e.Began(number, "agent"),
        e.Said(Message.user("Hi", id=f"u{number}")),
        e.Replied(Message.assistant(reply, id=f"a{number}")),
        e.Ended(Result(reason, number, text=result)),
    ]


@pytest.mark.parametrize(
    ("result", "reason", "stands"),
    [("card ****", "completed", "card ****"), ("", "completed", ""), ("", "stopped", "card 4417")],
)
def test_the_text_of_a_turns_result_is_the_truth(result, reason, stands):
    assert [m.text for m in history(turn(1, "card 4417", result, reason))] == ["Hi", stands]


def test_a_revision_changes_a_terminal_tools_answer_and_not_an_operators_words():
    entries = [
        e.Began(1, "agent"),
        e.Replied(Message("assistant", (ToolCall("c", "respond"),), "a"), terminal=("c",)),
        e.Said(Message.assistant("Ann here", id="o", by="ann")),
        e.Settled(ToolResult("c", "respond", "ok", answer="old")),
        e.Ended(Result("terminal_tool", 1, text="new")),
    ]
    _, results, operator = history(entries)
    assert (results.results[0].answer, operator.text) == ("new", "Ann here")


def test_a_reader_who_missed_the_reply_does_not_take_the_result_for_a_second_one():
    [end] = events_of(turn(1, "Hello", "Hello")[-1], 4, "u", "s")
    assert not [item for item in Projection().apply(end) if isinstance(item, MessageItem)]


def test_a_long_log_with_many_rewinds_has_the_turns_that_stand():
    entries = []
    for number in range(1, 22_223):
        entries += turn(number, str(number), str(number))
        entries += [e.Rewound(number, 0)] * (number % 2)
    assert [m.text for m in history(entries)[1::2]] == [str(n) for n in range(2, 22_223, 2)]
