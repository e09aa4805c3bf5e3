"""The provider's side of the four wire protocols: reading a request and writing a reply."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]


class Line(NamedTuple):
    """One thing said in a request. `id` ties a `call` to its `result`."""

    kind: str  # user, assistant, image, call or result
    text: str = ""
    id: str = ""


class Call(NamedTuple):
    """A call that the mock makes, with its JSON arguments in pieces."""

    id: str
    name: str
    pieces: Sequence[str]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _data(event: Json) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


def _named(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


def _parts(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content: str | list[Json] | None) -> str:
    return "".join(part.get("text", "") for part in _parts(content))


def _said(role: str, content: str | list[Json] | None) -> Iterator[Line]:
    if role in ("user", "assistant"):
        if text := _text(content):
            yield Line(role, text)
        yield from (Line("image") for part in _parts(content) if "image" in part["type"])


def _read_chat(body: Json) -> Iterator[Line]:
    for message in body["messages"]:
        if message["role"] == "tool":
            yield Line("result", _text(message["content"]), message["tool_call_id"])
        yield from _said(message["role"], message.get("content"))
        for call in message.get("tool_calls") or ():
            yield Line("call", call["function"]["arguments"], call["id"])


def _write_chat(tokens: Sequence[str], calls: Sequence[Call], usage: int) -> Iterator[bytes]:
    head = {
        "id": f"chatcmpl-{calls[0].id if calls else usage}",
        "object": "chat.completion.chunk",
        "created": 1790000000,
        "model": "mock",
    }

    def chunk(delta: Json, finish: str | None = None) -> bytes:
        return _data(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    yield chunk({"role": "assistant", "content": ""})
    for token in tokens:
        yield chunk({"content": token})
    for index, call in enumerate(calls):
        function = {"name": call.name, "arguments": ""}
        opening = {"index": index, "id": call.id, "type": "function", "function": function}
        yield chunk({"tool_calls": [opening]})
        for piece in call.pieces:
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, "tool_calls" if calls else "stop")
    counts = {"prompt_tokens": usage, "completion_tokens": 20, "total_tokens": usage + 20}
    yield _data(head | {"choices": [], "usage": counts}) + b"data: [DONE]\n\n"


def _read_responses(body: Json) -> Iterator[Line]:
    for item in body["input"]:
        match item.get("type", "message"):
            case "message":
                yield from _said(item["role"], item["content"])
            case "function_call":
                yield Line("call", item["arguments"], item["call_id"])
            case "function_call_output":
                yield Line("result", _text(item["output"]), item["call_id"])


def _write_responses(tokens: Sequence[str], calls: Sequence[Call], usage: int) -> Iterator[bytes]:
    response = {"id": "resp_1", "object": "response", "model": "mock"}
    output: list[Json] = []

    def item(opening: Json, kind: str, pieces: Sequence[str], whole: Json) -> Iterator[bytes]:
        at = {"output_index": len(output)}
        yield _named("response.output_item.added", **at, item=opening)
        for piece in pieces:
            yield _named(kind, **at, item_id=opening["id"], content_index=0, delta=piece)
        output.append(opening | whole | {"status": "completed"})
        yield _named("response.output_item.done", **at, item=output[-1])

    yield _named("response.created", response=response | {"status": "in_progress", "output": []})
    if tokens:
        opening = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        whole = {"content": [{"type": "output_text", "text": "".join(tokens), "annotations": []}]}
        yield from item(opening, "response.output_text.delta", tokens, whole)
    for call in calls:
        opening = {"id": f"fc_{call.id}", "type": "function_call", "call_id": call.id}
        opening |= {"name": call.name, "arguments": ""}
        whole = {"arguments": "".join(call.pieces)}
        yield from item(opening, "response.function_call_arguments.delta", call.pieces, whole)
    counts = {"input_tokens": usage, "output_tokens": 20, "total_tokens": usage + 20}
    response |= {"status": "completed", "output": output, "usage": counts}
    yield _named("response.completed", response=response)


def _read_anthropic(body: Json) -> Iterator[Line]:
    for message in body["messages"]:
        for part in _parts(message["content"]):
            match part["type"]:
                case "tool_use":
                    yield Line("call", _json(part["input"]), part["id"])
                case "tool_result":
                    yield Line("result", _text(part["content"]), part["tool_use_id"])
                case _:
                    yield from _said(message["role"], [part])


def _write_anthropic(tokens: Sequence[str], calls: Sequence[Call], usage: int) -> Iterator[bytes]:
    def block(index: int, opening: Json, deltas: Iterator[Json]) -> Iterator[bytes]:
        yield _named("content_block_start", index=index, content_block=opening)
        for delta in deltas:
            yield _named("content_block_delta", index=index, delta=delta)
        yield _named("content_block_stop", index=index)

    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock"}
    counts = {"input_tokens": usage, "output_tokens": 1}
    yield _named("message_start", message=message | {"content": [], "usage": counts})
    if tokens:
        deltas = ({"type": "text_delta", "text": token} for token in tokens)
        yield from block(0, {"type": "text", "text": ""}, deltas)
    for index, call in enumerate(calls):
        deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in call.pieces)
        opening = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        yield from block(index, opening, deltas)
    stop = {"stop_reason": "tool_use" if calls else "end_turn"}
    yield _named("message_delta", delta=stop, usage={"output_tokens": 20})
    yield _named("message_stop")


def _read_gemini(body: Json) -> Iterator[Line]:
    for content in body["contents"]:
        for part in content["parts"]:
            match part:
                case {"functionCall": call}:
                    yield Line("call", _json(call["args"]), call.get("id", ""))
                case {"functionResponse": result}:
                    yield Line("result", _json(result["response"]), result.get("id", ""))
                case {"inlineData": _}:
                    yield Line("image")
                case {"text": text}:
                    yield Line("user" if content["role"] == "user" else "assistant", text)


def _write_gemini(tokens: Sequence[str], calls: Sequence[Call], usage: int) -> Iterator[bytes]:
    def chunk(part: Json, **more: str) -> bytes:
        candidate = {"content": {"role": "model", "parts": [part]}, "index": 0, **more}
        counts = {"promptTokenCount": usage, "candidatesTokenCount": 20}
        return _data({"candidates": [candidate], "usageMetadata": counts, "modelVersion": "mock"})

    for token in tokens:
        yield chunk({"text": token})
    for call in calls:
        args = msgspec.json.decode("".join(call.pieces))
        yield chunk({"functionCall": {"id": call.id, "name": call.name, "args": args}})
    yield chunk({"text": ""}, finishReason="STOP")


class Protocol(NamedTuple):
    """How to read a request's conversation, and how to write a reply as server-sent events."""

    read: Callable[[Json], Iterator[Line]]
    write: Callable[[Sequence[str], Sequence[Call], int], Iterator[bytes]]


BY_PATH = {
    "/chat/completions": Protocol(_read_chat, _write_chat),
    "/responses": Protocol(_read_responses, _write_responses),
    "/messages": Protocol(_read_anthropic, _write_anthropic),
    ":streamGenerateContent": Protocol(_read_gemini, _write_gemini),
}
