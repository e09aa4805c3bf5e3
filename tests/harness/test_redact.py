"""`Redact` takes personal data out as people write it, and leaves other numbers alone."""

import re

import pytest

from tests.kit import agent_of, collect, standing_text, texts
from tests.models.mock import MockProvider, Say
from tests.runtime.test_guards import Pieces
from turnlog import Agent, InvalidInput, Media, Message, Text
from turnlog.harness import Redact
from turnlog.testing import call

FOUND = {
    "[card number]": [
        "4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "4111.1111.1111.1111",
        "4111 - 1111 - 1111 - 1111", "4111\xa01111\u20131111\u200b1111", "3782 822463 10005",
        "４１１１　１１１１　１１１１　１１１１", "٤١١١١١١١١١١١١١١١", "5555555555554444",
        "2223003122003222", "6205 5000 0000 0000 004", "41 11 11 11 11 11 11 11",
        "4111 1111\r\n1111 1111", "4 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1", "30569309025904",
    ],
    "[email address]": [
        "ann@example.com", "a.b+c@mail.example.co.uk", "o'neil@example.org", "josé@example.es",
        "ａｎｎ＠ｅｘａｍｐｌｅ．ｃｏｍ", "13812345678@example.cn",
    ],
    "[phone number]": [
        "+44 20 7946 0958", "+14155552671", "+1 (415) 555-2671", "(415) 555-2671", "415.555.2671",
        "1-800-555-0199", "13812345678", "138 1234 5678", "+86 138-1234-5678", "010-12345678",
        "(0571) 8765 4321", "１３８１２３４５６７８", "0044 20 7946 0958", "+33 1.23.45.67.89",
    ],
}  # fmt: skip
KEPT = [
    "4111 1111 1111 1112", "order 2027010212345675", "403-1234567-1234567", "订单号：13812345678",
    "ORD-415-555-2671", "Order 4155552671", "2027-01-02 10:00:00 +0800", "2027-01-02 2027-01-09",
    "2024 2025 2026 2027", "$1,234,567.89", "+1234567.89", "¥13812345678", "0.4111111111111111",
    "react@18.2.0", "@ann", "192.168.100.200", "1798876800123", "Call on 2027-01-02 10:30",
    "１２３元", "999-4155552671",
]  # fmt: skip


@pytest.mark.parametrize("label", FOUND)
@pytest.mark.parametrize("frame", ["{}", "It is {}.", "我的是{}，谢谢", "'{}', or {}?"])
def test_personal_data_is_found_as_people_write_it(label, frame):
    found = {each: Redact().apply(frame.format(each, each)) for each in FOUND[label]}
    assert found == dict.fromkeys(FOUND[label], frame.format(label, label))


def test_other_numbers_are_left_alone():
    assert [Redact().apply(each) for each in KEPT] == KEPT


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("12 4111 1111 1111 1111 12/27 123", "12 [card number] 12/27 123"),
        ("card4111111111111111 5555555555554444", "card[card number] [card number]"),
        ("0.50 4111 1111 1111 1111", "0.50 [card number]"),
        ("My phone number is 4155552671.", "My phone number is [phone number]."),
        ("电话02012345678", "电话[phone number]"),
        ("13812345678/13912345678", "[phone number]/[phone number]"),
    ],
)
def test_what_stands_around_a_number_stays(text, safe):
    assert Redact().apply(text) == safe


def test_own_patterns_and_switches():
    redact = Redact([r"EMP-\d+", re.compile("acme", re.I), "x*"], emails=False)
    assert redact.apply("ＥＭＰ-7 ACME a@b.cn") == "[redacted] [redacted] a@b.cn"
    assert redact.fingerprint != Redact().fingerprint
    for pattern in "(", b"a", 5:
        with pytest.raises(InvalidInput, match="not a regular expression"):
            Redact([pattern])


@pytest.mark.parametrize("unit", ["4", "4 ", "4111 ", "a", "a.", "a@", "@a.", "+1", "-", "tel "])
def test_hostile_text_is_got_through(unit):
    """At this size, anything quadratic would not end."""
    text = "a@" + unit * (300_000 // len(unit))
    assert Redact().apply(f"{text}, ann@example.com").endswith(", [email address]")


async def test_nothing_is_stored_streamed_or_sent():
    agent = agent_of(
        "好的。卡号4111 1111 1111 1111。Mail ann@example.com. Bye.", middleware=[Redact()]
    )
    attached = Media("text/csv", b"caf\xe9,4111111111111111")
    message = Message("user", (Text("Use 4111 1111 "), Text("1111 1111"), attached))
    events = await collect(agent.stream(message, session="s"))
    said = "好的。卡号[card number]。Mail [email address]. Bye."
    assert standing_text(events) == [said]
    assert sum(event.type == "text_delta" for event in events) == 4
    assert await texts(agent) == ["Use [card number]", said]
    assert agent.model.requests[0].messages[0].content[-1].data == b"caf\xe9,[card number]"


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\n\n", ". ", "。"])
@pytest.mark.parametrize("in_child", [False, True])
async def test_a_number_cut_by_the_end_of_a_sentence_goes_whole(gap, in_child):
    said = f"It is 4012 8888{gap}8888{gap}1881, I think."
    child = agent_of(said, name="child")
    script = [call("child", task="Say it."), "Done."] if in_child else [said]
    agent = agent_of(*script, tools=[child], middleware=[Redact()])
    events = await collect(agent.stream("Which card?", session="s"))
    assert "It is [card number], I think." in repr(events)
    assert "4012 8888" not in repr(events) and "1881," not in repr(events)


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize("gap", ["\n", "\r\n", " \n\n", ". ", "-\n"])
async def test_the_sentences_around_a_split_number_stream_however_it_is_cut(gap, size):
    said = f"Since 2024. It is 4012{gap}8888 8888{gap}1881.\n"
    said += "Or 40\n12 88 88 88 88 18 81. Order 1234\n"
    with MockProvider(Say(said, piece=size)) as provider:
        async with Agent(provider.model(), middleware=[Redact()], store="memory://") as agent:
            events = await collect(agent.stream("Which card?"))
    assert [event.text for event in events if event.type == "text_delta"] == [
        "Since 2024. ", "It is [card number].\n", "Or [card number]. ", "Order 1234\n"
    ]  # fmt: skip


@pytest.mark.parametrize("gap", ["\n", "\r\n"])
@pytest.mark.parametrize("group", [1, 2, 4, 16])
async def test_no_digit_of_a_card_is_shown_wherever_its_line_breaks(group, gap):
    card = " ".join(re.findall(f".{{{group}}}", "4012888888881881"))
    for place in range(1, len(card)):
        said = f"It is {card[:place]}{gap}{card[place:]}."
        assert Redact().apply(said) == "It is [card number].", said
        assert await shown(said) == ["It is [card number]."], said


async def test_short_numbers_on_lines_of_their_own_still_stream_line_by_line():
    lines = ["Seats: 2\n", "14 bags in 2026.\n", "3. ", "Done."]
    assert await shown("".join(lines)) == lines
    assert await shown("4012\n• 8888\n• 8888\n• 1881") == ["[card number]"]


async def shown(said):
    """What a reader gets of a reply that comes a character at a time."""
    events = await collect(
        Agent(Pieces(said), middleware=[Redact()], store="memory://").stream("?")
    )
    return [event.text for event in events if event.type == "text_delta"]
