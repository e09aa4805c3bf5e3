"""A scripted reply, written out as the event stream of each protocol."""

import json
import struct
import zlib
from dataclasses import dataclass

USAGE = {"input": 100, "cached": 60, "output": 20, "reasoning": 5}


@dataclass(frozen=True)
class Call:
    """A tool call. `args` is a dict, or raw text."""

    name: str
    args: dict | str = ""
    id: str | None = None

    @property
    def text(self):
        return self.args if isinstance(self.args, str) else json.dumps(self.args)


@dataclass(frozen=True)
class Think:
    """Reasoning, signed in the protocol's way."""

    text: str


class Say:
    """A reply of text, `Think` and `Call` parts, sent `piece` characters at a time.

    `finish` is "stop", "length" or "filtered".
    """

    def __init__(self, *parts, finish="stop", piece=4):
        self.parts, self.finish, self.piece = parts, finish, piece

    def pieces(self, text):
        return [text[at : at + self.piece] for at in range(0, len(text), self.piece)]


def seal(protocol, model):
    """How every signature from this model begins."""
    return f"sig0{zlib.crc32(f'{protocol} {model}'.encode()):08x}"


def signature(request, before):
    """A signature that is bound to the prompt, the tools and the messages `before` it."""
    tools = request.body.get("tools") or request.body.get("toolConfig", {}).get("tools")
    prefix = json.dumps([request.body.get("system"), tools, before])
    prefix = prefix.replace(', {"cachePoint": {"type": "default"}}', "")
    return f"{seal(request.protocol, request.model)}{zlib.crc32(prefix.encode()):08x}"


def sse(*events, named=False):
    """Each event as a frame of its own."""
    return [
        (f"event: {event['type']}\n" if named else "").encode()
        + f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        for event in events
    ]


def chunk(finish=None, **delta):
    """One chunk of Chat Completions."""
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]}


def _chat(say, request):
    events, calls = [chunk(role="assistant", content="")], 0
    for part in say.parts:
        match part:
            case str():
                events += [chunk(content=piece) for piece in say.pieces(part)]
            case Think(text):
                events += [chunk(reasoning_content=piece) for piece in say.pieces(text)]
            case Call(name):
                call_id = part.id or f"call_{request.number}_{calls}"
                first = {"id": call_id, "type": "function", "function": {"name": name}}
                rest = [{"function": {"arguments": piece}} for piece in say.pieces(part.text)]
                events += [chunk(tool_calls=[{"index": calls} | d]) for d in [first, *rest]]
                calls += 1
    reasons = {"stop": "tool_calls" if calls else "stop", "filtered": "content_filter"}
    usage = {
        "prompt_tokens": USAGE["input"],
        "completion_tokens": USAGE["output"],
        "prompt_tokens_details": {"cached_tokens": USAGE["cached"]},
        "completion_tokens_details": {"reasoning_tokens": USAGE["reasoning"]},
    }
    end = chunk(reasons.get(say.finish, say.finish))
    return sse(*events, end, {"choices": [], "usage": usage}, "[DONE]")


def _responses(say, request):
    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    for index, part in enumerate(say.parts):
        suffix = f"{request.number}_{index}"
        match part:
            case str():
                item = {"type": "message", "id": f"msg_{suffix}", "role": "assistant"}
                whole = {"content": [{"type": "output_text", "text": part}], "phase": "commentary"}
                kind, text = "output_text", part
            case Think(text):
                item, kind = {"type": "reasoning", "id": f"rs_{suffix}"}, "reasoning_summary_text"
                summary = [{"type": "summary_text", "text": text}]
                whole = {"summary": summary, "encrypted_content": signature(request, None)}
            case Call(name):
                item = {"type": "function_call", "id": f"fc_{suffix}", "name": name}
                item["call_id"] = part.id or f"call_{suffix}"
                whole, kind, text = {"arguments": part.text}, "function_call_arguments", part.text
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item} | at)
        delta = {"type": f"response.{kind}.delta", "item_id": item["id"]} | at
        events += [delta | {"delta": piece} for piece in say.pieces(text)]
        events.append({"type": "response.output_item.done", "item": item | whole} | at)
    reason = {"length": "max_output_tokens", "filtered": "content_filter"}.get(say.finish)
    status = "incomplete" if reason else "completed"
    response = {"status": status, "incomplete_details": reason and {"reason": reason}}
    response["usage"] = {
        "input_tokens": USAGE["input"],
        "output_tokens": USAGE["output"],
        "input_tokens_details": {"cached_tokens": USAGE["cached"]},
        "output_tokens_details": {"reasoning_tokens": USAGE["reasoning"]},
    }
    return sse(*events, {"type": f"response.{status}", "response": response}, named=True)


def anthropic_events(blocks, stop_reason):
    """A whole Anthropic stream, from pairs of a block and its deltas."""
    usage = {"input_tokens": USAGE["input"] - USAGE["cached"], "output_tokens": 1}
    usage["cache_read_input_tokens"] = USAGE["cached"]
    events = [{"type": "message_start", "message": {"usage": usage}}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": USAGE["output"]}
    usage["output_tokens_details"] = {"thinking_tokens": USAGE["reasoning"]}
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}
    return sse(*events, end, {"type": "message_stop"}, named=True)


def _anthropic(say, request):
    blocks, reason = [], "end_turn"
    for index, part in enumerate(say.parts):
        match part:
            case str():
                deltas = [{"type": "text_delta", "text": piece} for piece in say.pieces(part)]
                blocks.append(({"type": "text", "text": ""}, deltas))
            case Think(text):
                deltas = [{"type": "thinking_delta", "thinking": p} for p in say.pieces(text)]
                signed = signature(request, request.body["messages"])
                deltas.append({"type": "signature_delta", "signature": signed})
                blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
            case Call(name):
                call_id = part.id or f"toolu_{request.number}_{index}"
                pieces = say.pieces(part.text)
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces]
                block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                blocks, reason = [*blocks, (block, deltas)], "tool_use"
    reasons = {"stop": reason, "length": "max_tokens", "filtered": "refusal"}
    return anthropic_events(blocks, reasons[say.finish])


def _gemini(say, request):
    parts, signed = [], {"thoughtSignature": signature(request, None)}
    for part in say.parts:
        match part:
            case str():
                parts += [{"text": piece} for piece in say.pieces(part)]
            case Think(text):
                parts += [{"text": piece, "thought": True} for piece in say.pieces(text)]
            case Call(name, args, call_id):
                # Gemini sends arguments parsed, so it has no way to send broken ones.
                call = {"name": name, "args": args if isinstance(args, dict) else {}}
                parts.append({"functionCall": call | ({"id": call_id} if call_id else {})} | signed)
                signed = {}
    parts.append({"text": ""} | signed)
    events = [{"candidates": [{"content": {"role": "model", "parts": [p]}}]} for p in parts]
    reasons = {"stop": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"}
    events[-1]["candidates"][0]["finishReason"] = reasons[say.finish]
    events[-1]["usageMetadata"] = {
        "promptTokenCount": USAGE["input"],
        "cachedContentTokenCount": USAGE["cached"],
        "candidatesTokenCount": USAGE["output"] - USAGE["reasoning"],
        "thoughtsTokenCount": USAGE["reasoning"],
    }
    return [frame.replace(b"\n", b"\r\n") for frame in sse(*events)]


def aws_frame(name, payload, kind="event"):
    """One frame of AWS's event stream. `kind` is "event" or "exception"."""
    headers = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    block = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in headers.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(block) + len(data), len(block))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + block + data
    return frame + struct.pack(">I", zlib.crc32(frame))


def _bedrock(say, request):
    events, reason = [("messageStart", {"role": "assistant"})], "end_turn"
    for index, part in enumerate(say.parts):
        at = {"contentBlockIndex": index}
        match part:
            case str():
                deltas = [{"text": piece} for piece in say.pieces(part)]
            case Think(text):
                signed = {"signature": signature(request, request.body["messages"])}
                pieces = [*({"text": piece} for piece in say.pieces(text)), signed]
                deltas = [{"reasoningContent": piece} for piece in pieces]
            case Call(name):
                call = {"name": name, "toolUseId": part.id or f"tooluse_{request.number}_{index}"}
                events.append(("contentBlockStart", at | {"start": {"toolUse": call}}))
                deltas = [{"toolUse": {"input": piece}} for piece in say.pieces(part.text)]
                reason = "tool_use"
        events += [("contentBlockDelta", at | {"delta": delta}) for delta in deltas]
        events.append(("contentBlockStop", at))
    reasons = {"stop": reason, "length": "max_tokens", "filtered": "content_filtered"}
    usage = {"inputTokens": USAGE["input"] - USAGE["cached"], "outputTokens": USAGE["output"]}
    events.append(("messageStop", {"stopReason": reasons[say.finish]}))
    events.append(("metadata", {"usage": usage | {"cacheReadInputTokens": USAGE["cached"]}}))
    return [aws_frame(*event) for event in events]


def frames(say, request):
    """The frames of `say` in the protocol of `request`."""
    writers = {
        "chat": _chat,
        "responses": _responses,
        "anthropic": _anthropic,
        "gemini": _gemini,
        "bedrock": _bedrock,
    }
    return writers[request.protocol](say, request)
