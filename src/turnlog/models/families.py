"""The table of model families: how each differs from the usual model of its host."""

import re
from typing import Any

from turnlog.models.hosts import EFFORTS, HOSTS, LEVELS, SAME_EFFORTS, Host


def _always(**efforts: str) -> dict[str, Any]:
    """A model that cannot stop thinking gets its lowest effort for `"off"`."""
    return {"thinking": {}, "efforts": {"off": "low"} | SAME_EFFORTS | efforts}


_ANY = ".*"
_NO_LEVELS: dict[str, Any] = {"thinks_when": ()}
_CAN_STOP: dict[str, Any] = {"hides_when": (None, *EFFORTS)}
_MISTRAL = r"(open-)?(mi[sx]|minis|magis|devs|codes|pix|vox)tral"
_OPEN_WEIGHTS = rf"q[wv]|deepseek|kimi|moonshot|glm|minimax|llama|gemma|{_MISTRAL}"
_CLAUDE_MEDIA = ("image", "pdf", "in_results")

# A pattern for the host, one for the start of the model's name, and the quirks. A name is read in
# lower case, after any `vendor/` or `region.vendor.`. Every row that matches applies, in order.
_TABLE: tuple[tuple[str, str, dict[str, Any]], ...] = (
    (_ANY, r"(chat)?gpt-[34]", _NO_LEVELS | {"refused": ("include",)}),
    (
        _ANY,
        r"o\d|gpt-[5-9]",
        _always() | {"samples_when": (), "limit_field": "max_completion_tokens"},
    ),
    (
        _ANY,
        r"(?!.*-(pro|chat|codex))(gpt-5\.\d|gpt-6-(sol|luna)|gpt-6\.1-terra)",
        _CAN_STOP | {"efforts": {"off": "none"} | SAME_EFFORTS, "samples_when": ("off",)},
    ),
    (_ANY, r"gpt-5\.\d-pro", _always(off="medium", low="medium")),
    (_ANY, r"gpt-5-(pro|search)|gpt-5(\.\d)?-chat|o1-mini", _NO_LEVELS),
    (_ANY, r"gpt-oss|gpt-(astra|sol)-latest|grok-4\.[5-9]|gemini-(2\.5-pro|[3-9])", _always()),
    (_ANY, r"glm-5\.[3-9]|kimi-k3", _always(medium="high")),
    (_ANY, r"minimax-m(2|3\.1)|kimi-k2(\.7|-thinking)", _NO_LEVELS),
    (_ANY, _MISTRAL, {"alternates": True, "call_id": r"[A-Za-z0-9]{9}"}),
    (_ANY, r"gemma", {"alternates": True}),
    (_ANY, r"deepseek-r1|qwq|(qwen|kimi).*-thinking|minimax-m2", {"opens_thought_when": LEVELS}),
    (_ANY, rf"(chat)?gpt-[34]|{_OPEN_WEIGHTS}", {"hides_when": ()}),
    (_ANY, r"(?!.*thinking)claude-([a-z]+-)?[34]", {"hides_when": EFFORTS}),
    (
        _ANY,
        r"claude-3(?![-.]7)|grok-.*non-reasoning|gemini-(1|2\.0(?!.*think))",
        {"hides_when": ()},
    ),
    (_ANY, r"gemini-2\.5-flash|grok-4\.3", _CAN_STOP),
    ("anthropic|vertex|bedrock", r"claude-(?!([a-z]+-)?\d)", _CAN_STOP),
    (_ANY, r"grok-(?!.*non-reasoning|2|3(?!-mini))", {"overruns_when": LEVELS}),
    (_ANY, r"grok-4\.3", {"overruns_when": (None, *EFFORTS)}),
    (_ANY, r".*(-search|-deep-research|:online)|sonar|compound", {"searches": True}),
    # A server at an unknown address has OpenAI's row.
    (
        "vllm|openai",
        r"qwen3\.[5-9]|glm-(4\.[7-9]|5)|(nvidia-)?nemotron-3",
        {"opens_thought_when": (None, *EFFORTS)},
    ),
    ("azure", _MISTRAL, {"limit_field": "max_tokens"}),
    ("vllm", _MISTRAL, {"thinking": {}, "efforts": HOSTS["mistral"].efforts}),
    ("mistral", r"mistral-large-(4|latest)", _always()),
    ("mistral", r"(zai-)?glm", _always(medium="high")),
    ("mistral", r"open-|(minis|devs|codes|pix|vox)tral|mistral-large-2", _NO_LEVELS),
    ("groq", r"llama|compound", _NO_LEVELS),
    ("groq", r"qwen3", {"thinks_when": ("off",)}),
    ("xai", r"grok-(4\.20|build-0|code)", _NO_LEVELS),
    ("xai", r"grok-3-mini", {"efforts": {"off": "low", "low": "low", "high": "high"}}),
    ("moonshot.*", r"kimi-(k2\.[5-9]|k[3-9])", {"samples_when": ()}),
    ("moonshot.*", r"moonshot-v1", _NO_LEVELS | {"call_fields": {}}),
    ("zhipu|zai", r"glm-(4\.[67]|5(\.\d)?)$", {"tool_fields": {"tool_stream": True}}),
    ("dashscope.*", r"qwen3\.[5-9]|qwen3-\d|qwen[4-9]|glm|deepseek-v4", {"forces_when": ("off",)}),
    (
        "dashscope.*",
        r"qwen(-|[12]|3-(max|coder|omni|vl-(plus|flash)))|.*-instruct|deepseek-v3",
        {"overruns_when": EFFORTS},
    ),
    ("dashscope.*", r"qwq|qvq|deepseek|minimax", {"reasoning_field": ""}),
    (
        "dashscope.*",
        r"qwq|qvq|.*-thinking|deepseek-r1|qwen3\.8-max",
        {"thinks_when": EFFORTS, "forces_when": (), "overruns_when": LEVELS},
    ),
    # DashScope caches from 1,024 tokens on, and its other models refuse content in parts.
    (
        "dashscope.*",
        r"qwen(3(\.\d)?)?-(coder-|vl-)?(plus|flash)$|qwen3(\.\d)?-max$",
        {"caches_from": 3000},
    ),
    ("openrouter", r"claude", {"caches_from": 0}),
    (
        "openrouter",
        r"claude-(fable|mythos|(opus|sonnet)-(latest|5[.-][5-9]|[6-9]))|gemini-flash-latest"
        r"|.*-thinking|deepseek-r1|qwen3\.8-(max|2)|muse-|step-|aion-|sonar-(deep|reasoning)"
        r"|grok-(build|latest|4\.20-multi)|glm-(flash-)?latest|mistral-large-4",
        _always(),
    ),
    ("openrouter", r"qwen3\.8-flash", {"forces_when": ("off",)}),
    ("vertex", r"claude", {"protocol": "VertexClaude"}),
    ("bedrock", r"claude", {"alternates": False, "forces_when": LEVELS, "media": _CLAUDE_MEDIA}),
    ("bedrock", r"claude-(?!3-(haiku|sonnet|opus|5-sonnet))", {"caches_from": 0}),
    (
        "bedrock",
        r"nova",
        _NO_LEVELS
        | {"alternates": False, "forces_when": LEVELS, "caches_from": 0}
        | {"media": ("image", "pdf", "video"), "hides_when": EFFORTS},
    ),
    ("bedrock", r"llama|r1|palmyra|command|jamba", _NO_LEVELS),
    ("bedrock", r"gpt-[5-9]|grok", {"effort_field": "reasoning.effort"}),
    ("bedrock", r"qwen", {"effort_field": "reasoning_config"}),
)


def for_model(host: Host, name: str) -> Host:
    """A host's row, with the quirks of the model that is called `name`."""
    bare = re.sub(r"^ft:|^([a-z-]+\.)+(?=[a-z])", "", name.lower().rpartition("/")[2])
    for hosts, names, quirks in _TABLE:
        if re.fullmatch(hosts, host.name) and re.match(names, bare):
            host = host.replace(**quirks)
    return host
