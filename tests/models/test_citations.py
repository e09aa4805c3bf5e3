"""Each provider's citations become the same `Source`."""

from pathlib import Path

import pytest

from tests.models.conversation import ask
from tests.models.mock import Raw
from tests.models.streams import aws_frame, chunk, sse
from turnlog import Source

RECORDINGS = Path(__file__).parents[3] / "shared" / "recordings"
URL = "https://example.org/a"


@pytest.mark.parametrize(
    ("name", "title", "url", "text"),
    [
        (
            "anthropic/pause_turn_web_search_streaming_vcr-1-a8bdc2",
            "San Francisco, CA Weather Conditions",
            "https://www.wunderground.com/weather/us/ca/san-francisco",
            "zoom out",
        ),
        ("responses/run-0-1c7018", "OpenTelemetry FastAPI", "https://opentelemetry-python", ""),
        ("gemini/google_model_web_fetch_tool_stream-0-1d041b", "Pydantic AI", "https://ai.", ""),
        ("gemini/google_model_file_search_grounding_gemini_3_True_-3-8f58b8", "", "", "Paris is"),
    ],
)
async def test_a_recording_gives_its_sources(provider, name, title, url, text):
    path = RECORDINGS / f"{name}.sse"
    if not path.exists():
        pytest.skip("the recordings in ../shared are not here")
    provider.script(Raw([path.read_bytes()]))

    sources = (await ask(provider.model(path.parent.name))).sources

    found = sources[0].title or "", sources[0].url or "", sources[0].text
    assert all(map(str.startswith, found, (title, url, text)))
    assert len(set(sources)) == len(sources)


def annotated(**citation):
    annotation = {"type": "url_citation", "url_citation": citation}
    return sse(chunk(content="Hi."), chunk(annotations=[annotation]), chunk("stop"))


CITATION = {"title": "A", "sourceContent": [{"text": "Yes."}], "location": {"web": {"url": URL}}}
BEDROCK = [
    aws_frame("contentBlockDelta", {"delta": {"citation": CITATION}}),
    aws_frame("messageStop", {"stopReason": "end_turn"}),
]
ZHIPU = {"web_search": [{"title": "A", "link": URL, "content": "Yes."}]}


@pytest.mark.parametrize(
    ("protocol", "frames", "sources"),
    [
        ("bedrock", BEDROCK, [Source("Yes.", "A", URL)]),
        ("chat", annotated(url=URL, title="A", content="Yes."), [Source("Yes.", "A", URL)]),
        ("chat", sse(chunk("stop") | ZHIPU), [Source("Yes.", "A", URL)]),
        ("chat", sse(chunk("stop") | {"citations": [URL, URL, 7, {}]}), [Source(url=URL)]),
        ("chat", annotated(url="javascript:alert(1)", title="A"), [Source(title="A")]),
    ],
)
async def test_other_forms_give_their_sources(provider, model, frames, sources):
    provider.script(Raw(frames))
    assert list((await ask(model)).sources) == sources
