"""The sessions of a store: reading, controlling and managing them, none of which needs a model."""

from turnlog.verbs.controlling import Controlling
from turnlog.verbs.managing import Managing
from turnlog.verbs.rating import Rater
from turnlog.verbs.reading import Reading
from turnlog.verbs.redacting import Redacting
from turnlog.verbs.reporting import Reporting
from turnlog.verbs.resolving import Resolving
from turnlog.verbs.retaining import Retaining
from turnlog.verbs.waking import Waking


class Sessions(
    Reading, Waking, Resolving, Retaining, Redacting, Controlling, Managing, Rater, Reporting
):
    """The sessions of a store. An `Agent` is one of these that can also run turns.

    Args:
        store: A URL or a `Store`. By default `TURNLOG_STORE`, or else SQLite in `.turnlog/`.
        observers: Told of every durable event that this object commits. One that has a `name`
            reads the feed, and so is told of every process's.
        lease_seconds: How long a writer that has died keeps others out of its session.
        busy_seconds: How long a caller waits for a session before it gets `SessionBusy`.
        store_retry_seconds: How long a failed append is retried before the run gives up.

    Raises:
        InvalidInput: An argument cannot be used, or two observers have one name.
    """
