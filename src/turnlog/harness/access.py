"""What the pieces of the harness tell each other about one call: the paths that it may reach.

`Permissions` sees only a call's arguments, but a search or a command reaches files that no argument
names. So each piece adds what it knows in `on_acting`, and the tool's body reads it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

# Given a workspace's folder, and a path relative to it.
PathTest = Callable[[Path, str], bool]


class Access(NamedTuple):
    """Limits on a call, and what is added to its sandbox.

    Attributes:
        closed: Finds the paths that it may neither show nor change.
        read_only: Finds those that it may not change.
        mounts: What else a command may read: a path in the sandbox, and its source.
        sandboxes: Whether commands run in a sandbox, for each `Shell` of the agent.
    """

    closed: tuple[PathTest, ...] = ()
    read_only: tuple[PathTest, ...] = ()
    mounts: tuple[tuple[str, Path], ...] = ()
    sandboxes: tuple[bool, ...] = ()

    def is_closed(self, folder: Path, path: str) -> bool:
        """Whether the call may neither show nor change this path of a workspace."""
        return any(test(folder, path) for test in self.closed)

    def is_read_only(self, folder: Path, path: str) -> bool:
        """Whether the call may not change it."""
        return any(test(folder, path) for test in self.read_only)


UNLIMITED = Access()
_current = ContextVar("access", default=UNLIMITED)


def current_access() -> Access:
    """That of the call that is running."""
    return _current.get()


@contextmanager
def adding(access: Access) -> Iterator[None]:
    """Within the block, calls have this as well as what they had."""
    joined = (old + new for old, new in zip(_current.get(), access, strict=True))
    token = _current.set(Access._make(joined))
    try:
        yield
    finally:
        _current.reset(token)
