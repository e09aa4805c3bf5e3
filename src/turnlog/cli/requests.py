"""Prints a session's requests. What one has in common with the one before is not repeated."""

from collections.abc import Sequence

import click
import msgspec

from turnlog import LoggedRequest, Media, Message, Settings, result_text
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, one_line


def print_requests(requests: Sequence[LoggedRequest], as_json: bool) -> None:
    """Print them for a person, or each one whole as JSON."""
    if as_json:
        documents = [msgspec.structs.asdict(r) | {"usage": r.usage.tokens} for r in requests]
        click.echo(json_text(documents, indent=2))
        return
    if not requests:
        click.echo("No requests are stored. Imported turns and those of 0.1 have none.", err=True)
    screen, latest = Screen(), dict[str, LoggedRequest]()
    for request in requests:
        _heading(screen, request)
        _preamble(screen, request, latest.get(request.purpose))
        _messages(screen, request, latest.get(request.purpose))
        latest[request.purpose] = request
        screen.line()


def _heading(screen: Screen, request: LoggedRequest) -> None:
    seconds, usage = request.ended_at - request.started_at, request.usage
    facts = f"turn {request.turn}, {request.purpose}, {request.model}: {request.outcome}"
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    screen.line(one_line(f"── {facts} after {seconds:.2f} s, {tokens} ──"), "bold")
    for attempt in request.failed_attempts:
        why = attempt.kind + (f" ({attempt.status})" if attempt.status else "")
        seconds = attempt.ended_at - attempt.started_at
        screen.line(one_line(f"! {attempt.model} failed after {seconds:.2f} s: {why}"), "yellow")
    if not request.complete:
        screen.line("! the store has lost the agent's instructions and tools", "yellow")


def _preamble(screen: Screen, request: LoggedRequest, before: LoggedRequest | None) -> None:
    if before and before.system == request.system != "":
        screen.line("as before", "dim", "system")
    elif request.system:
        screen.line(request.system, margin="system")
    tools = [json_text(tool) for tool in request.tools]
    if before and tools and tools == [json_text(tool) for tool in before.tools]:
        screen.line("as before", "dim", "tools")
    else:
        for tool in tools:
            screen.line(tool, margin="tool")
    if request.settings != Settings():
        screen.line(json_text(request.settings), margin="settings")


def _messages(screen: Screen, request: LoggedRequest, before: LoggedRequest | None) -> None:
    pairs = zip(before.messages if before else (), request.messages, strict=False)
    shared = [*(old == new for old, new in pairs), False].index(False)
    if shared:
        screen.line(f"the first {shared} as before", "dim", "messages")
    for message in request.messages[shared:]:
        screen.line(_text(message), margin=message.role)
    for verb, places in ("rewrote", request.changed), ("added", request.added):
        if places:
            numbers = ", ".join(str(place + 1) for place in places)
            screen.line(f"! a middleware {verb} message {numbers}", "yellow")
    if request.removed:
        screen.line(f"! a middleware left out {request.removed} of the log's messages", "yellow")


def _text(message: Message) -> str:
    media = [f"[{block.mime_type}]" for block in message.content if isinstance(block, Media)]
    calls = [f"{call.name}({call.arguments})" for call in message.calls]
    results = [f"{result.name}: {result_text(result)}" for result in message.results]
    return "\n".join(filter(None, [message.text, *media, *calls, *results]))
