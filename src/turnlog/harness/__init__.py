"""What a long-running agent needs, as middleware: each piece alone, or all of them assembled."""

from turnlog import Redact
from turnlog.harness.assembly import assemble
from turnlog.harness.budget import Budget
from turnlog.harness.compaction import Compaction
from turnlog.harness.files import Files
from turnlog.harness.notes import Notes
from turnlog.harness.permissions import Permissions
from turnlog.harness.rules import Rule
from turnlog.harness.shell import Shell
from turnlog.harness.skills import Skills
from turnlog.harness.workspace import Workspace

__all__ = [
    "Budget",
    "Compaction",
    "Files",
    "Notes",
    "Permissions",
    "Redact",
    "Rule",
    "Shell",
    "Skills",
    "Workspace",
    "assemble",
]
