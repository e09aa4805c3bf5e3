"""Each vendor's rules on pairing and order. A request that breaks one gets a 400 from the mock."""

import json
import re

from tests.models.streams import seal, signature

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class Refusal(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Refusal(message)


def enforce(request):
    own = seal(request.protocol, request.model)
    foreign = set(re.findall(r"sig0[0-9a-f]{8}", request.raw.decode())) - {own}
    need(not foreign, "a signature of another model")
    rules = {
        "chat": _chat,
        "responses": _responses,
        "anthropic": _anthropic,
        "gemini": _gemini,
        "bedrock": _bedrock,
    }
    rules[request.protocol](request)


def _tool(name, schema):
    need(NAME.fullmatch(name), f"the tool name {name!r} is invalid")
    need(schema.get("type") == "object", "a schema must be an object")
    need(not {"anyOf", "oneOf", "allOf", "$ref"} & schema.keys(), "a union at a schema's root")


def _call(name, arguments):
    need(NAME.fullmatch(name), f"the called name {name!r} is invalid")
    try:
        args = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        args = None
    need(isinstance(args, dict), f"the arguments {arguments!r} are not a JSON object")


def _unique(ids):
    need(all(ids) and len(set(ids)) == len(ids), f"call ids must be unique: {ids}")


def _alternate(turns, assistant):
    roles = [turn["role"] for turn in turns]
    need(roles == (["user", assistant] * len(roles))[: len(roles)], f"bad order of roles: {roles}")


def _is_text(content):
    return isinstance(content, str) or all(part["type"] == "text" for part in content)


def _chat(request):
    body, open_calls, ids = request.body, [], []
    need(body.get("tools", True), "tools must not be empty")
    need("tools" in body or not {"tool_choice", "parallel_tool_calls"} & body.keys(), "no tools")
    for tool in body.get("tools", ()):
        _tool(tool["function"]["name"], tool["function"]["parameters"])
    for index, message in enumerate(body["messages"]):
        role = message["role"]
        need("content" in message, "content is missing")
        need(role != "system" or index == 0, "a system message that is not the first")
        if role == "tool":
            need(open_calls[:1] == [message["tool_call_id"]], "a result that follows no call")
            need(_is_text(message["content"]), "a tool message holds only text")
            del open_calls[0]
            continue
        need(not open_calls, f"calls without results: {open_calls}")
        need(message["content"] or message.get("tool_calls"), f"an empty {role} message")
        for call in message.get("tool_calls", ()):
            _call(call["function"]["name"], call["function"]["arguments"])
            open_calls.append(call["id"])
            ids.append(call["id"])
    _unique(ids)
    need(not open_calls, f"calls without results: {open_calls}")
    need(body["messages"][-1]["role"] in ("user", "tool"), "the last message must not be a reply")


def _responses(request):
    items, open_calls, ids, reasoned = request.body["input"], [], [], False
    for tool in request.body.get("tools", ()):
        if tool["type"] == "function":
            _tool(tool["name"], tool["parameters"])
    for item, following in zip(items, [*items[1:], {}], strict=True):
        match item.get("type"):
            case "reasoning":
                kept = item.get("encrypted_content") or item.get("content")
                need(kept, "nothing is stored under a reasoning id")
                need(following.get("id"), "reasoning without the item that followed it")
                reasoned = True
            case "function_call":
                _call(item["name"], item["arguments"])
                need(reasoned or "id" not in item, "a call without its reasoning")
                open_calls.append(item["call_id"])
                ids.append(item["call_id"])
            case "function_call_output":
                need(open_calls[:1] == [item["call_id"]], "an output that follows no call")
                del open_calls[0]
                reasoned = False
            case _ if item.get("role") == "user":
                need(not open_calls, f"calls without outputs: {open_calls}")
                reasoned = False
    _unique(ids)
    need(not open_calls, f"calls without outputs: {open_calls}")


def _anthropic(request):
    body, open_calls, ids = request.body, [], []
    messages = body["messages"]
    version = request.headers.get("anthropic-version") or body.get("anthropic_version")
    need(version, "the version is missing")
    need(request.raw.count(b'"cache_control"') <= 4, "too many cache marks")
    need(body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "budget too large")
    for tool in body.get("tools", ()):
        if "type" not in tool:
            _tool(tool["name"], tool["input_schema"])
    _alternate(messages, "assistant")
    for index, message in enumerate(messages):
        blocks = message["content"]
        need(blocks, "an empty message")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        leading = [block.get("tool_use_id") for block in blocks[: len(results)]]
        need(results == leading == open_calls, f"{results} must come first and match {open_calls}")
        need("thinking" not in blocks[-1]["type"], "a message cannot end with thinking")
        for block in blocks:
            _anthropic_block(block, request, index)
        open_calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        ids += open_calls
        ran = {block.get("tool_use_id") for block in blocks}
        paused = [b for b in blocks if b["type"] == "server_tool_use" and b["id"] not in ran]
        need(not paused or message is messages[-1], "a server tool's call without its result")
    _unique(ids)
    need(not ids or body.get("tools"), "calls in the history, but no tools")
    need(paused or messages[-1]["role"] == "user", "the last message must be the user's")


def _bedrock(request):
    body, open_calls, ids, documents = request.body, [], [], []
    messages, tools = body["messages"], body.get("toolConfig", {}).get("tools", ())
    lenient = re.search("claude|nova", request.model)
    need(request.raw.count(b'"cachePoint"') <= (4 if lenient else 0), "too many cache points")
    for spec in [tool["toolSpec"] for tool in tools if "toolSpec" in tool]:
        _tool(spec["name"], spec["inputSchema"]["json"])
    _alternate(messages, "assistant")
    need(messages[-1]["role"] == "user", "the last message must be the user's")
    for index, message in enumerate(messages):
        blocks = [block for block in message["content"] if "cachePoint" not in block]
        need(blocks, "an empty message")
        kinds = {kind for block in blocks for kind in block}
        results = [b["toolResult"] for b in blocks if "toolResult" in b and index % 2 == 0]
        answered = [result["toolUseId"] for result in results]
        leading = [b.get("toolResult", {}).get("toolUseId") for b in blocks[: len(results)]]
        need(answered == leading == open_calls, f"{answered} must come first, as {open_calls}")
        beside = {"text", "image"} if lenient else set()
        need(not results or kinds <= {"toolResult", *beside}, f"{kinds} in one message")
        need("document" not in kinds or "text" in kinds, "a document without text")
        need("reasoningContent" not in blocks[-1], "a message cannot end with thinking")
        need(all(result["content"] for result in results), "an empty result")
        for block in [*blocks, *(inner for result in results for inner in result["content"])]:
            need(block.get("text", "?").strip(), "a blank text block")
            documents += [block["document"]["name"]] if "document" in block else []
            if thought := block.get("reasoningContent", {}).get("reasoningText"):
                _anthropic_block({"type": "thinking"} | thought, request, index)
        calls = [b["toolUse"] for b in blocks if "toolUse" in b and "type" not in b["toolUse"]]
        for call in calls:
            _call(call["name"], call["input"])
        open_calls = [call["toolUseId"] for call in calls]
        ids += open_calls
    _unique(ids)
    _unique(documents)
    need(all(re.fullmatch(r"( ?[A-Za-z0-9()\[\]-])+", name) for name in documents), documents)
    need(not ids or tools, "calls in the history, but no toolConfig")


def _anthropic_block(block, request, index):
    match block["type"]:
        case "text":
            need(block["text"].strip(), "a blank text block")
        case "tool_use":
            _call(block["name"], block["input"])
            need(re.fullmatch(r"[\w-]+", block["id"]), f"the id {block['id']!r} is invalid")
        case "thinking":
            need(block["signature"], "thinking without a signature")
            if block["signature"].startswith("sig0") and "-4-" not in request.model:
                bound = block["signature"] == signature(request, request.body["messages"][:index])
                need(bound, "The block is bound to a different conversation")


def _gemini(request):
    contents, open_calls, ids = request.body["contents"], [], []
    for tool in request.body.get("tools", ()):
        for declared in tool.get("functionDeclarations", ()):
            _tool(declared["name"], declared["parametersJsonSchema"])
    _alternate(contents, "model")
    need(contents[-1]["role"] == "user", "the last turn must be the user's")
    for content in contents:
        parts = content["parts"]
        need(any(part.get("text") != "" for part in parts), "an empty turn")
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        answered = [(response["name"], response.get("id")) for response in responses]
        need(answered == open_calls, f"{answered} must match {open_calls}")
        calls = [part for part in parts if "functionCall" in part]
        need(not calls or calls[0].get("thoughtSignature"), "a first call without a signature")
        open_calls = [(c["functionCall"]["name"], c["functionCall"].get("id")) for c in calls]
        ids += [call_id for _, call_id in open_calls if call_id]
        for call in calls:
            _call(call["functionCall"]["name"], call["functionCall"]["args"])
    _unique(ids)
