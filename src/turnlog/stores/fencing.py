"""When an append is refused, and how the refusal reads."""

from turnlog.errors import Conflict
from turnlog.stores.protocol import Batch


def refusal(batch: Batch, holder: str | None, log_id: str, version: int) -> Conflict | None:
    """Why `batch` may not go into a log with this id and version while `holder` has the lease."""
    if batch.owner is not None and batch.owner != holder:
        return Conflict("This writer no longer holds the session's lease. Run the turn again.")
    if version and log_id != batch.log_id:
        return Conflict(f"The log is {log_id!r}, not {batch.log_id!r}. Read it from the start.")
    if version != batch.expected:
        return Conflict(f"The log has {version} entries, not {batch.expected}. Read it again.")
    return None
