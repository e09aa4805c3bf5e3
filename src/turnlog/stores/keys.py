"""Short, fixed names for users and sessions, so that no text of theirs reaches a key or index."""

from collections.abc import Mapping
from hashlib import blake2b

from turnlog.stores.protocol import INBOX, Key, SessionInfo

_BY_ID = "\ud800"  # half a surrogate pair, which no user's name can hold


def stand_in(session: str, part: str) -> Key:
    """A key for a log of the session with this id, whose names are not known."""
    return Key(_BY_ID, session, part)


def user_id(user: str) -> str:
    """32 hex digits that stand for a user."""
    return blake2b(user.encode(), digest_size=16).hexdigest()


def session_id(of: Key | SessionInfo) -> str:
    """32 hex digits that stand for a user's session."""
    if of.user == _BY_ID:
        return of.session
    return blake2b(f"{len(of.user)}:{of.user}{of.session}".encode(), digest_size=16).hexdigest()


def label_ids(labels: Mapping[str, str]) -> list[str]:
    """For each label, 32 hex digits that stand for its name and value."""
    pairs = (f"{len(name)}:{name}{value}".encode() for name, value in labels.items())
    return [blake2b(pair, digest_size=16).hexdigest() for pair in pairs]


def topic(key: Key) -> str:
    """The name under which changes to a log are announced: its session's id, then its part."""
    return session_id(key) + key.part


def channel(topic: str) -> str:
    """The server channel for a topic.

    Every long turn watches its inbox, which is rarely written, so all inboxes share a subscription.
    """
    return INBOX if topic[32:] == INBOX else topic[:32]
