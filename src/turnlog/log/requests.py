"""What the model saw: each request, rebuilt from a log."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from turnlog.log.static import Static
from turnlog.models.logged import LoggedRequest
from turnlog.models.protocol import Settings, ToolSpec
from turnlog.session.entries import Began, Entry, Replied, Spent
from turnlog.session.fold import apply
from turnlog.session.messages import Message, Usage
from turnlog.session.sent import AS_BEFORE, NO_PROMPT, Prompt, Sent
from turnlog.session.state import State

ADDED = Message.user("[A middleware put a message here. The log does not keep it.]")


def rebuild(
    entries: Sequence[Entry], statics: Mapping[str, Static], turn: int | None = None
) -> Iterator[LoggedRequest]:
    """The requests of a log, or of one of its turns."""
    records = {n: sent for n, entry in enumerate(entries) if (sent := _record_in(entry))}
    sent_after = {n - sent.ago for n, sent in records.items()}
    charges = {c.at: c for e in entries if isinstance(e, Spent) for c in e.usage.charges}
    state, shown = State(), {}
    for n, entry in enumerate(entries):
        if n in sent_after and (turn is None or turn - state.turn.number in (0, 1)):
            shown[n] = state.messages.copy()
        apply(state, entry)
        if n not in records or turn not in (None, state.turn.number):
            continue
        sent = records[n]
        if isinstance(entry, Replied):
            started_at, usage, reply_id = entry.usage.charges[0].at, entry.usage, entry.message.id
        else:
            started_at, reply_id = sent.started_at or entry.at, None
            usage = Usage.of([charges[started_at]] if started_at in charges else [])
        prompt = state.prompts.get(sent.purpose, NO_PROMPT)
        yield LoggedRequest(
            turn=state.turn.number,
            purpose=sent.purpose,
            started_at=started_at,
            ended_at=entry.at,
            outcome=sent.outcome,
            failed_attempts=list(sent.failures),
            usage=usage,
            reply_id=reply_id,
            **_preamble(prompt, statics),
            **_edited(shown.get(n - sent.ago, []), prompt),
        )


def last_step(entries: Sequence[Entry], statics: Mapping[str, Static]) -> LoggedRequest | None:
    """The request that gave a log's latest reply."""
    turn = replied_in = 0
    for entry in entries:
        turn = entry.turn if isinstance(entry, Began) else turn
        replied_in = turn if isinstance(entry, Replied) else replied_in
    steps = [each for each in rebuild(entries, statics, replied_in) if each.reply_id]
    return steps[-1] if steps else None


def _record_in(entry: Entry) -> Sent | None:
    """A reply with a charge and no record was asked for as before. turnlog 0.1 wrote neither."""
    if isinstance(entry, Replied):
        return (entry.sent or AS_BEFORE) if entry.usage.charges else None
    return entry.sent if isinstance(entry, Spent) else None


def _preamble(prompt: Prompt, statics: Mapping[str, Static]) -> dict[str, Any]:
    static, system = statics.get(prompt.static, Static()), prompt.system
    if prompt.place >= 0:
        system = system[: prompt.place] + static.instructions + system[prompt.place :]
    runs = (
        [item] if isinstance(item, dict) else static.tools[slice(*item)] for item in prompt.tools
    )
    return {
        "model": prompt.model,
        "system": system,
        "tools": [msgspec.convert(spec, ToolSpec) for run in runs for spec in run],
        "settings": msgspec.convert(prompt.settings, Settings),
        "complete": not prompt.static or prompt.static in statics,
    }


def _edited(logged: list[Message], prompt: Prompt) -> dict[str, Any]:
    messages: list[Message] = []
    places: dict[str, list[int]] = {"changed": [], "added": []}
    taken = removed = 0
    for kind, place, count in prompt.edits:
        messages += logged[taken:place]
        taken = place if kind == "added" else place + count
        if kind == "removed":
            removed += count
        else:
            places[kind] += range(len(messages), len(messages) + count)
            messages += [ADDED] * count if kind == "added" else logged[place:taken]
    return {"messages": messages + logged[taken:], "removed": removed, **places}
