"""For tests: a scripted model and replay for agents' authors, and a suite for stores' authors."""

from turnlog.replaying.page import html_report
from turnlog.replaying.report import ReplayedTurn, Report
from turnlog.testing.readiness import Obstacle, check
from turnlog.testing.replays import Comparison, replay, replay_test
from turnlog.testing.scripted import ScriptedModel, call, check_paired
from turnlog.testing.store_suite import StoreSuite

__all__ = [
    "Comparison",
    "Obstacle",
    "ReplayedTurn",
    "Report",
    "ScriptedModel",
    "StoreSuite",
    "call",
    "check",
    "check_paired",
    "html_report",
    "replay",
    "replay_test",
]
