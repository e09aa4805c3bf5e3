"""Recognising what a user sent, when the log has only what the guards made of it.

A plain digest would let anyone who reads the log try card numbers until one fits. So a mark has
two parts. One is exact, and keyed with a secret that never leaves this process. The other serves
every other process: it is made of the words that the log has anyway, and the lengths of the rest.
"""

import os
import re
from collections.abc import Iterable
from hashlib import blake2b

from turnlog.session.answers import Answer, Deny, Provide
from turnlog.session.calls import fingerprint
from turnlog.session.messages import Media, Message
from turnlog.session.text import to_json

_SECRET = os.urandom(32)
_WORD = re.compile(r"[^\W\d]+|\d+(?:\W{1,4}\d+)*|\W")  # a number in groups is one


def marked(guarded: list[Message], sent: Iterable[object]) -> list[Message]:
    """The guarded messages. Each that was changed has the mark of the one sent under its id."""
    originals = {each.id: each for each in sent if isinstance(each, Message)}

    def with_mark(message: Message) -> Message:
        original = originals.get(message.id)
        if original is None or not differs(original, message):
            return message
        return message.replace(original=original.original or ".".join(_mark(original, message)))

    return [with_mark(message) for message in guarded]


def differs(one: Message, other: Message) -> bool:
    """Whether two messages say different things. A client still has one that was redacted."""
    if one.redacted or other.redacted:
        return False
    return one.text != other.text or _media(one) != _media(other)


def is_edit(sent: Message, logged: Message) -> bool:
    """Whether a message is neither the logged one, nor the one that the guards made into that."""
    if not differs(sent, logged):
        return False
    if logged.original is None:
        return True
    process, exact, outline = _mark(sent, logged)
    if logged.original.startswith(f"{process}."):
        return not logged.original.startswith(f"{process}.{exact}.")
    return not logged.original.endswith(f".{outline}")


def with_output(sent: Provide, guarded: object) -> Provide:
    """An answer with the output that the guards left, and a mark if that is another."""
    answer = sent.replace(output=guarded)
    [message] = marked([_as_message(answer)], [_as_message(sent)])
    return answer.replace(original=message.original)


def repeats(sent: Answer, logged: Answer) -> bool:
    """Whether an answer is the logged one, or the one that the guards made into that."""
    if isinstance(sent, Provide) and isinstance(logged, Provide) and logged.original:
        return not is_edit(_as_message(sent), _as_message(logged))
    if isinstance(sent, Deny) and isinstance(logged, Deny):  # whatever is left of its reason
        return True
    return fingerprint(sent) == fingerprint(logged)


def _as_message(answer: Provide) -> Message:
    text = to_json(answer.output).decode()
    return Message.user(text, id=answer.id).replace(original=answer.original)


def _mark(sent: Message, logged: Message) -> tuple[str, str, str]:
    parts, kept = _parts(sent), set(_parts(logged))
    outline = [part if part in kept else len(part) for part in parts]
    return _digest("", _SECRET), _digest([logged.id, parts], _SECRET), _digest(outline, b"")


def _parts(message: Message) -> list[str | bytes]:
    return [*_WORD.findall(message.text), *_media(message)]


def _media(message: Message) -> list[str | bytes]:
    return [each.url or each.data or "" for each in message.content if isinstance(each, Media)]


def _digest(value: object, key: bytes) -> str:
    return blake2b(to_json(value), key=key, digest_size=6).hexdigest()
