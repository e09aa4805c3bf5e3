"""Unattended turns on Temporal. It delivers and retries; the session's log stays the only truth."""

from turnlog.errors import needs_extra

with needs_extra("temporal"):
    from turnlog.temporal.client import TemporalAgent
    from turnlog.temporal.worker import running_worker

__all__ = ["TemporalAgent", "running_worker"]
