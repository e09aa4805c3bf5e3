"""For tests: a scripted model for authors of agents, and a suite for authors of stores."""

from turnlog.testing.scripted import ScriptedModel, call, check_paired
from turnlog.testing.store_suite import StoreSuite

__all__ = ["ScriptedModel", "StoreSuite", "call", "check_paired"]
