"""The table of hosts: where each one is, which variables configure it, and how it differs."""

import re
from typing import Any
from urllib.parse import urlsplit

from msgspec import field

from turnlog.errors import InvalidInput
from turnlog.session.messages import Record

EFFORTS = ("low", "medium", "high")
THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 24576}

# OpenAI's reasoning models refuse `temperature` and `max_tokens`, whoever hosts them.
OPENAI_REASONER = re.compile(r"o\d|gpt-[5-9]")

_REASONING_EFFORT: dict[str, dict[str, Any]] = {"off": {"reasoning_effort": "none"}} | {
    effort: {"reasoning_effort": effort} for effort in EFFORTS
}


def _switch(off: dict[str, Any], on: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {"off": off} | {effort: on | _REASONING_EFFORT[effort] for effort in EFFORTS}


class Host(Record, frozen=True, kw_only=True):
    """A provider. The fields from `limit_field` on concern Chat Completions only.

    Attributes:
        name: The part of a model's id before the colon.
        protocol: The name of the class that speaks to it.
        url: Its base URL, unless one of `url_variables` is set.
        root: Added to a base URL that has no path.
        domains: A pattern for its other host names. They too are trusted with its key.
        local: It runs on the user's own machines, and needs no key.
        call_id: A pattern for the call ids that it takes.
        limit_field: The field for the output limit.
        fields: Sent with every request.
        tool_fields: Sent with every request that has tools.
        thinking: The fields for each level of `Settings.thinking`.
        choices: The forms of `tool_choice` that it understands.
        forces_when: The levels of thinking at which a call can be forced.
        call_fields: Defaults for an assistant message that has calls.
        media: The kinds of media that it takes.
    """

    name: str
    protocol: str = "OpenAIChat"
    url: str = ""
    url_variables: tuple[str, ...] = ()
    root: str = ""
    domains: str = ""
    key_variables: tuple[str, ...] = ()
    key_header: str = "Authorization"
    local: bool = False
    call_id: str = r"[!-~]{1,64}"
    limit_field: str = "max_tokens"
    fields: dict[str, Any] = field(default_factory=dict)
    tool_fields: dict[str, Any] = field(default_factory=dict)
    thinking: dict[str, dict[str, Any]] = field(default_factory=dict)
    choices: tuple[str, ...] = ("auto", "none", "required", "named")
    forces_when: tuple[str | None, ...] = (None, "off", *EFFORTS)
    call_fields: dict[str, Any] = field(default_factory=dict)
    media: tuple[str, ...] = ("image", "audio", "application")

    def owns(self, url: str) -> bool:
        """Whether `url` is at one of this provider's own public addresses."""
        parts = urlsplit(url)
        if self.local or parts.scheme != "https" or not parts.hostname:
            return False
        own = urlsplit(self.url).hostname
        return parts.hostname == own or bool(re.fullmatch(self.domains, parts.hostname))


def _chat(name: str, url: str, variable: str, **quirks: Any) -> Host:
    usual: dict[str, Any] = {
        "url_variables": (f"{variable}_BASE_URL",),
        "key_variables": (f"{variable}_API_KEY",),
        "fields": {"stream_options": {"include_usage": True}},
        "thinking": _REASONING_EFFORT,
    }
    return Host(name=name, url=url, **usual | quirks)


def _local(name: str, port: int, variable: str, **quirks: Any) -> Host:
    return _chat(name, f"http://localhost:{port}/v1", variable, root="/v1", local=True, **quirks)


def _responses(host: Host) -> Host:
    return host.replace(name=f"{host.name}-responses", protocol="OpenAIResponses")


_TEMPLATE_SWITCH = _switch(
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"enable_thinking": True}},
)
_OPENAI = _chat(
    "openai",
    "https://api.openai.com/v1",
    "OPENAI",
    domains=r"\w+\.api\.openai\.com",
    limit_field="max_completion_tokens",
)
_AZURE = _chat(
    "azure",
    "",
    "AZURE_OPENAI",
    url_variables=("AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
    root="/openai/v1",
    key_header="api-key",
    limit_field="max_completion_tokens",
)
_DASHSCOPE = _chat(
    "dashscope",
    "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "DASHSCOPE",
    domains=r"dashscope-us\.aliyuncs\.com|[\w.-]+\.maas\.aliyuncs\.com",
    tool_fields={"parallel_tool_calls": True},
    thinking={"off": {"enable_thinking": False}}
    | {e: {"enable_thinking": True, "thinking_budget": n} for e, n in THINKING_BUDGETS.items()},
    choices=("auto", "none", "named"),
    forces_when=(None, "off"),
)

_TABLE = (
    _OPENAI,
    _responses(_OPENAI),
    _AZURE,
    _responses(_AZURE),
    _DASHSCOPE,
    _DASHSCOPE.replace(
        name="dashscope-intl",
        url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        url_variables=("DASHSCOPE_INTL_BASE_URL", "DASHSCOPE_BASE_URL"),
    ),
    _chat(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK",
        thinking=_switch({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
        forces_when=("off",),
        call_fields={"reasoning_content": ""},
        media=("image",),
    ),
    _chat(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER",
        thinking={"off": {"reasoning": {"enabled": False}}}
        | {effort: {"reasoning": {"effort": effort}} for effort in EFFORTS},
    ),
    _chat(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ",
        root="/openai/v1",
        limit_field="max_completion_tokens",
        fields={},
        media=("image",),
    ),
    _chat(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL",
        call_id=r"[A-Za-z0-9]{9}",
        fields={},
        media=("image",),
    ),
    _local("ollama", 11434, "OLLAMA", choices=(), media=("image",)),
    _local("vllm", 8000, "VLLM", thinking=_TEMPLATE_SWITCH, media=("image", "audio")),
    _local(
        "llama.cpp",
        8080,
        "LLAMA_CPP",
        thinking=_TEMPLATE_SWITCH,
        choices=("auto", "none", "required"),
        media=("image", "audio"),
    ),
    Host(
        name="anthropic",
        protocol="Anthropic",
        url="https://api.anthropic.com",
        url_variables=("ANTHROPIC_BASE_URL",),
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        key_header="x-api-key",
        call_id=r"[A-Za-z0-9_-]{1,64}",
    ),
    Host(
        name="gemini",
        protocol="Gemini",
        url="https://generativelanguage.googleapis.com",
        url_variables=("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL"),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
    ),
)
HOSTS = {host.name: host for host in _TABLE}
_ALIASES = {"google": "gemini", "llamacpp": "llama.cpp", "responses": "openai-responses"}


def find_host(provider: str) -> Host:
    """The host that a provider's name stands for."""
    name = provider.strip().lower()
    if host := HOSTS.get(_ALIASES.get(name, name)):
        return host
    raise InvalidInput(
        f"There is no provider {provider!r}. Use one of {', '.join(sorted(HOSTS))}, "
        "or turnlog.models.OpenAIChat(name, base_url=...) for any compatible server."
    )


def host_at(url: str | None, protocol: str) -> Host:
    """The host that a base URL belongs to. An unknown one gets the most widely known fields."""
    hosts = [host for host in _TABLE if host.protocol == protocol]
    if url is None:
        return hosts[0]
    known = (host for host in hosts if host.owns(url))
    return next(known, hosts[0].replace(limit_field="max_tokens"))
