"""What a long-running agent needs, as middleware: each piece alone, or all of them assembled."""

from turnlog.harness.compaction import Compaction

__all__ = ["Compaction"]
