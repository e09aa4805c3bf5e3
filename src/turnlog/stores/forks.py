"""Keeps a fork from copying state that another thread is halfway through changing."""

import os
import threading
from collections.abc import Callable


def around_fork(
    before: Callable[[], object], parent: Callable[[], object], child: Callable[[], object]
) -> None:
    """Run `before` ahead of every fork, and after it `parent` or `child`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=parent, after_in_child=child)


def fork_safe_lock() -> "threading.RLock":
    """A lock that a fork waits for. It lives as long as the process, so make one for a module."""
    lock = threading.RLock()
    around_fork(lock.acquire, lock.release, lock.release)
    return lock
