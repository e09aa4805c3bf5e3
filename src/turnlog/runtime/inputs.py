"""What callers hand in, checked and put in the form that a log holds."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import TypeVar

import msgspec

from turnlog.errors import InvalidAnswer, InvalidInput
from turnlog.session.answers import Answer, Approve, Provide, Resolve
from turnlog.session.entries import Scheduled
from turnlog.session.messages import Media, Message, Role, Text, new_id
from turnlog.session.text import valid, valid_text
from turnlog.stores.protocol import Key
from turnlog.tools.output import as_json, split_output

R = TypeVar("R")

MAX_NAME = 4096

Time = float | date | str


def name_of(what: str, value: object) -> str:
    """A user, a session or an idempotency key: any Unicode text, and nothing else."""
    if not isinstance(value, str) or valid_text(value) != value:
        raise InvalidInput(f"`{what}` must be Unicode text, not {value!r:.80}.")
    if len(value) > MAX_NAME:
        raise InvalidInput(f"`{what}` has {len(value):,} characters; the limit is {MAX_NAME:,}.")
    return valid_text(value)


def key_of(user: object, session: object, child: str | None = None) -> Key:
    """The key of a session's log, or of the log of the sub-agent that ran for the call `child`."""
    if child is not None and not is_call_id(child):
        raise InvalidInput(f"{child!r:.80} is not the id of a call.")
    return Key(name_of("user", user), name_of("session", session), child or "")


def labels_of(labels: object) -> dict[str, str]:
    """Labels as they are stored: names and values are text. A whole number becomes its digits."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise InvalidInput(f"Labels are a dict, such as {{'tenant': 'acme'}}, not {labels!r:.80}.")
    checked = {}
    for name, value in labels.items():
        if not name_of("label", name) or ":" in name or "=" in name:
            raise InvalidInput(f"A label's name cannot be empty or hold : or =; got {name!r:.80}.")
        checked[name] = name_of(f"label {name:.80}", str(value) if type(value) is int else value)
    return checked


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Labels from text of the form `name:value` or `name=value`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        if not (parts := re.fullmatch(r"([^:=]+)[:=](.*)", pair, re.DOTALL)):
            raise InvalidInput(f"A label is written name:value, not {pair!r:.80}.")
        if labels.setdefault(parts[1], parts[2]) != parts[2]:
            raise InvalidInput(
                f"The label {parts[1]!r:.80} is given twice, but can have only one value."
            )
    return labels


def time_of(what: str, value: object) -> float | None:
    """Unix seconds, from a number, a datetime, a date or ISO text. With no zone, it is UTC."""
    if value is None:
        return None
    with suppress(ValueError, OverflowError):
        moment = value
        if isinstance(moment, str):
            is_number = moment.replace(".", "", 1).isdecimal()
            moment = float(moment) if is_number else datetime.fromisoformat(moment)
        if isinstance(moment, date):
            moment = datetime.fromisoformat(moment.isoformat())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if isinstance(moment, int | float) and math.isfinite(moment):
            return float(moment)
    raise InvalidInput(
        f"`{what}` must be Unix seconds, a datetime or a date like 2027-01-31; not {value!r:.80}."
    )


def is_call_id(text: str) -> bool:
    """Whether the text has the form of the ids that turnlog mints for calls."""
    return text.startswith("call_") and text.isascii() and text.isidentifier() and len(text) < 64


def message_of(item: object, role: Role = "user", by: str | None = None) -> Message:
    """Text, media or a message, as a message with an id."""
    if isinstance(item, str):
        return Message(role, (Text(valid_text(item)),), new_id("msg"), by=by)
    if isinstance(item, Media):
        item = Message(role, (item,))
    if not isinstance(item, Message):
        raise InvalidInput(
            f"An input must be text, Media, a Message or an answer, not {item!r:.80}."
        )
    if item.role == "tool" or not all(isinstance(block, Text | Media) for block in item.content):
        raise InvalidInput(
            "A message from outside holds only text and media. To give a call its result, "
            "answer with Provide."
        )
    item = item.replace(id=item.id or new_id("msg"), model=None, by=item.by or by, sources=())
    return _well_formed(item)


def notice_of(text: object) -> Message:
    """The application's own words to the model."""
    if not (isinstance(text, str) and text.strip()):
        raise InvalidInput(f"A notice must be text that is not empty, not {text!r:.80}.")
    return message_of(text, "system")


def timer_of(
    notice: Message, after: object, key: str | None, unless_reply: bool, now: float
) -> Scheduled:
    """A timer. One whose time is past fires at the next sweep."""
    seconds = after.total_seconds() if isinstance(after, timedelta) else after
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and math.isfinite(seconds)
    ):
        raise InvalidInput(f"after must be a number of seconds or a timedelta, not {after!r:.80}.")
    key = new_id("timer") if key is None else name_of("key", key)
    return Scheduled(key, notice.text, now + max(seconds, 0), bool(unless_reply))


def split_inputs(inputs: Iterable[object], by: str | None) -> tuple[list[Message], list[Answer]]:
    """The messages and the answers among a run's inputs."""
    messages, answers = [], []
    for item in inputs:
        if isinstance(item, Answer):
            answers.append(_answer(item, by))
        else:
            messages.append(message_of(item))
    return messages, answers


def _answer(answer: Answer, by: str | None) -> Answer:
    answer = answer.replace(by=answer.by or by)
    try:
        if isinstance(answer, Provide):
            output, media = split_output(answer.output)
            answer = answer.replace(output=output, media=(*answer.media, *media))
        elif isinstance(answer, Resolve):
            answer = answer.replace(output=as_json(answer.output))
        elif isinstance(answer, Approve):
            answer = answer.replace(args=as_json(answer.args))
        return _well_formed(valid(answer))
    except ValueError as error:
        raise InvalidAnswer(f"The answer to {answer.id!r:.80} cannot be stored: {error}") from error


def _well_formed(record: R) -> R:
    """Records do not check their fields when made, and a wrong one would not read back."""
    try:
        return msgspec.convert(msgspec.to_builtins(record, builtin_types=[bytes]), type(record))
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidInput(f"A {type(record).__name__} has a wrong field: {error}") from error
