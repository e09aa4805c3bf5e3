"""What the control plane is told of this instance, and what it calls a session."""

from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from turnlog import Key, Sessions, UnknownSession
from turnlog.server.tail import began_at
from turnlog.server.wire import time_mark

TOKEN_HEADER = "x-builder-internal-token"
RUNTIME, FRAMEWORK, CONTRACT_LEVEL = "custom", "turnlog", 2
CAPABILITIES = ["session-reporting", "message-query", "session-abort"]


@dataclass(frozen=True)
class Identity:
    """One process that serves an agent."""

    agent: str
    instance: str
    namespace: str
    tenant: str
    token: str = field(repr=False)


def session_id(user: str, session: str, created_at: float) -> str:
    """The control plane keeps a deleted session, so the time tells it from a later namesake."""
    return f"{_joined(user, session)}:{time_mark(created_at)}"


async def id_of(sessions: Sessions, key: Key) -> str:
    """The id of the session that has this key now."""
    return session_id(key.user, key.session, await began_at(sessions, key))


async def key_of(sessions: Sessions, id: str) -> Key:
    """The session that has this id. Without its time, an id means whichever has the name now."""
    user, session, *_ = map(unquote, f"{id}:".replace("~", "%").split(":"))
    key, name = Key(user, session), _joined(user, session)
    if id == name or (id.startswith(f"{name}:") and id == await id_of(sessions, key)):
        return key
    raise UnknownSession(f"There is no session {id!r:.100}.")


def _joined(user: str, session: str) -> str:
    """The control plane puts an id into paths as it is, so `~` stands for `%`."""
    names = (quote(name, safe="").replace("~", "%7E") for name in (user, session))
    return ":".join(names).replace("%", "~")
