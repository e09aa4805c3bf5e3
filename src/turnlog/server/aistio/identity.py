"""What the control plane is told of this instance, and what it calls a session."""

from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from turnlog import Key, UnknownSession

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


def session_id(user: str, session: str) -> str:
    """One name for both. The control plane puts it into paths as it is, so `~` stands for `%`."""
    names = (quote(name, safe="").replace("~", "%7E") for name in (user, session))
    return ":".join(names).replace("%", "~")


def key_of(id: str) -> Key:
    """The session that has this name."""
    user, _, session = map(unquote, id.replace("~", "%").partition(":"))
    if session_id(user, session) != id:
        raise UnknownSession(f"There is no session {id!r:.100}.")
    return Key(user, session)
