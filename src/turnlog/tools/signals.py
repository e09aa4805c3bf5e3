"""What a tool raises to end in some other way than by returning."""

from turnlog.errors import check_seconds


class ToolError(Exception):
    """A failure whose text the model may read. Of any other exception it sees only the type."""


class OutcomeUnknown(Exception):
    """The tool lost touch with its work, which may have happened. The call is settled `unknown`."""


class NotDone(Exception):
    """From a tool's `reconcile`: the call that was cut off did not happen, and will not."""


class Suspend(BaseException):
    """Hand the call to someone outside, who answers with `Provide`. The body does not run again.

    Like a cancellation it is not an `Exception`, so that no handler of errors swallows it.

    Args:
        reason: What the call waits for. It becomes `Pending.reason`.
        expires_in: Seconds after which the call is settled `expired`.
        remind_after: Seconds after which an unanswered wait gives a `reminder` event.
    """

    def __init__(
        self,
        reason: str | None = None,
        *,
        expires_in: float | None = None,
        remind_after: float | None = None,
    ) -> None:
        check_seconds("expires_in", expires_in)
        check_seconds("remind_after", remind_after)
        super().__init__(reason)
        self.reason = reason
        self.expires_in, self.remind_after = expires_in, remind_after
