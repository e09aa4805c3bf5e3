"""Editing a message, or asking it again: what that takes back, and how it is done only once."""

from itertools import dropwhile, pairwise
from typing import Literal, NamedTuple

from turnlog import Message
from turnlog.server.errors import HTTPError
from turnlog.server.thread import Line, Thread
from turnlog.session.originals import differs, is_edit

Refusal = Literal["operator", "mid_turn", "unasked", "taken_back", "late"]

_REFUSALS = {
    "operator": "This message cannot be sent anew. "
    "It was sent to an operator, or one has replied since.",
    "mid_turn": "This message cannot be sent anew. "
    "It came in the middle of a turn. Edit the message that began that turn.",
    "unasked": "This cannot be regenerated. "
    "It would take back a reply whose turn did not begin with a message of yours.",
    "taken_back": "This message had that text before, and it was taken back. "
    "Load the chat again, or use other words.",
    "late": "This edit cannot be made, since the chat has gone on or an operator has stepped in.",
}


class Edit(NamedTuple):
    """Rewind `turn`, and send `messages` under `key`.

    Attributes:
        takes_more: Whether replies from before the edited message go too: a turn is rewound whole.
    """

    turn: int
    messages: list[Message]
    key: str
    takes_more: bool


def edit_of(log: Thread, place: int, messages: list[Message]) -> Edit | None:
    """Put messages in the place of a line and all that follows. Not of one from between turns.

    It is refused if calls from before that line would go too, unless they were denied by then.
    """
    line = log.lines[place]
    if line.turn is None:
        return None
    earlier = [each.message for each in log.lines[:place] if each.turn == line.turn]
    denied = {r.id for message in earlier for r in message.results if r.status == "denied"}
    if any(call.id not in denied for message in earlier for call in message.calls):
        raise not_editable("mid_turn")
    kept = [message for message in earlier if message.role == "user"]
    key = key_of(messages[0], log.rewound | {line.message.id: [line]})
    return Edit(line.turn, [*kept, *messages], key, len(kept) < len(earlier))


def not_editable(why: Refusal) -> HTTPError:
    """The error for an edit or a regeneration that would take back more than was asked for."""
    return HTTPError(409, "not_editable", _REFUSALS[why])


def key_of(message: Message, rewound: dict[str, list[Line]]) -> str:
    """The same for every try at sending a message, and new once a rewind has taken it back."""
    gone = rewound.get(message.id)
    return f"agui:{gone[-1].seq if gone else 0}:{message.id}"  # the prefix is in stored logs


def has_every_version(log: Thread, id: str) -> bool:
    """Whether this much of the log has a message, and all that edits of it have replaced."""
    return id in log.places and log.lines[0].turn != log.lines[log.places[id]].turn


def was_taken_back(log: Thread, message: Message) -> bool:
    """Whether it was rewound and then replaced: this text of it, or the message altogether."""
    gone = log.rewound.get(message.id, [])
    if message.id in log.places:
        gone = [line for line in gone if not is_edit(message, line.message)]
    asked = (line.seq for line in log.lines if line.message.role == "user")
    return bool(gone) and max(asked, default=0) > gone[-1].seq


def repeats_an_edit(log: Thread, message: Message) -> bool:
    """The same, of a text that came as an edit. The first text did not, and can be gone back to."""
    versions = pairwise(line.message for line in log.rewound.get(message.id, ()))
    return any(differs(old, new) and not is_edit(message, new) for old, new in versions)


def undoes_an_operator(log: Thread, turn: int | None) -> bool:
    """Whether a rewind would take back what an operator said, which is not an end user's to do."""
    return any(line.message.by for line in dropwhile(lambda line: line.turn != turn, log.lines))
