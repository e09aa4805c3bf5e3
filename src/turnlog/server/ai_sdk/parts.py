"""Turnlog's messages, calls and waits as the parts of a `UIMessage`."""

from base64 import b64encode
from collections.abc import Iterator

from turnlog import Deny, Media, Message, Pending, Provide, Source
from turnlog.server.wire import Json, outcome_text, present
from turnlog.session.conversation import CallItem, EndItem, WaitItem, reasoning_of

QUESTION = "tool-turnlog.wait"  # no tool's name has a dot


def key_of(part: Json) -> str | None:
    """What tells a part from all others. A client keeps the fields that it is made from."""
    match part:
        case {"toolCallId": str(id)}:
            return f"tool:{id}"
        case {"type": str(type), "providerMetadata": {"turnlog": {"id": str(id)}}}:
            return f"{type}:{id}"
        case {"type": "data-wait", "id": str(id)}:
            return f"wait:{id}"
        case {"type": "data-limit", "id": str(id)}:
            return f"limit:{id}"
    return None


def prose(type: str, message_id: str, text: str) -> Json:
    """Text or reasoning."""
    return {"type": type, "text": text, "state": "done", **_tag(message_id)}


def message_parts(message: Message) -> Iterator[Json]:
    """All of a message but its calls. Text comes even if it is empty, since it may once not be."""
    if thinking := reasoning_of(message):
        yield prose("reasoning", message.id, thinking)
    yield prose("text", message.id, message.text)
    yield from files(message.id, [block for block in message.content if type(block) is Media])
    for n, source in enumerate(message.sources if message.text else ()):
        yield _source(f"{message.id}:{n}", source)


def files(owner: str, media: list[Media]) -> Iterator[Json]:
    """The media of a message, or of a call's result."""
    for n, each in enumerate(media):
        url = each.url or f"data:{each.mime_type};base64,{b64encode(each.data or b'').decode()}"
        fields = present(type="file", mediaType=each.mime_type, url=url, filename=each.name)
        yield fields | _tag(f"{owner}:{n}")


def call_part(call: CallItem, asked: WaitItem | None) -> Json:
    """A call, with the latest of its waits that the caller answers on the call itself.

    `providerExecuted` is false only while the client owes a result. That is what makes the client
    call `onToolCall`, and what keeps it from sending a result again once we have it.
    """
    result = call.result
    args = asked.wait.args if asked else call.args or {}
    part = _tool(f"tool-{call.name}", call.call_id, args, asked)
    if result is None:
        return part
    if result.edited_args is not None:
        part["input"] = result.edited_args
    if result.status == "ok":
        return part | {"state": "output-available", "output": result.output}
    if result.status == "denied" and part.get("approval", {}).get("approved") is False:
        return part | {"state": "output-denied"}
    return part | {"state": "output-error", "errorText": outcome_text(result)}


def question_part(item: WaitItem) -> Json:
    """A wait that no call's part can carry, as a tool of its own for the client to answer."""
    wait = item.wait
    asked = _about(wait) | present(args=wait.args, schema=wait.schema)
    part = _tool(QUESTION, item.id, asked, item)
    match item.answer:
        case None if item.status == "open":
            return part
        case None:
            return part | {"state": "output-error", "errorText": "It was not answered."}
        case Deny() if wait.kind == "approval":
            return part | {"state": "output-denied"}
        case Deny():
            return part | {"state": "output-error", "errorText": "It was declined."}
    output = item.answer.output if isinstance(item.answer, Provide) else None
    return part | {"state": "output-available", "output": output}


def asks(part: Json) -> bool:
    """Whether a part has the client run a tool, or its user answer."""
    match part:
        case {"type": "data-wait", "data": {"status": "open", "answerable": True}}:
            return True
    return part.get("state") == "approval-requested" or is_handed_over(part)


def is_handed_over(part: Json) -> bool:
    """Whether a part makes the client call `onToolCall`."""
    return part.get("providerExecuted") is False


def askings_of(part: Json) -> int:
    """How often a client has been handed this question. Any other part gives 0."""
    match part:
        case {"callProviderMetadata": {"turnlog": {"askings": int(count)}}}:
            return count
        case {"type": type, "input": {"kind": "input"}} if type == QUESTION:
            return 1
    return 0


def asked_again(part: Json) -> Json:
    """The field in which a client keeps that count, for the next time."""
    return {"callProviderMetadata": {"turnlog": {"askings": askings_of(part) + 1}}}


def wait_part(item: WaitItem, answerable: bool) -> Json:
    """Why a call waits, and for whom."""
    data = _about(item.wait) | {"status": item.status, "answerable": answerable}
    return {"type": "data-wait", "id": item.id, "data": data}


def limit_part(item: EndItem) -> Json:
    """Which limit has ended a turn."""
    return {"type": "data-limit", "id": item.id, "data": present(reason=item.result.stop_reason)}


def _tool(type: str, id: str, args: Json, asked: WaitItem | None) -> Json:
    part: Json = {"type": type, "toolCallId": id, "input": args, "state": "input-available"}
    part["providerExecuted"] = True
    if asked is None or asked.status == "closed":
        return part
    if asked.wait.kind != "approval":
        return part | {"providerExecuted": asked.status != "open"}
    approval = present(id=asked.wait.id, requestReason=asked.wait.reason)
    if asked.status == "open":
        return part | {"state": "approval-requested", "approval": approval}
    if isinstance(asked.answer, Deny):
        return part | {"approval": approval | {"approved": False}}
    return part


def _about(wait: Pending) -> Json:
    return present(
        kind=wait.kind,
        toolCallId=wait.call_id,
        toolName=wait.name,
        reason=wait.reason,
        role=wait.role,
    )


def _source(id: str, source: Source) -> Json:
    fields = {"sourceId": source.id or id, **_tag(id, text=source.text or None)}
    if (source.url or "").startswith(("https://", "http://")):  # a page will make a link of it
        return present(type="source-url", url=source.url, title=source.title, **fields)
    title = source.title or source.url or source.id
    return {"type": "source-document", "mediaType": "text/plain", "title": title, **fields}


def _tag(id: str, text: str | None = None) -> Json:
    return {"providerMetadata": {"turnlog": present(id=id, text=text)}}
