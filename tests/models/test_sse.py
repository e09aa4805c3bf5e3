"""Every legal way to frame an event is read alike."""

import msgspec
import pytest

from turnlog.errors import ModelError
from turnlog.models import sse

FRAMINGS = {
    "plain": b'data: {"a": 1}\n\ndata: {"a": "\xc3\xa9"}\n\n',
    "crlf": b'data: {"a": 1}\r\n\r\ndata: {"a": "\xc3\xa9"}\r\n\r\n',
    "cr": b'data: {"a": 1}\r\rdata: {"a": "\xc3\xa9"}\r\r',
    "bom": b'\xef\xbb\xbfdata: {"a": 1}\n\ndata: {"a": "\xc3\xa9"}\n\n',
    "no space": b'data:{"a": 1}\n\ndata:{"a": "\xc3\xa9"}\n\ndata:[DONE]\n\n',
    "other fields": b': hi\n\nid: 1\nevent: x\ndata: {"a": 1}\n\n\n\ndata: {"a": "\xc3\xa9"}\n\n',
    "several lines": b'data: {"a":\r\ndata: 1}\r\n\r\ndata:\n\ndata: {"a": "\xc3\xa9"}\n\n',
    "no last blank line": b'data: {"a": 1}\n\ndata: {"a": "\xc3\xa9"}',
    "after the end": b'data: {"a": 1}\n\ndata: {"a": "\xc3\xa9"}\n\ndata: [DONE]\n\ndata: x\n\n',
}


def read(*pieces):
    stream = sse.EventStream(msgspec.json.Decoder())
    return [event for piece in pieces for event in stream.feed(piece)] + stream.close()


@pytest.mark.parametrize("data", FRAMINGS.values(), ids=FRAMINGS)
def test_any_two_cuts_give_the_same_events(data):
    for first in range(len(data)):
        for second in range(first, len(data)):
            assert read(data[:first], data[first:second], data[second:]) == [{"a": 1}, {"a": "é"}]


def test_an_empty_piece_does_not_part_a_cr_from_its_lf():
    assert read(b'data: {"a":\r', b"", b"\n", b"data: 1}\r\n\r\n") == [{"a": 1}]


def test_bytes_that_are_not_utf8_are_replaced():
    assert read(b'data: {"a": "x\xf0\x9f"}\n\n') == [{"a": "x\ufffd"}]


def test_text_that_looks_like_framing_stays_text():
    assert read(b'data: "event: error"\n\ndata: "[DONE]"\n\n') == ["event: error", "[DONE]"]


def test_an_event_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    with pytest.raises(ModelError, match="over 100 bytes"):
        read(b"data: ", b"x" * 101)
