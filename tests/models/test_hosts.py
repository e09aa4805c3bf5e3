"""`"provider:name"` finds each host, with its own variables and quirks."""

import re

import pytest

from tests.models.conversation import HELLO, NOW, READ, ask, error_of, stored
from tests.models.mock import Call, Fail, Say, Think
from tests.models.vendor_types import validate
from turnlog.errors import InvalidInput
from turnlog.models import Anthropic, OpenAIChat, resolve
from turnlog.models.endpoint import Access
from turnlog.models.hosts import HOSTS, host_at

CHAT = "/chat/completions"
GEMINI = "/v1beta/models/m:streamGenerateContent?alt=sse"


@pytest.mark.parametrize(
    ("name", "url_variable", "key_variable", "path", "header"),
    [
        ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY", CHAT, "authorization"),
        ("openai-responses", "OPENAI_BASE_URL", "OPENAI_API_KEY", "/responses", "authorization"),
        ("dashscope", "DASHSCOPE_BASE_URL", "DASHSCOPE_API_KEY", CHAT, "authorization"),
        ("dashscope-intl", "DASHSCOPE_BASE_URL", "DASHSCOPE_API_KEY", CHAT, "authorization"),
        ("deepseek", "DEEPSEEK_BASE_URL", "DEEPSEEK_API_KEY", CHAT, "authorization"),
        ("openrouter", "OPENROUTER_BASE_URL", "OPENROUTER_API_KEY", CHAT, "authorization"),
        ("mistral", "MISTRAL_BASE_URL", "MISTRAL_API_KEY", CHAT, "authorization"),
        ("groq", "GROQ_BASE_URL", "GROQ_API_KEY", f"/openai/v1{CHAT}", "authorization"),
        ("openai-chat", "OPENAI_BASE_URL", "OPENAI_API_KEY", CHAT, "authorization"),
        ("moonshot", "MOONSHOT_BASE_URL", "MOONSHOT_API_KEY", CHAT, "authorization"),
        ("moonshot-intl", "MOONSHOT_BASE_URL", "MOONSHOTAI_API_KEY", CHAT, "authorization"),
        ("zhipu", "ZHIPU_BASE_URL", "ZHIPUAI_API_KEY", CHAT, "authorization"),
        ("zai", "ZAI_BASE_URL", "ZAI_API_KEY", CHAT, "authorization"),
        ("minimax", "MINIMAX_BASE_URL", "MINIMAX_API_KEY", CHAT, "authorization"),
        ("xai", "XAI_BASE_URL", "XAI_API_KEY", CHAT, "authorization"),
        ("ollama", "OLLAMA_BASE_URL", "OLLAMA_API_KEY", f"/v1{CHAT}", "authorization"),
        ("vllm", "VLLM_BASE_URL", "VLLM_API_KEY", f"/v1{CHAT}", "authorization"),
        ("llama.cpp", "LLAMA_CPP_BASE_URL", "LLAMA_CPP_API_KEY", f"/v1{CHAT}", "authorization"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", f"/openai/v1{CHAT}", "api-key"),
        ("Anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "/v1/messages", "x-api-key"),
        (
            "anthropic",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_AUTH_TOKEN",
            "/v1/messages",
            "authorization",
        ),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", GEMINI, "x-goog-api-key"),
        ("google", "GEMINI_BASE_URL", "GOOGLE_API_KEY", GEMINI, "x-goog-api-key"),
    ],
)
async def test_a_host_is_reached_by_its_variables(
    provider, monkeypatch, name, url_variable, key_variable, path, header
):
    model = resolve(f"{name}:m")
    monkeypatch.setenv(url_variable, provider.url + "/")
    monkeypatch.setenv(key_variable, "the-key")
    provider.script("Fine.")

    await ask(model, thinking="low")

    request = provider.requests[0]
    assert request.path == path
    assert request.headers[header] == ("Bearer the-key" if header == "authorization" else "the-key")


async def test_azure_with_a_version_uses_the_deployment_path(provider, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.url)
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    provider.script("Fine.")
    await ask(resolve("azure:mine"))
    assert provider.requests[0].path == f"/openai/deployments/mine{CHAT}?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("name", "variable"),
    [("dashscope", "DASHSCOPE_API_KEY"), ("gemini", "GOOGLE_API_KEY"), ("azure", "_ENDPOINT")],
)
async def test_a_missing_variable_is_named_before_anything_is_sent(
    provider, monkeypatch, name, variable
):
    monkeypatch.setenv("HTTPS_PROXY", provider.url)  # were this to fail, nothing would get out
    error = await error_of(ask(resolve(f"{name}:m")))
    assert (variable in str(error), error.retryable) == (True, False)


async def test_a_custom_address_needs_no_key_until_it_asks_for_one(provider, monkeypatch):
    monkeypatch.setenv("DASHSCOPE_BASE_URL", provider.url)
    provider.script(Fail(401))
    assert "Set DASHSCOPE_API_KEY" in str(await error_of(ask(resolve("dashscope:qwen-plus"))))


@pytest.mark.parametrize(
    ("url", "owner"),
    [
        ("https://api.openai.com/v1", "openai"),
        ("https://api.deepseek.com/v1", "deepseek"),
        ("https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "dashscope-intl"),
        ("https://ws1.cn-beijing.maas.aliyuncs.com/compatible-mode/v1", "dashscope"),
        ("https://cn-hongkong.dashscope.aliyuncs.com/compatible-mode/v1", "dashscope"),
        ("https://coding-intl.dashscope.aliyuncs.com/v1", "dashscope"),
        ("https://api.moonshot.ai/v1", "moonshot-intl"),
        ("https://bucket.oss-cn-beijing.aliyuncs.com/v1", None),
        ("https://api.openai.com.example.org/v1", None),
        ("http://api.openai.com/v1", None),
    ],
)
def test_an_address_in_code_gets_only_its_owners_key(monkeypatch, url, owner):
    for host in HOSTS.values():
        monkeypatch.setenv(host.key_variables[0], host.key_variables[0])

    headers = Access(host_at(url, "OpenAIChat"), url, None, {}).locate("m", CHAT).headers

    assert headers == (
        {"Authorization": f"Bearer {HOSTS[owner].key_variables[0]}"} if owner else {}
    )
    assert OpenAIChat("m", url).id == f"{owner or 'openai'}:m"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://mine.openai.azure.com/openai/v1", "azure"),
        ("https://mine.services.ai.azure.com/openai/v1/", "azure"),
        ("http://gpu-box:11434/v1", "ollama"),
    ],
)
def test_an_address_that_anyone_may_own_gets_quirks_but_no_key(monkeypatch, url, name):
    monkeypatch.setenv(HOSTS[name].key_variables[0], "the-key")
    assert OpenAIChat("m", url).id == f"{name}:m"
    assert Access(host_at(url, "OpenAIChat"), url, None, {}).locate("m", CHAT).headers == {}


@pytest.fixture
def reached_at(provider, monkeypatch):
    """Points `OPENAI_BASE_URL` at a public name. The mock is its proxy, so nothing gets out."""
    monkeypatch.setenv("ALL_PROXY", provider.url)
    provider.default = "Fine."
    return lambda url: monkeypatch.setenv("OPENAI_BASE_URL", url)


@pytest.mark.parametrize(
    ("name", "url", "protocol"),
    [
        ("openai", "http://api.openai.com/v1", "responses"),
        ("openai", "http://eu.api.openai.com/v1", "responses"),
        ("openai", "http://gateway.example/v1", "chat"),
        ("openai-chat", "http://api.openai.com/v1", "chat"),
    ],
)
async def test_openai_means_responses_only_at_openai(provider, reached_at, name, url, protocol):
    model = resolve(f"{name}:gpt-6-luna")
    reached_at(url)  # as `load_dotenv` may, after the agent is made

    reply = await ask(model, tools=[READ])
    await model.aclose()

    assert (provider.requests[0].protocol, reply.model) == (protocol, f"{name}:gpt-6-luna")


async def test_a_session_at_openai_can_go_on_at_a_gateway(provider, reached_at):
    reached_at("http://api.openai.com/v1")
    provider.script(Say(Think("Hmm."), Call("read")))
    memo = {}
    history = [HELLO, *stored(await ask(resolve("openai:m"), tools=[READ], memo=memo))]
    reached_at("http://gateway.example/v1")

    await ask(resolve("openai:m"), *history, tools=[READ], memo=memo)

    validate(provider.requests[1])


async def test_openais_variable_brings_the_quirks_of_the_host_that_it_names(provider, reached_at):
    reached_at("http://coding.dashscope.aliyuncs.com/v1")
    provider.host = "dashscope"
    await ask(resolve("openai:qwen3.5-plus"), tools=[READ], thinking="low", max_tokens=9)
    assert provider.requests[0].body["thinking_budget"] == 2048


def test_a_model_tells_its_address_without_a_key():
    assert resolve("anthropic:m").address == ("api.anthropic.com", 443)
    assert resolve("ollama:m").address == ("localhost", 11434)
    assert resolve("azure:m").address is None


def test_a_name_may_hold_colons():
    assert resolve("ollama:qwen3:8b").name == "qwen3:8b"


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: resolve("gpt-5"), "provider:name"),
        (lambda: resolve("openai:"), "provider:name"),
        (lambda: resolve(None), "not None"),
        (lambda: resolve("opneai:gpt-5"), "Use one of anthropic, azure"),
        (lambda: OpenAIChat(""), "name"),
        (lambda: OpenAIChat("m", "localhost:8000"), "http://"),
        (lambda: OpenAIChat("m", "http://localhost:port"), "http://"),
        (lambda: OpenAIChat("m", "http://me:secret@localhost"), "headers="),
        (lambda: OpenAIChat("m", max_concurrency=0), "above 0"),
        (lambda: Anthropic("m", provider="groq"), "OpenAIChat"),
    ],
)
def test_a_bad_description_is_refused_at_once(make, said):
    with pytest.raises(InvalidInput, match=said) as raised:
        make()
    assert "secret" not in str(raised.value)


NAMED = {"type": "function", "function": {"name": "read"}}


@pytest.mark.parametrize(
    ("name", "settings", "fields"),
    [
        ("openai:gpt-4.1", {"max_tokens": 9}, {"max_completion_tokens": 9, "max_tokens": None}),
        ("openai:gpt-5", {"temperature": 0}, {"temperature": None}),
        ("openai:gpt-4.1", {"temperature": 0}, {"temperature": 0}),
        ("deepseek:m", {"max_tokens": 9}, {"max_completion_tokens": None, "max_tokens": 9}),
        ("deepseek:m", {"tool_choice": "required"}, {"tool_choice": None}),
        ("deepseek:m", {"tool_choice": "read", "thinking": "off"}, {"tool_choice": NAMED}),
        ("dashscope:m", {}, {"parallel_tool_calls": True, "enable_thinking": None}),
        ("dashscope:m", {"tool_choice": "required"}, {"tool_choice": None}),
        ("dashscope:m", {"tool_choice": "read"}, {"tool_choice": NAMED}),
        ("dashscope:m", {"tool_choice": "read", "thinking": "low"}, {"tool_choice": None}),
        ("mistral:m", {}, {"stream_options": None}),
        ("ollama:m", {"tool_choice": "required"}, {"tool_choice": None}),
        ("ollama:m", {"tool_choice": "none"}, {"tools": None}),
        ("openrouter:m", {"thinking": "low"}, {"reasoning": {"effort": "low"}}),
        ("openai:m", {"extra": {"seed": 1, "stream_options": None}}, {"seed": 1}),
        ("openai:m", {"extra": {"stream_options": None}}, {"stream_options": None}),
    ],
)
async def test_a_request_follows_its_hosts_quirks(pointed, name, settings, fields):
    pointed.script("Fine.")
    await ask(resolve(name), tools=[READ], **settings)
    body = pointed.requests[0].body
    assert {key: body.get(key) for key in fields} == fields
    assert None not in body.values()


async def test_llama_cpp_is_forced_to_a_tool_by_seeing_no_other(pointed):
    pointed.script("Fine.")
    await ask(resolve("llama.cpp:m"), tools=[NOW, READ], tool_choice="read")
    body = pointed.requests[0].body
    assert [tool["function"]["name"] for tool in body["tools"]] == ["read"]
    assert body["tool_choice"] == "required"


async def test_another_models_call_is_put_in_each_hosts_form(pointed):
    pointed.script(Call("read"), "Fine.", "Fine.")
    history = [HELLO, *stored(await ask(resolve("anthropic:m")))]

    await ask(resolve("mistral:m"), *history)
    await ask(resolve("deepseek:m"), *history)

    mistral, deepseek = (request.messages[1] for request in pointed.requests[1:])
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral["tool_calls"][0]["id"])
    assert deepseek["reasoning_content"] == ""
