"""When an append is refused, and how the refusal reads."""

import math

from turnlog.errors import Conflict
from turnlog.stores.protocol import Batch


def refusal(
    batch: Batch, holder: str | None, log_id: str, version: int, mail: float = math.inf
) -> Conflict | None:
    """Why `batch` may not go into a log with this id and version while `holder` has the lease.

    `mail` is the inbox's version. A server that has refused the batch already need not tell it.
    """
    if batch.owner is not None and batch.owner != holder:
        return Conflict("This writer no longer holds the session's lease. Run the turn again.")
    if version and log_id != batch.log_id:
        return Conflict(f"The log is {log_id!r}, not {batch.log_id!r}. Read it from the start.")
    if version != batch.expected:
        return Conflict(f"The log has {version} entries, not {batch.expected}. Read it again.")
    if batch.mail is not None and mail > batch.mail:
        return Conflict("The session's inbox has new commands. Read them first.")
    return None
