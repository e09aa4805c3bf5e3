"""Feedback: what people thought of a session's replies."""

from collections.abc import Iterable

from turnlog.errors import InvalidInput
from turnlog.session.entries import Entry, Rated, Rating, Replied, Said
from turnlog.session.history import standing
from turnlog.session.messages import Message
from turnlog.session.records import Record

MAX_COMMENT_LENGTH = 10_000


class Feedback(Record, frozen=True, omit_defaults=False):
    """One person's opinion of one reply.

    Attributes:
        message_id: The reply's id.
        rating: `"up"`, `"down"`, or `None` for a comment alone.
        comment: What they said of it.
        by: Who gave it, where that is not the session's user.
        at: When they last changed it, in Unix seconds.
    """

    message_id: str
    rating: Rating | None
    comment: str | None
    by: str | None
    at: float


def feedback_in(entries: Iterable[Entry]) -> list[Feedback]:
    """Each person's latest opinion of each reply, unless they have withdrawn it."""
    latest = {(entry.message_id, entry.by): entry for entry in entries if isinstance(entry, Rated)}
    return [
        Feedback(each.message_id, each.rating, each.comment, each.by, each.at)
        for each in latest.values()
        if each.rating or each.comment
    ]


def check_opinion(rating: object, comment: object) -> None:
    """Refuse a rating or a comment that cannot be stored."""
    if rating not in ("up", "down", None):
        raise InvalidInput(f'A rating must be "up", "down" or None, not {rating!r:.80}.')
    if not isinstance(comment, str | None):
        raise InvalidInput(f"A comment must be text, not {comment!r:.80}.")
    if comment and len(comment) > MAX_COMMENT_LENGTH:
        raise InvalidInput(
            f"A comment of {len(comment):,} characters is over the limit of {MAX_COMMENT_LENGTH:,}."
        )


def find_reply(entries: list[Entry], wanted: str | None) -> Message | None:
    """The reply that `wanted` names, by its own id or its terminal call's.

    With `None`, the latest reply that no rewind has taken back.
    """
    for entry in reversed(standing(entries) if wanted is None else entries):
        if isinstance(entry, Replied | Said) and entry.message.role == "assistant":
            terminal = entry.terminal if isinstance(entry, Replied) else ()
            if wanted is None and (entry.message.text or terminal):
                return entry.message
            if wanted == entry.message.id or wanted in terminal:
                return entry.message
    return None
