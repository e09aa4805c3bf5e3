"""Whatever the settings and the history, each host gets a request that its model accepts."""

import json
from itertools import product

import pytest
from pydantic import BaseModel

from tests.models.conversation import HELLO, READ, ask, error_of, stored
from tests.models.mock import Call, Raw, Say
from tests.models.streams import chunk, sse
from turnlog import Agent, InvalidInput, Media, Message, tool
from turnlog.models import ToolSpec, resolve
from turnlog.session.messages import ToolCall, ToolResult

MODELS = [
    *[
        f"{host}:{name}"
        for host in ("openai-responses", "azure")
        for name in ("gpt-4.1", "gpt-5-mini", "o3", "gpt-5.4-pro", "gpt-6-luna", "gpt-6.2-sol")
    ],
    *[f"openrouter:{name}" for name in ("openai/gpt-oss-120b", "openai/o3", "z-ai/glm-5.3")],
    *[f"dashscope:{name}" for name in ("qwen-plus", "qwen3.5-plus", "qwq-plus")],
    *[f"mistral:{name}-latest" for name in ("mistral-small", "mistral-large", "codestral")],
    *[f"moonshot:{name}" for name in ("kimi-k2.6", "kimi-k2.7-code", "kimi-k3")],
    *["zhipu:glm-4.7", "zhipu:glm-5.3", "minimax:MiniMax-M2.7", "xai:grok-4.7", "xai:grok-4.20"],
    *["groq:llama-3.3-70b", "groq:openai/gpt-oss-20b", "ollama:gemma3", "ollama:qwen3:8b"],
    "vllm:mistralai/Mistral-Small-3.2",
]
MEDIA = (
    Media("image/png", b"png"),
    Media("image/png", url="https://example.org/a.png"),
    Media("application/pdf", b"%PDF"),
    Media("audio/wav", b"wav"),
    Media("video/mp4", b"mp4"),
)
HISTORY = [
    Message.assistant("Welcome."),
    Message.user("Look.", *MEDIA),
    Message("assistant", ()),
    Message.user("Anyone?"),
    Message("assistant", (ToolCall("call_1", "order"),)),
    Message("tool", (ToolResult("call_1", "order", "ok", "Done.", media=MEDIA),)),
    Message.user("Thanks."),
    Message.assistant("An operator here."),
    Message.assistant("Still here."),
]


class Line(BaseModel):
    sku: str


class Order(BaseModel):
    lines: list[Line]


ORDER = ToolSpec("order", "Order.", Order.model_json_schema())


@pytest.mark.parametrize("name", MODELS)
async def test_no_setting_and_no_history_is_refused(pointed, name):
    pointed.host, pointed.default = name.partition(":")[0], "Fine."
    model, options = resolve(name), {"temperature": 0.5, "max_tokens": 99, "tools": [READ, ORDER]}

    for thinking, choice in product([None, "off", "medium"], ["none", "required", "order"]):
        await ask(model, *HISTORY, thinking=thinking, tool_choice=choice, **options)

    assert len(pointed.requests) == 9
    assert all(message.text.encode() in pointed.requests[0].raw for message in HISTORY)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("openai-responses:gpt-6-luna", {"reasoning": {"effort": "none"}, "temperature": 0}),
        ("openai-responses:gpt-6.2-sol", {"reasoning": {"effort": "low"}}),
        ("openai-responses:gpt-4.1", {"reasoning": None, "temperature": 0}),
        ("openrouter:anthropic/claude-opus-5.6", {"reasoning": {"effort": "low"}}),
        ("openrouter:anthropic/claude-haiku-4.5", {"reasoning": {"enabled": False}}),
        ("moonshot:kimi-k2.6", {"thinking": {"type": "disabled"}}),
        ("dashscope:qwen3.5-plus", {"enable_thinking": False}),
    ],
)
async def test_off_means_as_little_thinking_as_the_model_allows(pointed, name, fields):
    pointed.script("Fine.")
    await ask(resolve(name), thinking="off", temperature=0)
    assert {key: pointed.requests[0].body.get(key) for key in fields} == fields


async def test_at_mistral_a_session_goes_on_after_a_terminal_tool(pointed):
    @tool(terminal=True)
    def respond() -> str:
        return "Bye."

    pointed.host, pointed.default = "mistral", Call("respond")
    async with Agent("mistral:m", tools=[respond], store="memory://") as agent:
        for _ in range(3):
            assert (await agent.run("Hello", session="s")).reason == "terminal_tool"


@pytest.mark.parametrize("name", ["dashscope:qwen-plus", "azure:mine"])
def test_a_pdf_is_refused_where_chat_has_no_form_for_it(name):
    with pytest.raises(InvalidInput, match="cannot be sent application/pdf"):
        resolve(name).check([Message.user(MEDIA[2])])


async def test_dashscope_gets_audio_and_video_in_its_own_forms(pointed):
    pointed.script("Fine.")
    model, message = resolve("dashscope:qwen3-omni-flash"), Message.user(*MEDIA[3:])

    model.check([message])
    await ask(model, message)

    audio, video = pointed.requests[0].messages[0]["content"]
    assert audio["input_audio"] == {"data": "data:audio/wav;base64,d2F2", "format": "wav"}
    assert video == {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,bXA0"}}


def marked(request):
    return [m["role"] for m in request.messages if "cache_control" in json.dumps(m)]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("openrouter:anthropic/claude-haiku-5.5", "cache_write_tokens"),
        ("dashscope:qwen-plus", "cache_creation_input_tokens"),
    ],
)
async def test_cache_markers_follow_the_conversation_and_writes_count(pointed, name, written):
    usage = {"prompt_tokens": 2000, "prompt_tokens_details": {written: 1900}}
    pointed.script(Call("read"), Raw(sse(chunk("stop", content="Hi."), {"usage": usage})))
    model, options = resolve(name), {"system": "Be kind. " * 500, "tools": [READ], "memo": {}}

    reply = await ask(model, HELLO, *stored(await ask(model, **options)), **options)

    assert list(map(marked, pointed.requests)) == [["system", "user"], ["system", "tool"]]
    assert reply.usage.cache_write_tokens == 1900


@pytest.mark.parametrize(
    ("name", "system"), [("openrouter:openai/m", "Be kind. " * 500), ("dashscope:qwen-plus", "Hi.")]
)
async def test_what_would_not_be_cached_is_not_marked(pointed, name, system):
    pointed.script("Fine.")
    await ask(resolve(name), system=system)
    assert marked(pointed.requests[0]) == []


def having_read(tokens):
    return Raw(sse(chunk("stop", content="Hi."), {"usage": {"prompt_tokens": tokens}}))


@pytest.mark.parametrize("words", ["order seven ", "订单已经发货了"])
async def test_a_prompt_that_ollama_cut_is_an_overflow(pointed, words):
    pointed.script(having_read(4090), having_read(12000))
    model, history = resolve("ollama:qwen3"), [Message.user(words * 300)] * 10

    error = await error_of(ask(model, *history))

    assert (error.kind, "OLLAMA_CONTEXT_LENGTH" in str(error)) == ("overflow", True)
    assert (await ask(model, *history)).text == "Hi."


async def test_a_prompt_that_ollama_may_have_cut_is_logged_once(pointed, caplog):
    pointed.script(Say("Short."), having_read(3900), having_read(3900))
    model = resolve("ollama:qwen3")

    await ask(model)
    assert caplog.text == ""
    for _ in range(2):
        await ask(model, Message.user("internationalization " * 1500))

    assert caplog.text.count("may have dropped") == 1
