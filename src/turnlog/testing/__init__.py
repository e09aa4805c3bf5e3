"""For tests: a scripted model for authors of agents, and a suite for authors of stores."""

from typing import TYPE_CHECKING

from turnlog.testing.scripted import ScriptedModel, call, check_paired

if TYPE_CHECKING:
    from turnlog.testing.store_suite import StoreSuite

__all__ = ["ScriptedModel", "StoreSuite", "call", "check_paired"]


def __getattr__(name: str) -> object:
    if name != "StoreSuite":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from turnlog.testing.store_suite import StoreSuite  # it needs pytest

    return StoreSuite
