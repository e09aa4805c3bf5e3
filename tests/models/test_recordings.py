"""Real providers' streams give the right reply, wherever the network cuts them."""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest

from tests.models.conversation import HELLO, NOW, Heard, ask, error_of, stored
from tests.models.mock import Raw
from turnlog.models.sse import EventStream

RECORDINGS = sorted((Path(__file__).parents[3] / "shared" / "recordings").glob("*/*.sse"))
if not RECORDINGS:
    pytest.skip("the recordings in ../shared are not here", allow_module_level=True)

pytestmark = pytest.mark.parametrize(
    "path", RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def cut(data, seed):
    points = sorted(random.Random(seed).sample(range(len(data)), 100))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)])]


async def test_a_recording_gives_its_reply_and_the_reply_can_be_sent_back(provider, path):
    expected = json.loads(path.with_suffix(".json").read_text("utf-8"))
    model, heard = provider.model(path.parent.name), Heard()
    provider.script(Raw(cut(path.read_bytes(), path.name)), "Done.")
    if expected["error"]:
        await error_of(ask(model))
        return

    reply = await ask(model, deltas=heard, tools=[NOW])

    text = re.sub(r"(?s)^<think>.*?</think>\s*", "", expected["text"])
    assert reply.text == heard.said == text
    assert [{"name": call.name, "args": call.args} for call in reply.calls] == expected["calls"]
    assert heard.calls == {call.id: [call.name, call.arguments] for call in reply.calls}
    if "snowflake" not in path.name:  # its id is empty
        assert f'"{reply.response_id}"' in path.read_text("utf-8")
        assert f'"{reply.response_model}"' in path.read_text("utf-8")
    assert reply.usage.input_tokens or b"_tokens" not in path.read_bytes()
    assert (await ask(model, HELLO, *stored(reply), HELLO, tools=[NOW])).text == "Done."


def test_a_cut_after_every_byte_gives_the_same_events(path):
    def events(pieces):
        stream = EventStream(msgspec.json.Decoder())
        read = [event for piece in pieces for event in stream.feed(piece)]
        return [*read, *stream.close()], stream.done, stream.error

    data = path.read_bytes()
    whole = events([data])
    assert len(whole[0]) + bool(whole[2]) == data.count(b"\ndata: {") + data.startswith(b"data: {")
    assert events(data[at : at + 1] for at in range(len(data))) == whole
