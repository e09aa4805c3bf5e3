"""The table of hosts: where each one is, which variables configure it, and how it differs."""

import re
from typing import Any
from urllib.parse import urlsplit

from msgspec import field

from turnlog.errors import InvalidInput
from turnlog.models.protocol import Billing, Settings
from turnlog.session.messages import Record

EFFORTS = ("low", "medium", "high")
LEVELS = (None, "off", *EFFORTS)
THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 24576}
SAME_EFFORTS = {effort: effort for effort in EFFORTS}
TOKENS_PER_SECOND = 500  # taken as the fastest that a hosted model writes

Levels = tuple[str | None, ...]


class Host(Record, frozen=True, kw_only=True):
    """A provider. `families.py` adapts its row to a model, and `refusals.py` to what it refuses.

    Attributes:
        name: The part of a model's id before the colon.
        protocol: The name of the class that speaks to it.
        url: Its base URL, unless one of `url_variables` is set.
        root: Added to a base URL that has no path.
        domains: A pattern for its other host names. They too are trusted with its key.
        lookalikes: A pattern for addresses that have its quirks, but that anyone may own.
        key_header: The header for a key, and `token_header` the one for what a function gives.
        local: It runs on the user's own machines, and needs no key.
        call_id: A pattern for the call ids that it takes.
        alternates: The user and the assistant must take turns, and results count as the user's.
        media: The kinds of media that it takes as data, and with `_url`, by address.
        limit_field: The field for the output limit.
        fields: Sent with every request.
        tool_fields: Sent with every request that has tools.
        call_fields: Defaults for an assistant message that has calls.
        refused: The optional fields that it does not take.
        thinking: The fields that switch thinking, for each level of `Settings.thinking`.
        efforts: Its word for each level, which goes in `effort_field`, a dotted path.
        thinks_when: The levels that it can be asked for.
        samples_when: The levels at which it takes a temperature.
        forces_when: The levels at which a call can be forced.
        opens_thought_when: The levels at which the chat template may write `<think>` for the model.
        choices: The forms of `tool_choice` that it understands.
        caches_from: The size of prompt, in bytes, from which cache markers are sent, if ever.
        truncates: It drops the start of a prompt that is too long, and does not say so.
        hides_when: The levels at which it may bill for reasoning that it does not stream.
        overruns_when: The levels at which it reasons, and the output limit does not cover that.
        longest_reasoning: How many tokens that can be, unless `reasoning_field` has fewer.
        searches: It searches the web unasked, for a fee.
    """

    name: str
    protocol: str = "OpenAIChat"
    url: str = ""
    url_variables: tuple[str, ...] = ()
    root: str = ""
    domains: str = ""
    lookalikes: str = ""
    key_variables: tuple[str, ...] = ()
    key_header: str = "Authorization"
    token_header: str = ""
    local: bool = False
    call_id: str = r"[!-~]{1,64}"
    alternates: bool = False
    media: tuple[str, ...] = ("image", "image_url", "audio", "pdf")
    limit_field: str = "max_tokens"
    fields: dict[str, Any] = field(default_factory=dict)
    tool_fields: dict[str, Any] = field(default_factory=dict)
    call_fields: dict[str, Any] = field(default_factory=dict)
    refused: tuple[str, ...] = ()
    thinking: dict[str, dict[str, Any]] = field(default_factory=dict)
    efforts: dict[str, str] = field(default_factory=lambda: {"off": "none"} | SAME_EFFORTS)
    effort_field: str = "reasoning_effort"
    thinks_when: Levels = LEVELS
    samples_when: Levels = LEVELS
    forces_when: Levels = LEVELS
    opens_thought_when: Levels = ()
    choices: tuple[str, ...] = ("auto", "none", "required", "named")
    caches_from: int | None = None
    truncates: bool = False
    hides_when: Levels = LEVELS
    overruns_when: Levels = ()
    longest_reasoning: int = 128_000
    reasoning_field: str = ""
    searches: bool = False

    def owns(self, url: str) -> bool:
        """Whether `url` is at one of this provider's own public addresses."""
        return not self.local and url.lower().startswith("https:") and self.is_at(url)

    def is_at(self, url: str) -> bool:
        """Whether the host name in `url` is one of this provider's."""
        name = urlsplit(url).hostname or "?"
        return name == urlsplit(self.url).hostname or bool(re.fullmatch(self.domains, name))

    def allowed(self, settings: Settings) -> Settings:
        """`settings` without a level of thinking or a temperature that would be refused."""
        if settings.thinking and settings.thinking not in self.thinks_when:
            settings = settings.replace(thinking=None)
        if settings.temperature is not None and settings.thinking not in self.samples_when:
            settings = settings.replace(temperature=None)
        return settings

    def tool_choice(self, settings: Settings) -> str | None:
        """The choice of tool, unless it forces a call where none can be forced."""
        free = settings.tool_choice in ("auto", "none")
        return settings.tool_choice if free or settings.thinking in self.forces_when else None

    def billing(self, settings: Settings) -> Billing:
        """What it may bill for a request with these settings, besides input and `max_tokens`."""
        level = self.allowed(settings).thinking
        may_be_any = bool(self.hides_when) and _may_ask_for_thinking(settings.extra)
        billing = Billing(
            tokens_per_second=TOKENS_PER_SECOND,
            hides_reasoning=may_be_any or level in self.hides_when,
            searches=self.searches,
        )
        fields = (self.thinking_fields(level) if level else {}) | settings.extra
        if type(is_on := settings.extra.get("enable_thinking")) is bool:
            level = "high" if is_on else "off"
        if level not in self.overruns_when:
            return billing
        if type(own := fields.get(self.reasoning_field)) is int and own > 0:
            return billing.replace(reasoning_tokens=own)
        return billing.replace(
            reasoning_tokens=self.longest_reasoning, reasoning_field=self.reasoning_field
        )

    def thinking_fields(self, level: str) -> dict[str, Any]:
        """The fields that ask for a level of thinking."""
        fields, effort = self.thinking.get(level, {}), self.efforts.get(level)
        if not (effort and self.effort_field):
            return fields
        outer, _, inner = self.effort_field.partition(".")
        return fields | {outer: {inner: effort} if inner else effort}


def _may_ask_for_thinking(fields: dict[str, Any]) -> bool:
    return any(
        value != {"type": "disabled"}
        if re.search("think|reason|effort", str(name), re.IGNORECASE)
        else isinstance(value, dict) and _may_ask_for_thinking(value)
        for name, value in fields.items()
    )


def _switch(off: dict[str, Any], on: dict[str, Any]) -> dict[str, Any]:
    """The quirks of a host that turns thinking on and off with a field of its own."""
    return {"thinking": {"off": off} | dict.fromkeys(EFFORTS, on), "efforts": SAME_EFFORTS}


def _chat(name: str, url: str, variable: str, **quirks: Any) -> Host:
    usual: dict[str, Any] = {
        "url_variables": (f"{variable}_BASE_URL",),
        "key_variables": (f"{variable}_API_KEY",),
        "fields": {"stream_options": {"include_usage": True}},
    }
    return Host(name=name, url=url, **usual | quirks)


def _local(name: str, port: int, variable: str, **quirks: Any) -> Host:
    return _chat(name, f"http://localhost:{port}/v1", variable, root="/v1", local=True, **quirks)


def _responses(host: Host) -> Host:
    return host.replace(
        name=f"{host.name}-responses",
        protocol="OpenAIResponses",
        effort_field="reasoning.effort",
        media=(*_IMAGES, "pdf", "pdf_url"),
    )


def _abroad(host: Host, name: str, url: str) -> Host:
    variable = f"{name.upper().replace('-', '_')}_BASE_URL"
    return host.replace(name=name, url=url, url_variables=(variable, *host.url_variables))


_IMAGES = ("image", "image_url")
_VIDEO = ("video", "video_url")
_TYPED_SWITCH = _switch({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}})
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
    lookalikes=r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)(:443)?",
    key_header="api-key",
    token_header="Authorization",
    limit_field="max_completion_tokens",
    media=(*_IMAGES, "audio"),
)
_DASHSCOPE = _chat(
    "dashscope",
    "https://dashscope.aliyuncs.com/compatible-mode/v1",
    "DASHSCOPE",
    domains=r"(dashscope-us|[\w.-]+\.(dashscope|maas))\.aliyuncs\.com",
    tool_fields={"parallel_tool_calls": True},
    thinking={"off": {"enable_thinking": False}}
    | {e: {"enable_thinking": True, "thinking_budget": n} for e, n in THINKING_BUDGETS.items()},
    effort_field="",
    choices=("auto", "none", "named"),
    forces_when=(None, "off"),
    overruns_when=(None, *EFFORTS),
    longest_reasoning=262_144,
    reasoning_field="thinking_budget",
    media=(*_IMAGES, "audio", "audio_url", *_VIDEO),
)
_MOONSHOT = _chat(
    "moonshot",
    "https://api.moonshot.cn/v1",
    "MOONSHOT",
    key_variables=("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY"),
    choices=("auto", "none"),
    call_fields={"reasoning_content": " "},  # an empty one counts as missing
    media=("image", "video"),
    **_TYPED_SWITCH | {"efforts": {}},
)
_ZHIPU = _chat(
    "zhipu",
    "https://open.bigmodel.cn/api/paas/v4",
    "ZHIPU",
    key_variables=("ZHIPU_API_KEY", "ZHIPUAI_API_KEY"),
    fields={},
    choices=("auto",),
    media=(*_IMAGES, *_VIDEO),
    **_TYPED_SWITCH | {"efforts": {}},
)
_MINIMAX = _chat(
    "minimax",
    "https://api.minimaxi.com/v1",
    "MINIMAX",
    choices=("auto", "none"),
    media=_IMAGES,
)

_TABLE = (
    _OPENAI,
    _OPENAI.replace(name="openai-chat"),
    _responses(_OPENAI),
    _AZURE,
    _responses(_AZURE),
    _DASHSCOPE,
    _abroad(_DASHSCOPE, "dashscope-intl", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
    _MOONSHOT,
    _abroad(_MOONSHOT, "moonshot-intl", "https://api.moonshot.ai/v1"),
    _ZHIPU,
    _abroad(_ZHIPU, "zai", "https://api.z.ai/api/paas/v4").replace(key_variables=("ZAI_API_KEY",)),
    _MINIMAX,
    _abroad(_MINIMAX, "minimax-intl", "https://api.minimax.io/v1"),
    _chat("xai", "https://api.x.ai/v1", "XAI", domains=r"[\w-]+\.api\.x\.ai", media=_IMAGES),
    _chat(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK",
        forces_when=("off",),
        call_fields={"reasoning_content": ""},
        media=_IMAGES,
        **_TYPED_SWITCH,
    ),
    _chat(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER",
        thinking={"off": {"reasoning": {"enabled": False}}},
        efforts=SAME_EFFORTS,
        effort_field="reasoning.effort",
        media=(*_IMAGES, "audio", "pdf", "pdf_url", *_VIDEO),
    ),
    _chat(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ",
        root="/openai/v1",
        limit_field="max_completion_tokens",
        fields={},
        media=_IMAGES,
    ),
    _chat(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL",
        call_id=r"[A-Za-z0-9]{9}",
        alternates=True,
        fields={},
        efforts={"off": "none"} | dict.fromkeys(EFFORTS, "high"),
        media=_IMAGES,
    ),
    _local(
        "ollama",
        11434,
        "OLLAMA",
        lookalikes=r".+:11434",
        choices=(),
        media=("image",),
        truncates=True,
    ),
    _local("vllm", 8000, "VLLM", media=(*_IMAGES, "audio", *_VIDEO), **_TEMPLATE_SWITCH),
    _local(
        "llama.cpp",
        8080,
        "LLAMA_CPP",
        choices=("auto", "none", "required"),
        media=(*_IMAGES, "audio"),
        **_TEMPLATE_SWITCH,
    ),
    Host(
        name="anthropic",
        protocol="Anthropic",
        url="https://api.anthropic.com",
        url_variables=("ANTHROPIC_BASE_URL",),
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        key_header="x-api-key",
        call_id=r"[A-Za-z0-9_-]{1,64}",
        media=(*_IMAGES, "pdf", "pdf_url"),
    ),
    Host(
        name="gemini",
        protocol="Gemini",
        url="https://generativelanguage.googleapis.com",
        url_variables=("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL"),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
    ),
    Host(
        name="vertex",
        protocol="VertexGemini",
        url_variables=("GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"),
        domains=r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
        key_variables=("VERTEX_API_KEY",),
        key_header="x-goog-api-key",
        token_header="Authorization",
        call_id=r"[A-Za-z0-9_-]{1,64}",
        media=("image", "pdf"),
        refused=("includeServerSideToolInvocations",),
    ),
    Host(
        name="bedrock",
        protocol="Bedrock",
        url_variables=("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"),
        domains=r"bedrock-runtime(-fips)?\.[a-z]+(-[a-z]+)+-\d\.amazonaws\.com(\.cn)?",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        call_id=r"[A-Za-z0-9_-]{1,64}",
        alternates=True,
        media=("image", "pdf"),
        forces_when=(),
    ),
)
HOSTS = {host.name: host for host in _TABLE}
_ALIASES = {
    "google": "gemini",
    "llamacpp": "llama.cpp",
    "moonshotai": "moonshot-intl",
    "responses": "openai-responses",
}


def find_host(provider: str) -> Host:
    """The host that a provider's name stands for."""
    name = provider.strip().lower()
    if host := HOSTS.get(_ALIASES.get(name, name)):
        return host
    raise InvalidInput(
        f"There is no provider {provider!r}. Use one of {', '.join(sorted(HOSTS))}, "
        "or turnlog.models.OpenAIChat(name, base_url=...) for any compatible server."
    )


def known_host(url: str, protocol: str) -> Host | None:
    """The host whose quirks apply at a base URL, if its address tells."""
    for host in _TABLE:
        there = not host.local and host.is_at(url)
        if host.protocol == protocol and (there or re.fullmatch(host.lookalikes, urlsplit(url)[1])):
            return host
    return None


def host_at(url: str | None, protocol: str) -> Host:
    """The host that a base URL belongs to. An unknown one gets the most widely known fields."""
    usual = next(host for host in _TABLE if host.protocol == protocol)
    if url is None:
        return usual
    return known_host(url, protocol) or usual.replace(limit_field="max_tokens")
