"""What each host, and each family of models, refuses beyond its protocol's rules.

These are written from the vendors' documents and from public bug reports, apart from the tables
that they test.
"""

import re
from itertools import pairwise

from tests.models.rules import need

_NO_EFFORT = r"gpt-4|grok-4\.20|llama-3|codestral|minimax-m2|kimi-k2\.7"
_EFFORTS = {
    r"o3|gpt-6(-astra|\.1-sol|\.[23]-)|gpt-oss|grok-4\.7|mistral-large": "low medium high",
    r"gpt-5(-mini)?$": "minimal low medium high",
    r"gpt-5\.4-pro": "medium high xhigh",
    r"glm-5\.3|kimi-k3": "low high max",
    r"mistral-small": "none high",
}
_PARTS = {
    "azure": {"text", "image_url", "input_audio"},
    "dashscope": {"text", "image_url", "input_audio", "video_url"},
    "moonshot": {"text", "image_url", "video_url"},
    "zhipu": {"text", "image_url", "video_url"},
} | {name: {"text", "image_url"} for name in ("groq", "minimax", "mistral", "ollama", "xai")}


def enforce_host(host, request):
    if host is None or request.protocol not in ("chat", "responses"):
        return
    body, name = request.body, request.model.lower().rpartition("/")[2]
    _reasoning(body, name)
    if request.protocol == "chat":
        _messages(host, body["messages"], name)
        _fields(host, body, name)
        need(b'"$ref"' not in request.raw or host == "openai", "a reference in a schema")


def _reasoning(body, name):
    asked = body.get("reasoning", {})
    effort = body.get("reasoning_effort") or asked.get("effort")
    need(not (effort and re.match(_NO_EFFORT, name)), f"{name} takes no effort")
    off = asked.get("enabled") is False or body.get("thinking") == {"type": "disabled"}
    for names, efforts in _EFFORTS.items():
        if re.match(names, name):
            need(effort in (None, *efforts.split()), f"{name} does not take the effort {effort}")
            need(not off or "none" in efforts, f"reasoning is mandatory for {name}")
    if re.match(r"o3|gpt-[56]", name):
        need("temperature" not in body or effort == "none", "temperature while reasoning")
        need("max_tokens" not in body, "max_tokens for a reasoning model")
    need("include" not in body or not name.startswith("gpt-4"), "no encrypted reasoning")


def _messages(host, messages, name):
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if host == "mistral" or re.match("mistral|gemma", name):
        need(roles[0] == "user", "the first message must be the user's")
        for pair in pairwise(roles):
            wrong = pair == ("tool", "user") or pair[0] == pair[1] != "tool"
            need(not wrong, f"Unexpected role {pair[1]!r} after role {pair[0]!r}")
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            need(part["type"] in _PARTS.get(host, [part["type"]]), f"a {part['type']} part")
            if host == "dashscope" and (audio := part.get("input_audio")):
                need(audio["data"].startswith(("data:", "http")), "audio that is no URL")
            if host in ("moonshot", "ollama") and (image := part.get("image_url")):
                need(image["url"].startswith("data:"), "an image by its address")
        if message.get("tool_calls") and name.startswith("kimi"):
            need(host != "moonshot" or message.get("reasoning_content"), "no reasoning_content")


def _fields(host, body, name):
    choice = body.get("tool_choice", "auto")
    forced = choice not in ("auto", "none")
    match host:
        case "dashscope":
            need(not {"reasoning_effort", "max_completion_tokens"} & body.keys(), "OpenAI's fields")
            thinks = body.get("enable_thinking", bool(re.match(r"qwen3\.5|qwq", name)))
            need(choice != "required" and not (forced and thinks), "a forced call")
            need(thinks or not name.startswith("qwq"), "enable_thinking is restricted to True")
        case "moonshot":
            need(not forced and "temperature" not in body, "a forced call, or a temperature")
        case "zhipu":
            need(choice == "auto" and "max_completion_tokens" not in body, "an unknown choice")
        case "mistral" | "groq":
            need("stream_options" not in body, "Extra inputs are not permitted")
